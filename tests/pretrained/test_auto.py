"""The planner on a machine whose speed is made up: no test here depends on the time that it takes."""

import json
import os
import re
import shlex
import signal

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator import StepReport
from cifar10_estimator.auto import budget, samples, search, tuning
from cifar10_estimator.auto.backbones import Backbone
from cifar10_estimator.auto.budget import OtherLength, Timekeeper
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.probing.features import Features
from cifar10_estimator.tasks.single_label import SingleLabel
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.trainer import runtime_of
from tests.data.subjects import used, write_subjects
from tests.helpers import assert_same, command, from_arrays, latest, result_of
from tests.pretrained.published import write_photos

pytestmark = pytest.mark.no_exports

pytest.importorskip("scipy")


@pytest.fixture(scope="module")
def hard_photos(tmp_path_factory):
    """A probe gets several of the validation photos wrong."""
    root = tmp_path_factory.mktemp("hard")
    for subset, each, first in (("train", 16, 0), ("val", 10, 100), ("test", 4, 200)):
        write_photos(root / subset, each, spread=135, first=first)
    return root


@pytest.fixture
def machine(published, monkeypatch):
    """Its clock stands still, and an image takes `secs`. `timed` gets the names of those that the trials read."""

    class Machine:
        secs, timed = 0.01, []

    def time(features, *subsets):
        Machine.timed += [name for examples in subsets for name in examples.ids]
        return Machine.secs

    names = {"dinov2": 0.07, "vit": 0.02, "convnext": 0.005}  # their parameters
    backbones = [Backbone(str(published(name)), size, loss=1 + 0.1 * n) for n, (name, size) in enumerate(names.items())]
    monkeypatch.setattr(search, "BACKBONES", backbones)
    monkeypatch.setattr(search, "_LEAST_SAMPLE", 24)
    monkeypatch.setattr(Features, "time", time)
    monkeypatch.setattr(budget.Clock, "elapsed", 0)
    monkeypatch.setattr(tuning, "_MOST_EPOCHS", 4)
    return Machine


@pytest.fixture
def auto(hard_photos, machine, tmp_path, capsys):
    def run(*flags, job=tmp_path / "job"):
        capsys.readouterr()
        # These untrained networks see little but colour, so that most photos would look alike to them.
        usual = "--recipe=auto", "--image-size=32", "--group-column=none", "--seed=2"
        command(*usual, f"--data-dir={hard_photos}", f"--job-dir={job}", *flags)
        return json.loads((job / "config.json").read_text())["config"], capsys.readouterr().err

    return run


def test_with_little_time_it_ends_with_a_probe_and_never_reads_a_test_image_to_choose(auto, machine, tmp_path):
    machine.secs = 1
    config, said = auto("--time-budget-minutes=2.5")
    assert (config["train_steps"], config["freeze"], config["pinned"]) == (0, "backbone", [])
    tried = dict(re.findall(r"pixels, (\w+) takes .* loss of (\d\.\d+)", said))
    assert {"dinov2", "vit"} <= set(tried) and "Warning: even this" not in said
    assert {name.partition("/")[0] for name in machine.timed} == {"train", "val"}
    result = result_of(tmp_path / "job")
    assert "Trying" not in auto()[1] and result_of(tmp_path / "job") == result


def test_a_budget_that_nothing_fits_is_said_to_be_too_small(auto, machine):
    machine.secs = 10
    assert "even this takes about 16.4 minutes" in auto("--time-budget-minutes=2")[1]


