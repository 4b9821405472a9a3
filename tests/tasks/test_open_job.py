"""A trained job in a notebook. What it returns is compared with what the commands and the exports give."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from tests.helpers import command, result_of, serve
from tests.tasks.conftest import COLOURS, picture, truths

TEST_IMAGES = range(120, 160)


def class_of(n):
    return "<b>red</b>" if truths(n)[0][2] else "=other"


@pytest.fixture(scope="module")
def job(job_of):
    with ce.open_job(job_of("single_label")) as opened:
        yield opened


@pytest.fixture(scope="module")
def new_photos(tmp_path_factory):
    """Images that no job has seen. A third have the wrong label, so that the score is not simply 1."""
    root = tmp_path_factory.mktemp("new")
    with (root / "labels.csv").open("w") as file:
        csv.writer(file).writerows([("image", "main"), *((f"{n}.png", new_label(n)) for n in range(200, 230))])
    for n in range(200, 230):
        Image.fromarray(picture(n)).save(root / f"{n}.png")
    return root


def new_label(n):
    return class_of(n + 4 * (n % 3 == 0))


def test_evaluate_returns_what_the_command_prints_and_what_training_found(job, job_of, capsys):
    found, result = job.evaluate(), result_of(job_of("single_label"))
    command("evaluate", f"--job-dir={job_of('single_label')}")
    assert found == json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (found["accuracy"], found["loss"]) == pytest.approx((result["accuracy"], result["loss"]), rel=1e-4)
    assert job.evaluate(subset="validation")["accuracy"] == pytest.approx(result["validation_accuracy"])


def test_a_folder_and_its_arrays_score_as_their_predictions_do(job, new_photos):
    images, names = np.stack([picture(n) for n in range(200, 230)]), [new_label(n) for n in range(200, 230)]
    expected = np.mean(job.predict(images)["labels"] == names)
    numbers = [job.class_names.index(name) for name in names]
    assert 0.5 < expected < 0.9
    for given in [
        (new_photos,),
        (str(new_photos),),
        (images, names),
        (images, numbers),
        (images, np.eye(2)[numbers]),
        ([Image.fromarray(image) for image in images], np.array(numbers)[:, None]),
    ]:
        found = job.evaluate(*given)
        assert (found["accuracy"], found["eval_examples"]) == (pytest.approx(expected), 30)


def test_files_that_were_trained_on_are_left_out_of_a_score(job, labelled):
    numbers = [*range(10), *TEST_IMAGES]
    found = job.evaluate([labelled / f"p{n}.png" for n in numbers], [class_of(n) for n in numbers])
    assert (found["eval_examples"], found["left_out"]) == (40, 10)


@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_tags_and_numbers_are_scored_from_arrays_as_from_their_table(task, job_of):
    images = np.stack([picture(n) for n in TEST_IMAGES])
    tags, numbers = zip(*map(truths, TEST_IMAGES))
    as_names = [list(np.compress(row, COLOURS)) for row in tags]
    with ce.open_job(job_of(task)) as job:
        expected = job.evaluate()["loss"]
        for labels in [np.array(tags), as_names] if task == "multi_label" else [numbers]:
            assert job.evaluate(images, labels)["loss"] == pytest.approx(expected, rel=1e-4)


def test_predict_takes_folders_files_and_arrays_and_agrees_with_an_export(job, new_photos, tmp_path):
    of_folder = job.predict(new_photos, top_k=2)
    assert list(of_folder["ids"]) == [str(new_photos / f"{n}.png") for n in range(200, 230)]
    images = np.stack([picture(n) for n in range(200, 230)])
    served = serve(job.export(tmp_path / "model"), image=images)["probabilities"]
    for found in (of_folder, job.predict(images), job.predict(list(of_folder["ids"]))):
        np.testing.assert_allclose(found["probabilities"], served, atol=1e-5)
    np.testing.assert_array_equal(of_folder["top_labels"][:, 0], of_folder["labels"])
    assert job.predict(images[0])["probabilities"].shape == (1, 2)


def test_an_exports_format_follows_its_name(job, tmp_path):
    assert job.export(tmp_path / "model.tflite").read_bytes()[4:8] == b"TFL3"


def test_the_history_is_that_of_metrics_csv(job, job_of):
    with (job_of("single_label") / "metrics.csv").open() as file:
        expected = [(int(row["step"]), row["subset"], float(row["loss"])) for row in csv.DictReader(file)]
    assert [(row["step"], row["subset"], row["loss"]) for row in job.history] == expected
    assert {subset for _, subset, _ in expected} == {"train", "validation", "test"}


def test_the_model_is_loaded_once(job_of, tmp_path):
    folder = shutil.copytree(job_of("single_label"), tmp_path / "job")
    with ce.open_job(folder, checkpoint=30) as job:
        before = job.predict(picture(0))["logits"]
        for path in folder.rglob("model.ckpt-*"):
            path.unlink()
        np.testing.assert_array_equal(job.predict(picture(0))["logits"], before)
        assert job.evaluate()["global_step"] == 30


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda job: job.evaluate(np.stack([picture(0)])), "no labels"),
        (lambda job: job.evaluate([picture(0)], [0, 1]), "1 images and 2 labels"),
        (lambda job: job.evaluate([picture(200)], ["mauve"]), "mauve"),
        (lambda job: job.evaluate(subset="tests"), "tests"),
        (lambda job: job.evaluate(learning_rate=1), "takes no learning_rate"),
        (lambda job: job.predict([]), "nothing to classify"),
        (lambda job: job.predict(picture(0) / 255), "0 to 255"),
        (lambda job: job.export("model", format="torch"), "torch"),
        (lambda job: ce.open_job("no-such-job"), "no-such-job"),
    ],
)
def test_a_mistake_is_named(call, words, job):
    with pytest.raises(ce.UserError, match=words):
        call(job)
