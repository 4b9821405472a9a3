"""The planner on a machine whose speed is made up: no test here depends on the time that it takes."""

import dataclasses
import json
import os
import re
import shlex
import signal
import sys
import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator.auto import budget, candidates, priors, trials, tuning
from cifar10_estimator.auto.candidates import Backbone, Candidate, Way
from cifar10_estimator.auto.default import with_auto_for_photos
from cifar10_estimator.auto.plans import int8_megabytes
from cifar10_estimator.auto.sample import Marks
from cifar10_estimator.auto.teachers import Teaching
from cifar10_estimator.data.sources.image_files import ImageFiles
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.probing.features import Features
from cifar10_estimator.training import loop
from cifar10_estimator.training.step import feed
from tests.buckets.conftest import cache, s3, s3_server  # noqa: F401
from tests.data.subjects import used, write_subjects
from tests.helpers import TINY, assert_same, command, latest, result_of
from tests.pretrained.published import write_photos

pytestmark = pytest.mark.no_exports

pytest.importorskip("scipy")


def write_subsets(root, train, val, test, **looks):
    """So many photos of each class, and none in two subsets."""
    for subset, each, first in (("train", train, 0), ("val", val, 100), ("test", test, 200)):
        write_photos(root / subset, each, first=first, **looks)
    return root


@pytest.fixture(scope="module")
def hard_photos(tmp_path_factory):
    """A probe gets several of the validation photos wrong."""
    return write_subsets(tmp_path_factory.mktemp("hard"), train=16, val=10, test=4, spread=135)


@pytest.fixture
def machine(published, monkeypatch):
    """Its clock moves only for a batch's features, by `secs` an image, and for a step, by `step_secs`."""
    own = SimpleNamespace(now=0.0, secs=0.01, step_secs=0.5, computed=0)
    checked, after_steps = Features._checked, loop.Loop.after_steps

    def timed_features(features, batch):
        own.now += own.secs * len(batch)
        own.computed += len(batch)
        return checked(features, batch)

    def timed_steps(run, step, *others):
        own.now += own.step_secs * (step - run.step)
        return after_steps(run, step, *others)

    def enter(*entries, errors=None):
        """Each is a backbone's name, or that and a way. `errors` are those on the suite's one set."""
        parameters = {"convnext": 0.005, "vit": 0.02, "dinov2": 0.09}
        listed = []
        for name, _, way in (entry.partition(" ") for entry in entries):
            backbone = Backbone(name, str(published(name)), parameters[name], 1 + parameters[name])
            listed.append(Candidate(backbone, way=Way(way or Way.PROBE)))
        monkeypatch.setattr(candidates, "CANDIDATES", listed)
        monkeypatch.setattr(priors, "read", lambda: {"a set": dict(zip(map(str, listed), errors))} if errors else {})

    own.enter = enter
    enter("convnext", "vit")
    monkeypatch.setattr(Features, "_checked", timed_features)
    monkeypatch.setattr(loop.Loop, "after_steps", timed_steps)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: own.now))
    monkeypatch.setattr(budget.Clock, "elapsed", property(lambda clock: own.now))
    monkeypatch.setattr(tuning, "_MOST_EPOCHS", 5)
    monkeypatch.setattr(tuning, "_LEAST_STEPS", 1)
    return own


@pytest.fixture
def auto(hard_photos, machine, tmp_path, capsys):
    def run(*flags, job=tmp_path / "job"):
        capsys.readouterr()
        machine.now = machine.computed = 0
        # These untrained networks see little but colour, so that most photos would look alike to them.
        usual = "--recipe=auto", "--image-size=32", "--group-column=none", "--seed=2"
        command(*usual, f"--data-dir={hard_photos}", f"--job-dir={job}", *flags)
        return json.loads((job / "config.json").read_text())["config"], capsys.readouterr().err

    return run


@pytest.fixture
def blinded(monkeypatch):
    """The named backbones' probes get features that are noise."""

    def blind(*names):
        features_of = trials.Loaded.features_of

        def noise(loaded, examples):
            features = features_of(loaded, examples)
            if loaded.candidate.backbone.name in names:
                return np.random.default_rng(0).normal(size=features.shape).astype(np.float32)
            return features

        monkeypatch.setattr(trials.Loaded, "features_of", noise)

    return blind


@pytest.fixture(scope="module")
def easy_photos(tmp_path_factory):
    return write_subsets(tmp_path_factory.mktemp("easy"), train=40, val=4, test=4, spread=15)