@pytest.mark.slow
def test_a_run_that_finds_more_time_is_lengthened_and_can_be_repeated_and_resumed(auto, machine, tmp_path):
    machine.secs, job = 1.85, tmp_path / "job"  # so slow that it plans just over one epoch
    config, said = auto("--time-budget-minutes=10", "--save-checkpoints-steps=5", "--weight-decay=0.01")
    assert "fine-tuning of the last block" in said and "At this speed the run gets 12 steps" in said
    assert (config["train_steps"], config["warmup_steps"], config["weight_decay"]) == (12, 3, 0.01)
    start, midway = (checkpoints.read(job / f"model.ckpt-{step}") for step in (0, 10))
    moved = {name.split("/")[1] for name in start if name.endswith("/kernel") and (start[name] != midway[name]).any()}
    assert moved == {"block3", "kernel"}

    flags, end = shlex.split(re.search("To repeat this choice: (.*)", said)[1]), latest(job)
    assert "Trying" not in auto(*flags, "--save-checkpoints-steps=5", "--weight-decay=0.01", job=tmp_path / "again")[1]
    assert_same(checkpoints.read(tmp_path / "again/model.ckpt-10"), midway, 0)
    checkpoints.keep_only(job, [0, 5])
    assert "Resuming from step 5" in auto("--save-checkpoints-steps=5", "--weight-decay=0.01")[1]
    assert_same(checkpoints.read(job / "model.ckpt-10"), midway, 0)
    assert_same(latest(job), end, 0)


@pytest.mark.exports
def test_fine_tuning_that_does_harm_is_undone(auto, published, hard_photos, tmp_path):
    flags = [f"--model={published('vit')}", "--train-steps=3", "--learning-rate=3", "--warmup-steps=0"]
    assert "does not beat the probe" in auto(*flags)[1]
    probe = {"model": published("vit"), "crop_fraction": 1, "data_dir": hard_photos, "eval_batch_size": 32}
    probe["group_column"] = "none"
    expected, result = (
        ce.train(ce.make_config(recipe="probe", job_dir=tmp_path / "probe", **probe)),
        result_of(tmp_path / "job"),
    )
    assert [result[key] for key in ("accuracy", "validation_accuracy")] == [
        expected["accuracy"],
        expected["validation_accuracy"],
    ]
    photos = sorted(hard_photos.glob("test/*/*"))
    np.testing.assert_array_equal(*(ce.predict(tmp_path / job, photos)["logits"] for job in ("job", "probe")))


class Stop(ce.Callback):
    def after_steps(self, run, report):
        if run.step == 2:
            os.kill(os.getpid(), signal.SIGINT)


def test_a_stop_changes_neither_what_is_validated_nor_what_ships(auto, published, tmp_path):
    flags = [f"--model={published('vit')}", "--train-steps=5", "--warmup-steps=0"]
    auto(*flags, job=tmp_path / "whole")
    with pytest.raises(SystemExit):
        auto(*flags, f"--callbacks={__name__}:Stop")
    assert "Resuming from step 2" in auto(*flags)[1]
    whole, resumed = (ce.open_job(tmp_path / name) for name in ("whole", "job"))
    assert [row["step"] for row in resumed.history if row["subset"] == "validation"] == [0, 5]
    assert resumed.evaluate() == whole.evaluate()


def test_the_first_backbone_finds_the_groups_if_there_is_time(auto, machine, tmp_path):
    truth = write_subjects(tmp_path / "data", range(30))
    flags = f"--data-dir={tmp_path}/data", "--group-column=", "--train-steps=0"
    for machine.secs, evidence in ((0.01, "embeddings and thumbnails"), (1, "thumbnails")):
        job = tmp_path / evidence
        assert f"By their {evidence}, 120 of" in auto(*flags, "--time-budget-minutes=5", job=job)[1]
        subsets = {name: row["subset"] for name, row in used(job).items()}
        assert len({(truth[name], subset) for name, subset in subsets.items()}) == 30
        assert result_of(job)["eval_examples"] == sum(subset != "validation" for subset in subsets.values())


def test_validation_keeps_the_ends_of_long_images(auto, machine, published, tmp_path):
    machine.secs = 1
    for path in write_photos(tmp_path / "long", spread=20).glob("*/*"):
        (long := Image.new("RGB", (400, 50), "grey")).paste(Image.open(path))
        long.save(path)
    config, said = auto("--time-budget-minutes=2", f"--model={published('vit')}", f"--data-dir={tmp_path / 'long'}")
    assert config["resize"] in ("pad", "squash") and f"--resize={config['resize']}" in said and "so long" not in said
    assert result_of(tmp_path / "job")["accuracy"] > 0.8


