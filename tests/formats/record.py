"""Records what a release does, for tests/formats/test_released.py to hold later releases to.

    python -m tests.formats.record CHECKOUT_OF_THE_RELEASE tests/formats/ITS_COMMIT

It uses only the release's command line and public names. Record each release once, into a new folder.
"""

import hashlib
import inspect
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SAVED_STEP, LAST_STEP = 3, 6
COMMON = ["--model=tests/formats/networks.py:Pinned", "--seed=1", "--num-gpus=2", "--train-batch-size=9"]
COMMON += [f"--train-steps={LAST_STEP}", f"--save-checkpoints-steps={SAVED_STEP}", "--eval-every-steps=100"]
COMMON += ["--learning-rate=0.02", "--lr-schedule=cosine", "--weight-decay=0.05", "--weight-decay-pattern=kernel"]
PRUNING = "--pruning_hparams=sparsity_function_end_step=6,pruning_frequency=2"
SUMMARIES = ["--gradient-histograms", "--param-histograms=gain", "--activation-summaries=mean,rms,histogram"]
JOBS = {
    **{name: ["train", f"--optimizer={name}"] for name in ("sgd", "nesterov", "adam", "adamw", "muon")},
    "momentum": ["train", "--gradient-scale=2", "--clip-gradient-norm=1", "--label-smoothing=0.1", *SUMMARIES],
    "averaging": ["train", "--moving-average-decay=0.3"],
    "pruning": ["train", f"{PRUNING},threshold_decay=0.5"],
    "noise": ["train", "--model=tests/formats/networks.py:Independent", "--per-example-clip=1", "--noise-multiplier=1"],
    # A small rate, as processors differ in how they round float16.
    "mixed": ["train", "--precision=mixed", "--optimizer=sgd", "--learning-rate=0.005"],
    "gan": ["gan", "--model=tests/formats/networks.py:PinnedGan", "--learning-rate=0.005"],
    "ray": ["ray", "--ps=2", "--sync", "--clip-gradient-norm=1", "--moving-average-decay=0.3", PRUNING],
    # The first release had none of these.
    "folder": ["train", "--data-dir={data}/folder", "--preprocessing=photo", "--image-size=32", "--mixup=0.2"],
    "unsplit": ["train", "--data-dir={data}/unsplit", "--worker-transforms=tests/formats/additions.py:Smoothed"],
    "keras": ["train", "--model=saved.keras"],
}
COMMANDS = ["train", "evaluate", "predict", "export", "convert", "benchmark", "gan", "launch", "ray", "gpu-check"]
COMMANDS += ["gradients score", "gradients benchmark"]
RAW_PREPROCESSING = ("none", "crop", "crop_flip", "alternating_flip", "cifarnet")
PHOTO_PREPROCESSING = ("vgg", "inception")


def words_of(job, data_dir, job_dir):
    command, *flags = JOBS[job]
    flags = [flag.format(data=data_dir) for flag in ("--data-dir={data}/raw", *flags)]
    return [command, *COMMON, *flags, f"--job-dir={job_dir}"]


def write_data(folder):
    """The same 24 images as raw records and as PNG ones, and others in a folder and in records with no subsets."""
    import tensorflow as tf
    from PIL import Image

    rng = np.random.RandomState(0)  # its stream is frozen
    images = rng.randint(0, 200, (24, 4, 4, 3)).repeat(8, 1).repeat(8, 2) + rng.randint(0, 56, (24, 32, 32, 3))
    for kind in ("raw", "photos"):
        (folder / kind).mkdir(parents=True)
        for subset in ("train", "validation", "eval"):
            with tf.io.TFRecordWriter(str(folder / kind / f"{subset}.tfrecords")) as writer:
                for number, image in enumerate(images.astype(np.uint8)):
                    Image.fromarray(image).save(png := io.BytesIO(), "PNG")
                    planes = image.transpose(2, 0, 1).tobytes()
                    name, content = ("image", planes) if kind == "raw" else ("image/encoded", png.getvalue())
                    feature = {name: {"bytes_list": {"value": [content]}}}
                    feature["label"] = {"int64_list": {"value": [number % 10]}}
                    writer.write(tf.train.Example(features={"feature": feature}).SerializeToString())
    (folder / "unsplit").mkdir()
    shutil.copy(folder / "raw/train.tfrecords", folder / "unsplit")
    for number in range(100):  # as BMP files, whose bytes no version of a compressor can change
        (parent := folder / "folder" / "abcdefghij"[number % 10]).mkdir(parents=True, exist_ok=True)
        pixels = rng.randint(0, 256, (5, 6, 3)).repeat(8, 0).repeat(8, 1)
        Image.fromarray(pixels.astype(np.uint8)).save(parent / f"{number:02}.bmp")