def tried(said):
    return re.findall(r"(?m)^  (\w+) at \d+ pixels, (probed|trained whole): accuracy", said)


def test_all_trials_decode_a_photo_once_and_read_no_test_photo(auto, machine, monkeypatch, tmp_path):
    read, visit = Counter(), ImageFiles._visit

    def counted(files, place, work):
        read[files.index.ids[place]] += not (tmp_path / "job/config.json").exists()
        return visit(files, place, work)

    machine.enter("convnext", "convnext trained whole", "vit")
    monkeypatch.setattr(ImageFiles, "_visit", counted)
    _, said = auto("--time-budget-minutes=5", "--resize=squash", "--eval-batch-size=1")
    assert tried(said)[:3] == [("convnext", "probed"), ("convnext", "trained whole"), ("vit", "probed")]
    assert {name.partition("/")[0] for name in +read} == {"train"}
    assert sorted((+read).values())[:-1] == [1] * 47  # the other one times each backbone
    result = result_of(tmp_path / "job")
    assert "Trying" not in auto("--resize=squash")[1] and result_of(tmp_path / "job") == result


def test_a_trial_overrules_the_suite_and_a_clear_loser_is_dropped_early(auto, machine, blinded, tmp_path):
    machine.enter("convnext", "vit", "dinov2", errors=[0.1, 0.05, 0.5])
    blinded("convnext", "dinov2")
    config, said = auto(f"--data-dir={write_photos(tmp_path / 'photos', 40, spread=50)}", "--train-steps=0")
    assert config["model"].endswith("vit") and re.search("dinov2 at .* clearly behind", said)

    machine.enter("convnext", "vit", "dinov2", errors=[0.1, 0.5, 0.05])
    config, said = auto(f"--data-dir={tmp_path / 'photos'}", "--train-steps=0", job=tmp_path / "other")
    assert config["model"].endswith("vit") and [name for name, _ in tried(said)] == ["convnext", "dinov2", "vit"]


@pytest.mark.parametrize(("errors", "chosen"), [([0.1, 0.2], "convnext"), ([0.2, 0.1], "vit")])
def test_the_suite_settles_a_tie(errors, chosen, auto, machine, monkeypatch):
    machine.enter("convnext", "vit", errors=errors)
    monkeypatch.setattr(trials.Loaded, "features_of", lambda _, examples: np.float32(examples.labels[:, None] > 0))
    assert auto("--train-steps=0", "--resize=squash")[0]["model"].endswith(chosen)


def test_a_flawless_trial_ends_the_race_and_says_so(auto, easy_photos):
    config, said = auto(f"--data-dir={easy_photos}")
    assert tried(said) == [("convnext", "probed")] and config["train_steps"] == 0
    assert "The budget is 10 minutes" in said and "end early, as it made no mistake" in said


def test_a_network_is_trained_whole_where_that_beats_the_probes(auto, machine, blinded, easy_photos, tmp_path):
    machine.enter("convnext", "convnext trained whole")
    blinded("convnext")
    machine.step_secs, flags, job = 1.5, [f"--data-dir={easy_photos}", "--learning-rate=0.003"], tmp_path / "job"
    config, said = auto(*flags, "--time-budget-minutes=1.5")
    assert "Chose convnext at 32 pixels, trained whole." in said and config["freeze"] == ""
    assert 70 < machine.now <= 90 and result_of(job)["accuracy"] > 0.9 and (job / "likely-wrong-labels.csv").exists()

    repeating = shlex.split(re.search("To repeat this choice: (.*)", said)[1])
    assert "Trying" not in auto(*flags, *repeating, job=tmp_path / "again")[1]
    assert_same(latest(tmp_path / "again"), latest(job), 0)


@pytest.mark.parametrize(("task", "metric"), [("multi_label", "mean_average_precision"), ("regression", "r2")])
def test_tags_and_numbers_are_raced_by_their_own_loss(task, metric, auto, machine, blinded, tmp_path):
    photos = write_photos(tmp_path / "photos", 40, spread=15)
    rows = [
        f"{path.relative_to(photos)},{path.parent.name if task == 'multi_label' else len(path.parent.name)}"
        for path in photos.glob("*/*")
    ]
    (photos / "labels.csv").write_text("\n".join(["path,label", *rows]))
    machine.enter("convnext", "convnext trained whole", "vit")
    blinded("convnext")
    config, said = auto(f"--data-dir={photos}", f"--task={task}", "--learning-rate=1e-9", "--time-budget-minutes=2")
    assert "convnext at 32 pixels, trained whole: " in said and config["model"].endswith("vit")
    assert result_of(tmp_path / "job")[metric] > 0.9


