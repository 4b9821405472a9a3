"""Records what a release does, for tests/formats/test_released.py to hold later releases to.

    python -m tests.formats.record CHECKOUT_OF_THE_RELEASE tests/formats/ITS_COMMIT [JOB ...]

It uses only the release's command line and public names. It adds what the folder lacks, and never rewrites a record.
"""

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
TABLE = ["--data-dir={data}/table", "--image-size=32", "--model=tests/formats/additions.py:AnyLabels"]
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
    "held_out": ["train", "--data-dir={data}/shards"],
    # The first release had none of these.
    "folder": ["train", "--data-dir={data}/folder", "--preprocessing=photo", "--image-size=32", "--mixup=0.2"],
    "unsplit": ["train", "--data-dir={data}/unsplit", "--worker-transforms=tests/formats/additions.py:Smoothed"],
    "keras": ["train", "--model=saved.keras"],
    "dates": ["train", "--data-dir={data}/dates", "--image-size=32"],
    # Nor had the second any of these.
    "hub": ["train", "--data-dir={data}/folder", "--model=hub", "--learning-rate=0.001"],
    "probe": ["train", "--data-dir={data}/folder", "--model=hub", "--recipe=probe", "--train-steps=0"],
    "tags": ["train", *TABLE, "--task=multi_label", "--label-column=tags"],
    "number": ["train", *TABLE, "--task=regression", "--label-column=weight"],
    "groups": ["train", *TABLE, "--group-column=patient"],
}
# What these predict and score is recorded too.
USED = "averaging", "held_out", "folder", "dates", "keras", "hub", "probe", "tags", "number", "groups"
COMMANDS = ["train", "evaluate", "predict", "export", "convert", "benchmark", "gan", "launch", "ray", "gpu-check"]
COMMANDS += ["gradients score", "gradients benchmark"]
KEPT = "model.ckpt-*", "*.keras", "*.csv", "export-check.png", "index.npz", "calibration/*", "best/best.json"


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
    (folder / "shards").mkdir()
    for subset in ("train", "test"):
        shutil.copy(folder / "raw/train.tfrecords", folder / f"shards/{subset}-00000-of-00001.tfrecord")
    for number in range(100):  # as BMP files, whose bytes no version of a compressor can change
        (parent := folder / "folder" / "abcdefghij"[number % 10]).mkdir(parents=True, exist_ok=True)
        pixels = rng.randint(0, 256, (5, 6, 3)).repeat(8, 0).repeat(8, 1)
        Image.fromarray(pixels.astype(np.uint8)).save(parent / f"{number:02}.bmp")
    _write_other_layouts(folder)


def _write_other_layouts(folder):
    """The folder's images again: with a table, and in folders that only the second release took for classes."""
    rows = ["image,label,tags,weight,patient"]
    (folder / "table").mkdir()
    for path in sorted((folder / "folder").glob("*/*")):
        number = int(path.stem)
        shutil.copy(path, folder / "table")
        tags = "|".join(tag for tag, every in (("two", 2), ("three", 3), ("five", 5)) if number % every == 0)
        rows.append(f"{path.name},{'xyz'[number % 3]},{tags},{number / 7:.7f},p{number // 4}")
        (day := folder / "dates" / f"2024-03-{number % 10 + 1:02}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, day)
    (folder / "table/labels.csv").write_text("\n".join(rows))
    (folder / "dates/2024-03-01/0-broken.bmp").write_bytes(b"BM")


def write_hub_model(folder):
    """A ViT of one block, as transformers saves it."""
    from safetensors.numpy import save_file

    block, rng = "encoder.layer.0", np.random.RandomState(0)
    layers = {f"{block}.attention.attention.{name}": (8, 8) for name in ("query", "key", "value")}
    layers |= {f"{block}.{name}.dense": (8, 8) for name in ("attention.output", "intermediate", "output")}
    layers |= {name: (8,) for name in (f"{block}.layernorm_before", f"{block}.layernorm_after", "layernorm")}
    layers["embeddings.patch_embeddings.projection"] = 8, 3, 8, 8
    shapes = {"embeddings.cls_token": (1, 1, 8), "embeddings.position_embeddings": (1, 17, 8)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    folder.mkdir()
    weights = {f"vit.{name}": rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    others = {"model_type": "vit", "patch_size": 8, "image_size": 32, "layer_norm_eps": 1e-6}
    (folder / "config.json").write_text(json.dumps(sizes | others))
    processor = {"size": 32, "resample": 3, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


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


def _record_surface(release, target, home):
    flags = {name: flags_in(_run(release, [*name.split(), "--helpfull"], home)) for name in COMMANDS}
    (target / "surface.json").write_text(json.dumps({"signatures": public_signatures(), "flags": flags}) + "\n")


def _record_conversion(release, target, home):
    _run(release, ["convert", "--dataset=folder", "--source=data/folder", "--image-size=8", "--data-dir=out"], home)
    shutil.copytree(home / "out", target, ignore=shutil.ignore_patterns(".*"))
    (target / "manifest.json").write_text((home / "out/manifest.json").read_text().replace(f"{home}/", ""))


def _record_job(release, target, home):
    job = home / f"{target.name}-job"
    _run(release, words_of(target.name, "data", job.name), home)
    for path in (path for pattern in KEPT for path in job.glob(pattern)):
        (copy := target / path.relative_to(job)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    (target / "config.json").write_text((job / "config.json").read_text().replace(f"{home}/", ""))
    result = json.loads((job / "result.json").read_text())
    expected = {"result": sorted(result), "loss": result.get("loss"), "tags": summary_tags(job)}
    (target / "expected.json").write_text(json.dumps(expected) + "\n")


def _record_use(release, target, home):
    job = f"--job-dir={shutil.copytree(target, home / f'{target.name}-used')}"
    _run(release, ["predict", job, "--input=data/folder/a", "--output=predicted.csv"], home)
    used = {"predictions": (home / "predicted.csv").read_text().splitlines()}
    for subset in ("validation", "eval"):
        used[subset] = json.loads(_run(release, ["evaluate", job, f"--subset={subset}"], home))["loss"]
    (target / "used.json").write_text(json.dumps(used) + "\n")


def record(release, target, jobs):
    sys.path.insert(0, str(release))
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or the first release's Ray calls metadata addresses
        shutil.copytree(Path(__file__).parents[1], home / "tests")
        write_data(home / "data")
        write_hub_model(home / "hub")
        if "keras" in jobs:
            runpy.run_path(str(home / "tests/formats/additions.py"))["keras_model"]().save(home / "saved.keras")
        if not (target / "surface.json").exists():
            _record_surface(release, target, home)
        if not (target / "converted").exists():
            _record_conversion(release, target / "converted", home)
        for job in jobs:
            if not (target / job).exists():
                _record_job(release, target / job, home)
            if job in USED and not (target / job / "used.json").exists():
                _record_use(release, target / job, home)


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:] or JOBS)