def batch_digests(data_dir):
    """Of the first eight batches, which span three epochs."""
    import cifar10_estimator as ce

    digests = {}
    for name in (*RAW_PREPROCESSING, *PHOTO_PREPROCESSING):
        data = {"data_dir": data_dir / ("raw" if name in RAW_PREPROCESSING else "photos"), "image_size": 32}
        batches = ce.make_input_fn(ce.make_config(preprocessing=name, seed=7, train_batch_size=9, **data))().take(8)
        content = b"".join(features["image"].tobytes() + y.tobytes() for features, y in batches.as_numpy_iterator())
        digests[name] = hashlib.sha256(content).hexdigest()[:16]
    return digests


def public_signatures():
    """Each public function's and method's parameters."""
    import cifar10_estimator as ce

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        plain = (bool, int, float, str, tuple, type(None))
        return [f"{p.name}={p.default!r}" if isinstance(p.default, plain) else p.name for p in found]

    signatures = {}
    for name in ce.__all__:
        value = getattr(ce, name)
        is_ours = value.__module__.startswith("cifar10_estimator")
        is_built_by_users = name not in ("UserError", "Layers")
        signatures[name] = parameters(value) if is_ours and is_built_by_users else []
        for member, method in inspect.getmembers(value, inspect.isfunction) if is_ours else ():
            if not member.startswith("_"):
                signatures[f"{name}.{member}"] = parameters(method)
    return signatures


def flags_in(help_text):
    return sorted(set(re.findall(r"^  (--[\w-]+)", help_text, re.MULTILINE)))


def summary_tags(job_dir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tags = {}
    for folder in sorted({path.parent for path in Path(job_dir).rglob("events.*")}):
        found = EventAccumulator(str(folder)).Reload().Tags()
        kinds = ("scalars", "histograms", "images", "tensors")
        # The noise scale is left out while its estimate is negative.
        tags[str(folder.relative_to(job_dir))] = sorted({t for k in kinds for t in found[k]} - {"gradient_noise/scale"})
    return tags


def _run(release, words, home):
    environment = {**os.environ, "HOME": str(home), "XDG_CACHE_HOME": str(Path.home() / ".cache")}
    command = [sys.executable, release / "main.py", *words]
    return subprocess.run(command, cwd=home, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def record(release, target):
    sys.path.insert(0, str(release))
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or the first release's Ray calls metadata addresses
        shutil.copytree(Path(__file__).parents[1], home / "tests")
        surface = {"signatures": public_signatures()}
        write_data(home / "data")
        surface["batches"] = batch_digests(home / "data")
        surface["flags"] = {name: flags_in(_run(release, [*name.split(), "--helpfull"], home)) for name in COMMANDS}
        runpy.run_path(str(home / "tests/formats/additions.py"))["keras_model"]().save(home / "saved.keras")
        _run(release, ["convert", "--dataset=folder", "--source=data/folder", "--image-size=8", "--data-dir=out"], home)
        shutil.copytree(home / "out", target / "converted", ignore=shutil.ignore_patterns(".*"))
        (target / "converted/manifest.json").write_text(
            (home / "out/manifest.json").read_text().replace(f"{home}/", "")
        )
        for job in JOBS:
            _run(release, words_of(job, "data", job), home)
            (target / job).mkdir()
            for path in [*(home / job).glob("model.ckpt-*"), *(home / job).glob("*.keras")]:
                shutil.copy(path, target / job)
            (target / job / "config.json").write_text((home / job / "config.json").read_text().replace(f"{home}/", ""))
            result = json.loads((home / job / "result.json").read_text())
            expected = {"result": sorted(result), "loss": result.get("loss"), "tags": summary_tags(home / job)}
            (target / job / "expected.json").write_text(json.dumps(expected) + "\n")
    (target / "surface.json").write_text(json.dumps(surface) + "\n")


if __name__ == "__main__":
    record(*(Path(argument).resolve() for argument in sys.argv[1:]))