def test_a_probe_is_not_fine_tuned_for_a_handful_of_steps(auto, machine, monkeypatch, tmp_path):
    machine.enter("vit")
    machine.secs, flags = 0.5, ["--time-budget-minutes=4", "--eval-batch-size=4"]
    assert 3 < auto(*flags)[0]["train_steps"] <= 15
    monkeypatch.setattr(tuning, "_LEAST_STEPS", 100)
    assert "and then fine-tuned" not in auto(*flags, job=tmp_path / "brief")[1]


def test_the_quickest_backbone_does_not_win_unopposed_when_its_trials_were_slow(auto, machine, blinded, easy_photos):
    machine.enter("convnext trained whole", "convnext", "vit", errors=[0.1, 0.2, 0.3])
    blinded("convnext")
    machine.step_secs = 2  # the trial takes over 40 % of the budget, and learns nothing at this rate
    config, said = auto(f"--data-dir={easy_photos}", "--learning-rate=1e-9", "--time-budget-minutes=1.2")
    assert tried(said) == [("convnext", "probed"), ("convnext", "trained whole"), ("vit", "probed")]
    assert config["model"].endswith("vit")


def test_no_second_network_is_trained_whole_where_the_first_was_clearly_behind(auto, machine, tmp_path):
    machine.enter("convnext", "convnext trained whole", "vit trained whole", "dinov2")
    photos = write_photos(tmp_path / "photos", 40, spread=50)
    said = auto(f"--data-dir={photos}", "--learning-rate=1e-9", "--time-budget-minutes=5")[1]
    assert "convnext at 32 pixels, trained whole: " in said and "dinov2 at" in said and "vit at" not in said


@pytest.mark.parametrize(("minutes", "trained"), [(1, ["convnext"]), (1.5, ["convnext", "vit"])])
def test_a_second_network_is_trained_whole_only_if_a_full_job_fits_too(
    minutes, trained, auto, machine, blinded, easy_photos
):
    machine.enter("convnext trained whole", "vit trained whole", errors=[0.1, 0.1])
    blinded("convnext", "vit")
    said = auto(f"--data-dir={easy_photos}", "--learning-rate=1e-9", f"--time-budget-minutes={minutes}")[1]
    assert [name for name, way in tried(said) if way == "trained whole"] == trained


def test_a_budget_that_nothing_fits_is_said_to_be_too_small(auto, machine):
    machine.secs = 10
    config, said = auto("--time-budget-minutes=2")
    assert "even this takes about" in said and config["train_steps"] == 0 and len(tried(said)) == 1


@pytest.fixture
def slow_decoding(machine, monkeypatch):
    """A photo takes a second, which is a hundred times what a network takes. It counts them by their ids."""
    decoded, visit, lock = Counter(), ImageFiles._visit, threading.Lock()

    def timed(files, place, work):
        with lock:
            machine.now += 1
            decoded[files.index.ids[place]] += 1
        return visit(files, place, work)

    monkeypatch.setattr(ImageFiles, "_visit", timed)
    return decoded


def test_slow_decoding_is_not_taken_for_a_slow_network(auto, machine, slow_decoding, monkeypatch):
    small, large = candidates.CANDIDATES
    monkeypatch.setattr(candidates, "CANDIDATES", [small, large._replace(backbone=large.backbone._replace(cost=8))])
    _, said = auto("--time-budget-minutes=4", "--eval-batch-size=16", "--train-steps=0", "--resize=squash")
    assert tried(said) == [("convnext", "probed"), ("vit", "probed")] and machine.now < 4 * 60


def test_the_photos_are_decoded_before_the_steps_and_kept_for_a_new_length(auto, machine, slow_decoding, monkeypatch):
    machine.enter("vit")
    machine.secs, totals, after_steps = 2, set(), budget.Timekeeper.after_steps

    def counting(keeper, run, report):
        totals.add(slow_decoding.total())
        after_steps(keeper, run, report)

    monkeypatch.setattr(feed, "_MOST_SHARED_STEPS", 1)  # or it would read this whole set ahead
    monkeypatch.setattr(budget.Timekeeper, "after_steps", counting)
    _, said = auto("--time-budget-minutes=22", "--eval-batch-size=4", "--train-batch-size=4")
    assert "At this speed the run gets 60 steps" in said
    assert max(totals) - min(totals) == 4  # the job stores these as its sample, once more


