"""A probe learns from every label, and its score comes from heads that never saw the image."""

import csv
import json
import shutil

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import cifar10_estimator as ce
from cifar10_estimator.config.schema import LossSettings
from cifar10_estimator.probing import folds
from cifar10_estimator.probing.head import Fitter, Labelled, Method
from cifar10_estimator.tasks.single_label import SingleLabel
from tests.data.subjects import in_letters, partition, save, shot, used
from tests.helpers import command, result_of, serve
from tests.pretrained.published import write_photos
from tests.tasks.conftest import COLOURS, picture, truths
from tests.tasks.test_report import report

pytestmark = pytest.mark.no_exports


@pytest.fixture
def probe(published, tmp_path):
    def run(data, *flags, job=tmp_path / "job"):
        model = f"--model={published('registers')}", "--precision=float32"
        command("--recipe=probe", *model, f"--data-dir={data}", f"--job-dir={job}", *flags)
        return job

    return run


def noisy(count=120):
    rng, labels = np.random.default_rng(0), np.arange(count, dtype=np.int32) % 3
    return Labelled(np.float32(rng.normal(size=(3, 20))[labels] + rng.normal(0, 2.5, (count, 20))), labels)


def test_heads_of_all_and_of_a_part_are_scikit_learns():
    features, labels = examples = noisy()
    numbers, fitter = np.arange(120) // 12, Fitter(SingleLabel("abc", LossSettings()), examples)
    logits = folds.out_of_fold(fitter, numbers, dict.fromkeys((0, 7), Method(0.1)))
    features = features / features.std(0)
    for fold in (0, 7):
        peer = LogisticRegression(C=1 / (120 * 0.1), tol=1e-8)
        peer.fit(features[numbers != fold], labels[numbers != fold])
        np.testing.assert_allclose(
            logits[numbers == fold], peer.decision_function(features[numbers == fold]), atol=0.03
        )


def test_a_folds_labels_have_no_say_in_its_logits():
    (features, labels), numbers, task = noisy(), np.arange(120) // 12, SingleLabel("abc", LossSettings())
    head, logits = folds.nested(Fitter(task, Labelled(features, labels)), numbers)
    other_head, others = folds.nested(Fitter(task, Labelled(features, np.where(numbers == 3, 0, labels))), numbers)
    np.testing.assert_array_equal(others[numbers == 3], logits[numbers == 3])
    assert np.abs(others - logits).max() > 0.05 and np.abs(other_head.kernel - head.kernel).max() > 0.005


def test_a_head_for_uneven_classes_does_not_ignore_the_rare_one():
    rng = np.random.default_rng(0)
    labels = np.int32(rng.random(4300) < 0.1)
    examples = Labelled(np.float32(rng.normal(size=(4300, 200)) + 0.12 * labels[:, None]), labels)
    train, test = examples.select(slice(300)), examples.select(slice(300, None))

    def recall(task):
        head, _ = folds.nested(Fitter(task, train), np.arange(300) % 10)
        return head.logits(test.features).argmax(1)[test.labels == 1].mean()

    assert recall(SingleLabel("ab", LossSettings(), train.labels)) > 2 * recall(SingleLabel("ab", LossSettings()))


def test_labels_that_only_subjects_predict_score_no_better_than_chance(probe, tmp_path, capsys):
    truth = {f"{in_letters(number, noise)}.png": (number, noise) for number in range(45) for noise in (1, 2, 3, 4)}
    for name, (number, noise) in truth.items():
        save(tmp_path / "data" / "abc"[number % 3] / name, shot(number, 0, noise))
    leaky = result_of(probe(tmp_path / "data", "--group-column=none", job=tmp_path / "leaky"))
    result = result_of(job := probe(tmp_path / "data"))
    assert "By their embeddings and thumbnails" in capsys.readouterr().err
    groups = partition({name: row["group"] or name for name, row in used(job).items()})
    assert all(
        any(subject <= group for group in groups) for subject in partition({n: own[0] for n, own in truth.items()})
    )
    assert result["accuracy"] < 0.45 < 0.7 < leaky["accuracy"]
    assert result["eval_examples"] == 180 >= 4 * result["eval_groups"]


@pytest.mark.exports
def test_a_small_set_is_cross_validated_and_all_of_it_goes_into_what_ships(probe, tmp_path, capsys):
    data = write_photos(tmp_path / "data", spread=110)
    result = result_of(job := probe(data))
    low, high = result["accuracy_interval"]
    last = capsys.readouterr().err.splitlines()[-1]
    assert f"{result['accuracy']:.2%} (95 % interval {low:.2%} to {high:.2%})" in last and "scores 33.33%" in last
    assert result["out_of_fold"] and result["eval_examples"] == 72

    opened, paths = ce.open_job(job), sorted(data.glob("*/*"))
    summary, final = opened.evaluate(), opened.predict(paths)
    assert all(summary[name] == result[name] for name in ("accuracy", "accuracy_interval", "loss", "temperature"))
    served = serve(result["export_dir"], "serving_bytes", image_bytes=[path.read_bytes() for path in paths[:9]])
    np.testing.assert_allclose(served["probabilities"], final["probabilities"][:9], atol=0.03)

    # At the least of a loss whose bias is all but free, the errors cancel out: here, over all 72 images.
    def mean_error(found, temperature):
        odds = np.exp(found["logits"] * temperature)
        targets = [[name == path.parent.name for name in opened.class_names] for path in paths]
        return np.abs((odds / odds.sum(1, keepdims=True) - targets).mean(0)).max()

    first = ce.predict(job, paths, "latest", calibrate=False)
    assert mean_error(final, result["temperature"]) < 0.002 < mean_error(first, 1)
    opened.export(tmp_path / "model", report=True)
    measured = json.loads((job / "report.json").read_text())
    assert (
        measured["model"]["accuracy"] == ce.open_job(job, "latest").evaluate()["accuracy"] and "caveat" not in measured
    )
    assert "caveat" not in ce.open_job(job, test_time_augmentation="flip").evaluate()
    with pytest.raises(ce.UserError, match="trained or validated on all"):
        opened.evaluate(shutil.copytree(data / "red", tmp_path / "again/red").parent)


