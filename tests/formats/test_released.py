"""What record.py recorded of a release still holds. Add a folder for each new release; never rewrite one."""

import csv
import dataclasses
import importlib.util
import json
import shutil
import subprocess

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator import migrations
from cifar10_estimator.compat import tf
from cifar10_estimator.config.recipes import RECIPES
from cifar10_estimator.data.opening import open_dataset
from tests.formats import record
from tests.helpers import MAIN, ROOT, command, result_of

pytestmark = pytest.mark.no_exports

V1, SECOND, THIRD = RELEASES = [ROOT / "tests/formats" / name for name in ("v1", "c4704b1", "b7b76fd")]
SURFACES = [json.loads((release / "surface.json").read_text()) for release in RELEASES]
RECORDED = [release / job for release in RELEASES for job in record.JOBS if (release / job).is_dir()]
USED = [each for each in RECORDED if each.name in record.USED]


def name_of(recorded):
    return f"{recorded.parent.name}-{recorded.name}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """As the folder was that the jobs were recorded in."""
    folder = tmp_path_factory.mktemp("released")
    record.write_data(folder / "data")
    (folder / "tests").symlink_to(ROOT / "tests")
    return folder


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


def checkpoint(job_dir, step):
    reader = tf.train.load_checkpoint(str(job_dir / f"model.ckpt-{step}"))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def assert_is_used_as_it_was(recorded, job_dir, tmp_path):
    """Equal losses show the same model on the same held-out images."""
    used = json.loads((recorded / "used.json").read_text())
    if recorded.name == "held_out":  # its test records are copies of its others, and copies are not scored
        used["eval"] = used["validation"]
    step = max(path.stem.partition("-")[2] for path in recorded.glob("*.index"))
    with ce.open_job(job_dir, step, model=json.loads((recorded / "config.json").read_text())["config"]["model"]) as job:
        job.write_predictions("data/folder/a", tmp_path / "predicted.csv")
        for subset in ("validation", "eval"):
            assert job.evaluate(subset=subset)["loss"] == pytest.approx(used[subset], rel=1e-4)
    now = list(csv.DictReader((tmp_path / "predicted.csv").read_text().splitlines()))
    for before, row in zip(csv.DictReader(used["predictions"]), now, strict=True):
        for column, cell in before.items():
            if column == "unfamiliarity":  # a square root, which near zero magnifies each processor's own rounding
                assert float(row[column]) ** 2 == pytest.approx(float(cell) ** 2, abs=1e-3, rel=2e-3)
            elif column.startswith(("probability", "weight")):
                assert float(row[column]) == pytest.approx(float(cell), abs=2e-5), column
            else:
                assert row[column] == cell, column


@pytest.mark.parametrize("recorded", USED, ids=name_of)
def test_a_released_job_predicts_and_scores_as_it_did(recorded, tmp_path):
    job_dir = shutil.copytree(recorded, tmp_path / "job")
    assert_is_used_as_it_was(recorded, job_dir, tmp_path)
    assert (job_dir / "config.json").read_bytes() == (recorded / "config.json").read_bytes()


class FirstState(ce.Callback):
    def on_start(self, run):
        np.savez(run.folder / "first-state.npz", **run.read_state())


USUAL = [V1 / "pruning", V1 / "held_out", SECOND / "dates", SECOND / "keras", THIRD / "hub", THIRD / "groups"]
# The later releases store these kinds of state as the first did.
AS_BEFORE = {name for name in record.JOBS if name not in record.USED and (V1 / name).is_dir()} - {"momentum"}
FURTHER = [each for each in RECORDED if each not in USUAL and (each.parent == V1 or each.name not in AS_BEFORE)]


@pytest.mark.parametrize(
    "recorded",
    [
        *(pytest.param(each, marks=pytest.mark.exports) for each in USUAL),
        *(pytest.param(each, marks=pytest.mark.slow) for each in FURTHER if each.name != "probe"),
    ],
    ids=name_of,
)
def test_a_released_job_resumes_with_all_its_state(recorded, tmp_path, capfd):
    job = recorded.name
    job_dir = shutil.copytree(
        recorded, tmp_path / job, ignore=shutil.ignore_patterns(f"*-{record.LAST_STEP}.*", "best")
    )
    words = [*record.words_of(job, "data", job_dir), f"--callbacks={__name__}:FirstState"]
    if job != "ray":
        command(*words)
    elif importlib.util.find_spec("ray"):
        subprocess.run([*MAIN, *words], check=True)
    else:
        pytest.skip("needs the ray extra")
    said = capfd.readouterr().err
    assert f"Resuming from step {record.SAVED_STEP}." in said
    assert said.count("Changed since") == said.count("Changed since the last run: --callbacks=") == 1

    saved, last = checkpoint(recorded, record.SAVED_STEP), checkpoint(job_dir, record.LAST_STEP)
    np.testing.assert_equal(dict(np.load(job_dir / "first-state.npz")), saved)
    assert {n: (v.shape, v.dtype) for n, v in last.items()} == {n: (v.shape, v.dtype) for n, v in saved.items()}
    assert min(np.abs(last[name] - saved[name]).max() for name in last if name.endswith("/kernel")) > 3e-5

    expected = json.loads((recorded / "expected.json").read_text())
    assert set(expected["result"]) - {"gradient_noise_scale", "suggested_batch_size"} <= set(result_of(job_dir))
    tags = record.summary_tags(job_dir)
    assert all(set(own) <= set(tags[folder]) for folder, own in expected["tags"].items())
    assert json.loads((job_dir / "config.json").read_text())["format_version"] == migrations.VERSION
    if recorded in USED:  # with the release's own last checkpoint, now through the index that the job has stored
        for path in recorded.glob(f"model.ckpt-{record.LAST_STEP}.*"):
            shutil.copy(path, job_dir)
        assert_is_used_as_it_was(recorded, job_dir, tmp_path)


def test_a_released_probe_is_not_fitted_again(tmp_path, capsys):
    job_dir = shutil.copytree(THIRD / "probe", tmp_path / "job")
    command(*record.words_of("probe", "data", job_dir))
    assert "Fitted the head" not in capsys.readouterr().err
    assert_is_used_as_it_was(THIRD / "probe", job_dir, tmp_path)


@pytest.mark.parametrize("release", [SECOND, THIRD], ids=lambda each: each.name)
def test_released_records_open_whole(release):
    stored = json.loads((release / "converted/manifest.json").read_text())
    dataset = open_dataset(ce.make_config(data_dir=release / "converted"))
    assert (list(dataset.spec.shape), list(dataset.spec.class_names)) == (stored["shape"], stored["class_names"])
    for subset, count in stored["counts"].items():
        examples = dataset.subsets[subset]
        assert len(examples.read(np.arange(len(examples)))) == count
        assert [name[0] for name in examples.ids] == examples.index.label_texts().tolist()


@pytest.mark.parametrize("release", RELEASES, ids=lambda each: each.name)
def test_the_migration_spells_out_every_setting(release):
    """So a new setting needs a new version, whose migration says what old jobs did."""
    migrated = migrations.read(release / "momentum/config.json", migrations.JOB, "")
    assert set(migrated["config"]) == {field.name for field in dataclasses.fields(ce.Config)}


def test_a_new_default_changes_no_job_that_has_begun(tmp_path, monkeypatch):
    settings = {"synthetic": True, "model": "tests.networks:Linear", "recipe": "fast", "job_dir": tmp_path}
    ce.train(ce.make_config(**settings, train_steps=1, momentum=0.5))
    monkeypatch.setitem(RECIPES, "fast", RECIPES["fast"] | {"learning_rate": 7, "mixup": 1})
    resumed, new = ce.make_config(**settings), ce.make_config(**settings | {"job_dir": tmp_path / "new"})
    assert (resumed.learning_rate, resumed.mixup, resumed.momentum) == (0.2, 0, 0.9)
    assert (new.learning_rate, new.mixup) == (7, 1)


def test_public_functions_keep_their_parameters():
    now = record.public_signatures()
    for name, released in (item for surface in SURFACES for item in surface["signatures"].items()):
        released = [each.replace("='latest'", "='final'") for each in released]  # as CHANGELOG.md says
        # A Config takes keywords only, so their order is free.
        kept = sorted(now[name], key=[*released, *now[name]].index) if name == "Config" else now[name]
        assert kept[: len(released)] == released, name
        required = [
            added for added in kept[len(released) :] if "=" not in added and added != "settings"
        ]  # those are keywords
        assert not required, f"{name} has a new required parameter"


@pytest.mark.parametrize("name", record.COMMANDS)
def test_commands_keep_their_flags(name, capsys):
    with pytest.raises(SystemExit):
        command(*name.split(), "--helpfull")
    now = set(record.flags_in(capsys.readouterr().out))
    assert all(surface["flags"][name] and set(surface["flags"][name]) <= now for surface in SURFACES)