def test_cached_features_cost_nothing(auto, machine, tmp_path):
    machine.secs = 1
    flags = ["--eval-batch-size=2", "--train-steps=0", "--resize=squash", "--time-budget-minutes=0.5"]
    assert "even this takes" in auto(*flags)[1]
    assert "even this takes" not in auto(*flags, job=tmp_path / "again")[1] and machine.now < 30


def test_a_set_that_is_too_large_for_the_budget_is_tried_at_a_smaller_size(machine, published, hard_photos, tmp_path):
    machine.secs = 0.5  # a pass takes 45 seconds
    given = {"model": published("vit"), "time_budget_minutes": 1, "train_steps": 0, "eval_batch_size": 2}
    ce.train(ce.make_config(data_dir=hard_photos, job_dir=tmp_path / "job", group_column="none", **given))
    assert ce.open_job(tmp_path / "job").config.image_size == 168


@pytest.mark.slow
def test_a_run_that_finds_more_time_is_lengthened_and_can_be_repeated_and_resumed(auto, machine, tmp_path):
    machine.enter("vit")
    machine.secs, job = 0.5, tmp_path / "job"
    own = "--save-checkpoints-steps=5", "--weight-decay=0.01"
    config, said = auto("--time-budget-minutes=4", "--eval-batch-size=4", *own)
    assert "probed and then fine-tuned" in said and "At this speed the run gets 15 steps" in said
    assert (config["train_steps"], config["warmup_steps"], config["weight_decay"]) == (15, 3, 0.01)
    start, midway = (checkpoints.read(job / f"model.ckpt-{step}") for step in (0, 10))
    moved = {name.split("/")[1] for name in start if name.endswith("/kernel") and (start[name] != midway[name]).any()}
    assert moved == {"block3", "kernel"}

    flags, end = shlex.split(re.search("To repeat this choice: (.*)", said)[1]), latest(job)
    assert "Trying" not in auto(*flags, *own, job=tmp_path / "again")[1]
    assert_same(checkpoints.read(tmp_path / "again/model.ckpt-10"), midway, 0)
    checkpoints.keep_only(job, [0, 5])
    assert "Resuming from step 5" in auto(*own)[1]
    assert_same(checkpoints.read(job / "model.ckpt-10"), midway, 0)
    assert_same(latest(job), end, 0)


@pytest.mark.exports
def test_fine_tuning_that_does_harm_is_undone(auto, published, hard_photos, tmp_path):
    flags = [f"--model={published('vit')}", "--train-steps=3", "--learning-rate=3", "--warmup-steps=0"]
    assert "does not beat the probe" in auto(*flags)[1]
    probe = {"model": published("vit"), "data_dir": hard_photos, "eval_batch_size": 32}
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


def test_the_first_backbone_finds_the_groups_and_the_sample_does_not_count_in_the_score(auto, machine, tmp_path):
    truth = write_subjects(tmp_path / "data", range(30))
    flags = f"--data-dir={tmp_path}/data", "--group-column=", "--train-steps=0"
    for machine.secs, evidence in ((1, "thumbnails"), (0.01, "embeddings and thumbnails")):
        job = tmp_path / evidence
        said = auto(*flags, "--time-budget-minutes=5", job=job)[1]
        assert f"By their {evidence}, 120 of" in said
        subsets = {name: row["subset"] for name, row in used(job).items()}
        assert len({(truth[name], subset) for name, subset in subsets.items()}) == 30
        sampled = int(re.search(r"on (\d+) held-out", said)[1])
        assert result_of(job)["eval_examples"] == sum(each != "validation" for each in subsets.values()) - sampled


def test_a_validation_set_of_the_users_judges_the_trials_if_it_is_large(auto, tmp_path):
    write_subsets(tmp_path / "photos", train=8, val=50, test=2)
    assert "on 150 held-out" in auto(f"--data-dir={tmp_path / 'photos'}", "--train-steps=0")[1]


