"""What record.py recorded of a release still holds. Add a folder for each new release; never rewrite one."""

import hashlib
import importlib.util
import json
import shutil
import subprocess

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from tests.formats import record
from tests.helpers import MAIN, ROOT, command, result_of, with_slow

V1, SECOND = RELEASES = ROOT / "tests/formats/v1", ROOT / "tests/formats/c4704b1"
SURFACES = [json.loads((release / "surface.json").read_text()) for release in RELEASES]
RECORDED = [release / job for release in RELEASES for job in record.JOBS if (release / job).is_dir()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    record.write_data(folder)
    return folder


def checkpoint(job_dir, step):
    reader = tf.train.load_checkpoint(str(job_dir / f"model.ckpt-{step}"))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def run(job, data, job_dir):
    words = record.words_of(job, data, job_dir)
    if job != "ray":
        command(*words)
    elif importlib.util.find_spec("ray"):
        subprocess.run([*MAIN, *words], check=True)
    else:
        pytest.skip("needs the ray extra")


def assert_same_tags(recorded, job_dir):
    released = json.loads((recorded / "expected.json").read_text())["tags"]
    added = ["accuracy"] * (recorded.parent == V1 and recorded.name != "gan")
    assert record.summary_tags(job_dir) == released | {".": sorted(released["."] + added)}


def assert_reached(recorded, job_dir, step):
    actual, expected = checkpoint(job_dir, step), checkpoint(recorded, step)
    assert {n: (v.shape, v.dtype) for n, v in actual.items()} == {n: (v.shape, v.dtype) for n, v in expected.items()}
    for name, value in expected.items():
        # Batch statistics of float16 activations carry float16's rounding.
        tolerance = 1e-3 if recorded.name == "mixed" and "/moving_" in name else 1e-5
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=tolerance, err_msg=name)


USUAL = [V1 / job for job in ("momentum", "pruning", "gan")] + [
    SECOND / job for job in ("adamw", "muon", "mixed", "folder", "unsplit", "keras")
]


@pytest.mark.parametrize(
    "recorded",
    with_slow(USUAL, [each for each in RECORDED if each not in USUAL]),
    ids=lambda each: f"{each.parent.name}-{each.name}",
)
def test_a_released_job_resumes_to_the_released_weights(recorded, data, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(ROOT)
    job = recorded.name
    job_dir = shutil.copytree(recorded, tmp_path / job, ignore=shutil.ignore_patterns(f"*-{record.LAST_STEP}.*"))
    run(job, data, job_dir)
    assert f"Resuming from step {record.SAVED_STEP}." in capfd.readouterr().err
    assert_reached(recorded, job_dir, record.LAST_STEP)
    saved, last = (checkpoint(job_dir, step) for step in (record.SAVED_STEP, record.LAST_STEP))
    assert min(np.abs(last[name] - saved[name]).max() for name in last if name.endswith("/kernel")) > 3e-5

    expected, result = json.loads((recorded / "expected.json").read_text()), result_of(job_dir)
    assert_same_tags(recorded, job_dir)
    assert set(expected["result"]) - {"gradient_noise_scale", "suggested_batch_size"} <= set(result)
    assert result.get("loss", 0) == pytest.approx(expected["loss"] or 0, rel=1e-3 if job == "mixed" else 1e-5)
    before, now = (json.loads((folder / "config.json").read_text()) for folder in (recorded, job_dir))
    moved = {"job_dir": str(job_dir), "data_dir": str(data / before["config"]["data_dir"].removeprefix("data/"))}
    now["history"] = {name: now["history"][name] for name in before.get("history", ())}
    if recorded.parent == V1:
        del now["history"], now["data"]["fingerprints"]
    if "airplane" in before["data"]["class_names"]:  # these records are not CIFAR-10, and no longer get its names
        before["data"]["class_names"] = list("0123456789")
    assert now == before | {"config": now["config"] | before["config"] | moved}


@pytest.mark.parametrize("job", ["momentum", "gan"])
def test_a_new_run_gives_the_released_weights(job, data, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    run(job, data, tmp_path)
    assert_reached(V1 / job, tmp_path, record.LAST_STEP)


def test_a_seed_and_a_step_give_the_released_batch(data):
    assert [record.batch_digests(data)] * len(SURFACES) == [surface["batches"] for surface in SURFACES]


@pytest.mark.parametrize(
    ("settings", "digest"),
    [
        ({"recipe": "resnet20"}, "4d6b8a090bc2abe4"),
        ({"mixup": 0.2}, "ce674789ed96253e"),
        ({"cutmix": 1, "mixup": 2}, "fb0206479121fbc7"),
        ({"auto_augment": "randaugment"}, "f217df27e253fe3a"),
        ({"auto_augment": "trivialaugment"}, "4a5d8f9ebe56fb42"),
    ],
    ids=str,
)
def test_regularisers_give_the_second_releases_batches(settings, digest, data):
    batches = ce.make_input_fn(ce.make_config(data_dir=data / "raw", seed=7, train_batch_size=50, **settings))().take(8)
    content = b"".join(each[name].tobytes() for each, _ in batches.as_numpy_iterator() for name in sorted(each))
    assert hashlib.sha256(content).hexdigest()[:16] == digest


def test_public_functions_keep_their_parameters():
    now = record.public_signatures()
    for name, released in (item for surface in SURFACES for item in surface["signatures"].items()):
        # A Config takes keywords only, so their order is free.
        kept = sorted(now[name], key=[*released, *now[name]].index) if name == "Config" else now[name]
        assert kept[: len(released)] == released, name
        assert all("=" in added for added in kept[len(released) :]), f"{name} has a new required parameter"


@pytest.mark.parametrize("name", record.COMMANDS)
def test_commands_keep_their_flags(name, capsys):
    with pytest.raises(SystemExit):
        command(*name.split(), "--helpfull")
    now = set(record.flags_in(capsys.readouterr().out))
    assert all(surface["flags"][name] and set(surface["flags"][name]) <= now for surface in SURFACES)