def test_a_job_that_goes_on_from_a_probe_still_has_images_that_were_not_learnt(probe, photos, published, tmp_path):
    job = probe(photos)
    flags = f"--model={published('registers')}", f"--warm-start-from={job}", "--train-steps=1", "--learning-rate=1e-9"
    command(*flags, f"--data-dir={photos}", f"--job-dir={tmp_path}/next", "--nocalibrate")
    result = result_of(tmp_path / "next")
    assert result["left_out"] == 0 and "caveat" not in result and not result["out_of_fold"]
    kernels = (ce.load_model(*each)[1]["logits/kernel"] for each in ([tmp_path / "next"], [job, "latest"], [job]))
    started, checkpoint, shipped = kernels
    assert np.abs(started - checkpoint).max() < 1e-5 < np.abs(started - shipped).max()


@pytest.mark.parametrize("subsets", [("train", "test"), ("train", "val", "test")])
def test_with_your_own_test_the_rest_is_learnt_and_one_list_covers_it_all(subsets, probe, tmp_path, capsys):
    data, wrong = tmp_path / "data", {}
    for number, subset in enumerate(subsets):
        write_photos(data / subset, each=12, spread=20, first=100 * number)
        sorted((data / subset / "red").iterdir())[0].rename(data / subset / "blue/=moved.jpg")
        wrong[f"{subset}/blue/=moved.jpg"] = "red"
    result = result_of(job := probe(data))
    test = sorted(data.glob("test/*/*"))
    opened = ce.open_job(job)
    are_right = opened.predict(test)["labels"] == [path.parent.name for path in test]
    assert result.get("accuracy_with_left_out", result["accuracy"]) == are_right.mean() and not result["out_of_fold"]
    assert f"with the held-out images: {36 * (len(subsets) - 1)} in all" in capsys.readouterr().err
    assert opened.evaluate(subset="validation")["out_of_fold"]

    with open(job / "likely-wrong-labels.csv") as file:
        first = list(csv.DictReader(file))[: len(subsets)]
    assert {row["id"]: row["suggested"] for row in first} == wrong
    (job / "likely-wrong-labels.csv").write_text("as a spreadsheet;saved it")
    page, _ = report(job, tmp_path / "page.html", capsys)
    assert all(f"Labelled blue, suggested red{name}" in page.text for name in wrong)


def test_training_on_validation_too_does_not_choose_the_penalty_on_it(probe, tmp_path):
    for number, subset in enumerate(("train", "val", "test")):
        write_photos(tmp_path / "data" / subset, each=10, spread=135, first=100 * number)
    usual = probe(tmp_path / "data")
    both = probe(tmp_path / "data", "--train-subset=train+validation", job=tmp_path / "both")
    np.testing.assert_allclose(ce.load_model(both)[1]["logits/kernel"], ce.load_model(usual)[1]["logits/kernel"], 1e-4)
    assert result_of(both)["temperature"] == pytest.approx(result_of(usual)["temperature"])


def test_a_probe_is_fitted_again_when_a_held_out_label_is_corrected_and_a_probe_of_it_is_as_good(probe, tmp_path):
    data = write_photos(tmp_path / "data")
    before = ce.load_model(job := probe(data))[1]["logits/kernel"]
    held = next(
        row
        for row in csv.DictReader((job / "examples-used.csv").open())
        if row["subset"] == "eval" and row["label"] != "red"
    )
    (data / held["id"]).rename(data / "red/corrected.jpg")
    result = result_of(probe(data))
    assert np.abs(ce.load_model(job)[1]["logits/kernel"] - before).max() > 1e-3
    child = result_of(probe(data, f"--warm-start-from={job}", job=tmp_path / "child"))
    assert (child["accuracy"], child["eval_examples"]) == (result["accuracy"], 72)


@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_tags_and_numbers_are_cross_validated_too(task, probe, tmp_path):
    with open(tmp_path / "labels.csv", "w") as file:
        file.write("image,label\n")
        for n in range(80):
            save(tmp_path / f"data/{n}.png", picture(n))
            tags, numbers = truths(n) if n != 7 else ([0, 0, 0], [2500])
            file.write(f"{n}.png,{numbers[0] if task == 'regression' else ' '.join(np.compress(tags, COLOURS))}\n")
    flags = f"--task={task}", f"--labels={tmp_path}/labels.csv", "--group-column=none"
    result = result_of(job := probe(tmp_path / "data", *flags))
    name = "mean_absolute_error" if task == "regression" else "mean_average_precision"
    low, high = result[f"{name}_interval"]
    assert low < result[name] < high and not low < result[f"baseline_{name}"] < high and result["eval_examples"] == 80
    assert ce.open_job(job).evaluate()[name] == result[name]
    assert (job / "likely-wrong-labels.csv").read_text().count("\n7.png,") == 1


def test_a_damaged_refit_is_named(probe, photos, refused):
    job = probe(photos)
    (job / "refit.npz").write_bytes(b"PK")
    assert "refit.npz is not as the job wrote it" in refused("evaluate", f"--job-dir={job}")