@pytest.mark.parametrize(("left", "resizes"), [(0, ["pad", "squash"]), (175, ["crop"])], ids=["end", "middle"])
def test_long_images_are_cropped_only_where_that_is_better(left, resizes, auto, tmp_path):
    rng = np.random.default_rng(0)
    for path in write_photos(tmp_path / "long", 40, spread=20).glob("*/*"):
        clutter = np.uint8(rng.integers(0, 256, (1, 8, 3)) if left else np.full((1, 8, 3), 128))
        (long := Image.fromarray(clutter).resize((400, 50))).paste(Image.open(path), (left - 8 * bool(left), 0))
        long.save(path)
    config, said = auto("--train-steps=0", f"--data-dir={tmp_path / 'long'}")
    assert config["resize"] in resizes and f"--resize={config['resize']}" in said and "so long" not in said
    assert result_of(tmp_path / "job")["accuracy"] > 0.8


@pytest.mark.slow
def test_it_goes_on_from_an_earlier_jobs_model(auto, machine, published, tmp_path):
    auto("--train-steps=2", f"--model={published('vit')}", job=tmp_path / "first")
    config, said = auto("--time-budget-minutes=2", f"--warm-start-from={tmp_path / 'first'}")
    assert config["model"] == str(published("vit")) and f"Warm start from {tmp_path / 'first'}" in said
    assert "on 30 held-out" in said  # it has learnt from the others


def test_a_model_that_is_too_large_or_cannot_be_had_is_passed_over(auto, machine, monkeypatch, refused, tmp_path):
    (missing := tmp_path / "missing").mkdir()
    machine.enter("convnext", "vit", "dinov2")
    absent = Candidate(Backbone("absent", str(missing), 0.001, 0.1))
    monkeypatch.setattr(candidates, "CANDIDATES", [absent, *candidates.CANDIDATES])
    config, said = auto("--time-budget-minutes=2", "--max-model-mb=0.08", "--train-steps=0")
    assert config["model"].endswith("convnext") and "dinov2" not in said
    assert re.search(r"(?s)passing it over: \S+ has no config.json.*passing it over: \S+vit takes", said)
    assert "raise --max-model-mb" in refused("--synthetic", "--max-model-mb=1e-4", f"--job-dir={missing}")
    again = f"--data-dir={config['data_dir']}", f"--job-dir={tmp_path / 'job'}"
    assert "--time-budget-minutes was 2.0, not 3.0" in refused("--time-budget-minutes=3", *again)


def test_rich_features_give_way_to_a_limit_on_the_size(auto, machine, tmp_path):
    machine.enter("vit")
    config, _ = auto("--train-steps=0", job=tmp_path / "rich")
    with ce.open_job(tmp_path / "rich") as job:
        limit = int8_megabytes(job.trained.model) - 1e-6
    smaller, said = auto("--train-steps=0", f"--max-model-mb={limit}")
    assert config["rich_features"] and not smaller["rich_features"] and "--rich-features=False" in said
    with ce.open_job(tmp_path / "job") as job:
        assert job.export(tmp_path / "model.tflite", quantize="int8").stat().st_size < 1e6 * limit


def test_photos_get_auto_unless_the_user_says_what_to_train(machine, easy_photos, tmp_path, capsys):
    def recipe_of(name):
        return ce.open_job(tmp_path / name).config.recipe

    flags = f"--data-dir={easy_photos}", "--image-size=32", "--group-column=none"
    command(*flags, f"--job-dir={tmp_path / 'bare'}")
    assert recipe_of("bare") == "auto" and "these photos get --recipe=auto" in capsys.readouterr().err
    command(*flags, f"--job-dir={tmp_path / 'bare'}")
    assert "Trying" not in capsys.readouterr().err

    config = ce.make_config(data_dir=easy_photos, image_size=32, group_column="none", job_dir=tmp_path / "python")
    ce.train(config)
    ce.train(dataclasses.replace(config, job_dir=str(tmp_path / "changed"), num_layers=8, train_steps=1))
    assert (recipe_of("python"), recipe_of("changed")) == ("auto", "original")
    assert len(ce.create_network(dataclasses.replace(config, job_dir=""))[1]) > 200  # ResNet-44's


@pytest.mark.parametrize(
    "given", [{"model": "resnet"}, {"recipe": "original"}, {"train_epochs": 1}, {"hparams": "num_layers=20"}], ids=str
)
def test_a_model_a_recipe_or_a_length_keeps_the_defaults(given, easy_photos):
    assert with_auto_for_photos(ce.make_config(data_dir=easy_photos)).recipe == "auto"
    assert with_auto_for_photos(ce.make_config(data_dir=easy_photos, **given)).recipe == "original"