@pytest.mark.parametrize(("column", "helps"), [(0, False), (1, True)], ids=["left or right", "top or bottom"])
def test_mirroring_is_kept_only_where_it_helps(column, helps):
    """The features are the pixels. One is bright, and no training image has that in the top right or bottom left."""

    def examples(corners):
        pixels = np.random.default_rng(0).integers(0, 40, (len(corners), 2, 2, 1), np.uint8)
        pixels[(np.arange(len(corners)), *np.transpose(corners))] = 200
        return from_arrays(pixels, np.array(corners)[:, 1 - column])

    plan = make_plan(ce.make_config(synthetic=True, model="tests.networks:Linear"))
    plan.model.task = SingleLabel("ab", plan.config)
    probe = runtime_of(plan).probe({})
    probe.features = lambda own: np.float32(own.read(np.arange(len(own))).reshape(-1, 4))
    train, validation = [(0, 0), (1, 1)] * 20, [(0, 0), (1, 1)] * 20 + [(0, 1), (1, 0)] * 3 * helps
    assert samples.mirroring_helps(plan, probe, examples(train), examples(validation)) == helps


@pytest.mark.slow
def test_with_much_time_validation_decides_how_many_blocks_train(auto, published):
    config, said = auto(f"--model={published('vit')}", "--learning-rate=0.003")
    last, every = map(float, re.findall(r"After 3 epochs of .* loss of (\d\.\d+)", said))
    assert last != every and (config["freeze"] == "") == (every < last) and "The budget is 10 minutes" in said


@pytest.mark.slow
def test_it_goes_on_from_an_earlier_jobs_model(auto, machine, published, tmp_path):
    machine.secs = 1
    auto("--time-budget-minutes=2", f"--model={published('convnext')}", job=tmp_path / "first")
    config, said = auto("--time-budget-minutes=2", f"--warm-start-from={tmp_path / 'first'}")
    assert config["model"] == str(published("convnext")) and f"Warm start from {tmp_path / 'first'}" in said


def test_a_model_that_is_too_large_or_cannot_be_had_is_passed_over(auto, machine, monkeypatch, refused, tmp_path):
    machine.secs, missing = 1, tmp_path / "missing"
    missing.mkdir()
    monkeypatch.setattr(search, "BACKBONES", [Backbone(str(missing), 0.001), *search.BACKBONES])
    config, said = auto("--time-budget-minutes=2", "--max-model-mb=0.06")
    assert config["model"].endswith("convnext") and "dinov2" not in said
    assert re.search(r"(?s)passing it over: \S+ has no config.json.*passing it over: \S+vit takes", said)
    assert "raise --max-model-mb" in refused(
        "--recipe=auto", "--synthetic", "--max-model-mb=1e-4", f"--job-dir={missing}"
    )
    assert "--time-budget-minutes was 2.0, not 3.0" in refused(
        *(
            "--recipe=auto",
            "--time-budget-minutes=3",
            f"--data-dir={config['data_dir']}",
            f"--job-dir={tmp_path / 'job'}",
        )
    )


class Clocked:
    """A run of 100 steps that has 100 seconds, and a warm-up of 20 steps."""

    step, total_steps, left, saved = 0, 100, 100.0, None

    def save(self):
        self.saved = self.step

    def ends_at(self, secs_of_step):
        keeper = Timekeeper(lambda: self.left, restart_secs=4, warmup=20, most=150)
        keeper.on_start(self)
        for self.step in range(1, self.total_steps + 1):  # noqa: B020
            self.left -= (secs := secs_of_step(self.step))
            try:
                keeper.after_steps(self, StepReport(1, secs, [], None))
            except OtherLength as other:
                assert self.saved == self.step
                return self.step, other.steps, keeper.was_cut_short
        return None


def test_the_length_is_settled_after_the_warm_up_and_cut_only_at_the_deadline():
    assert Clocked().ends_at(lambda step: 0.85 + 5 * (step == 1)) is None
    assert Clocked().ends_at(lambda step: 2) == (20, 45, False)  # 92 % of 60 seconds, less the restart
    assert Clocked().ends_at(lambda step: 0.1) == (20, 150, False)
    step, length, was_cut_short = Clocked().ends_at(lambda step: 0.875 if step <= 60 else 2.5)
    assert (step, length, was_cut_short) == (79, 79, True)