def test_records_and_a_job_that_has_begun_keep_the_defaults(easy_photos, tmp_path):
    command("convert", "--dataset=folder", f"--source={easy_photos}", f"--data-dir={tmp_path / 'records'}")
    command(f"--data-dir={easy_photos}", f"--job-dir={tmp_path / 'job'}", f"--model={TINY}", "--train-steps=1")
    for given in ({"data_dir": tmp_path / "records"}, {"data_dir": easy_photos, "job_dir": tmp_path / "job"}):
        assert with_auto_for_photos(ce.make_config(**given)).recipe == "original"


def test_without_the_extra_or_any_network_it_gives_the_ways_on(easy_photos, monkeypatch, refused, tmp_path):
    flags = f"--data-dir={easy_photos}", f"--job-dir={tmp_path / 'job'}"
    monkeypatch.setattr(candidates, "CANDIDATES", [Candidate(Backbone("absent", str(tmp_path), 1))])
    assert re.search("check the connection.* as --model.*--recipe=fast", refused(*flags))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert re.search(r"pip install '.\[pretrained\]'.*--recipe=fast", refused(*flags))


@pytest.mark.parametrize("is_ahead", [True, False])
def test_a_size_limit_and_unlabelled_photos_get_a_teacher_if_it_is_ahead(
    is_ahead, auto, machine, tmp_path, monkeypatch
):
    machine.enter("convnext", "convnext trained whole", "dinov2")
    checked = Features._checked

    def blind_but_for_teacher(features, batch):
        found, is_teacher = checked(features, batch), "dinov2" in features._config.model
        return found if is_teacher else np.random.default_rng(len(found)).normal(size=found.shape).astype(np.float32)

    monkeypatch.setattr(Features, "_checked", blind_but_for_teacher)
    pays = Teaching.pays

    def with_slight_lead(teaching, leader):
        with mock.patch.object(Marks, "lead_over", return_value=0.5 if is_ahead else -0.5):
            return pays(teaching, leader)

    monkeypatch.setattr(Teaching, "pays", with_slight_lead)
    more = write_photos(tmp_path / "more", 5, first=500, spread=135)
    flags = "--time-budget-minutes=3", "--max-model-mb=0.1", f"--unlabelled={more}", "--learning-rate=1e-9"
    config, said = auto(*flags)
    assert (tmp_path / "job/teacher/result.json").exists() and config["model"].endswith("convnext")
    assert bool(config["teacher"]) == is_ahead == ("and 15 with no label" in said) == ("is left out" not in said)
    if is_ahead:
        assert ce.open_job(tmp_path / "job/teacher").config.model.endswith("dinov2") and config["train_steps"] > 0
        assert used(tmp_path / "job").items() >= used(tmp_path / "job/teacher").items()
    assert "Trying" not in auto(*flags)[1]


@pytest.mark.slow
def test_a_teacher_is_kept_in_a_bucket_with_its_student(s3, machine, hard_photos, tmp_path, monkeypatch):  # noqa: F811
    machine.enter("convnext", "convnext trained whole", "dinov2")
    monkeypatch.setattr(Teaching, "pays", lambda *_: True)
    more, job = write_photos(tmp_path / "more", 5, first=500, spread=135), f"--job-dir={s3.url}/job"
    flags = "--time-budget-minutes=3", "--max-model-mb=0.1", "--image-size=32", "--group-column=none"
    command(job, f"--data-dir={hard_photos}", f"--unlabelled={more}", *flags)
    assert {"teacher/result.json", "lessons.npz", "result.json"} <= set(s3.names("job"))
    command("evaluate", f"{job}/teacher")


def test_no_teacher_is_looked_for_without_unlabelled_photos(auto, tmp_path):
    config, _ = auto("--time-budget-minutes=1", "--max-model-mb=0.1")
    assert not config["teacher"] and not (tmp_path / "job/teacher").exists()


@pytest.mark.parametrize(("rate", "has_enough"), [(0.05, False), (0.1, True)])
def test_with_few_normal_images_in_validation_only_probes_are_tried(rate, has_enough, auto, machine):
    machine.enter("convnext", "convnext trained whole")
    _, said = auto("--time-budget-minutes=3", "--normal-class=red", f"--false-alarm-rate={rate}")
    assert (("convnext", "trained whole") in tried(said)) == has_enough == ("only probes are tried" not in said)
    assert "held-out images of red" not in said
