"""`train` on a program's own images and labels."""

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from tests.helpers import assert_same, command, latest
from tests.tasks.conftest import COLOURS, picture, truths

pytestmark = pytest.mark.no_exports

IMAGES = np.stack([picture(n) for n in range(200)])
TAGS, NUMBERS = (np.array(each) for each in zip(*map(truths, range(200))))
IS_RED = TAGS[:, 2]


def config_of(job, **settings):
    usual = {"model": "tests.networks:Linear", "train_batch_size": 16, "learning_rate": 0.03, "train_steps": 30}
    return ce.make_config(job_dir=job, seed=1, **usual | settings)


def test_arrays_become_a_job_that_resumes_and_that_the_commands_read(tmp_path, capsys):
    given = {"images": IMAGES[:160], "labels": IS_RED[:160], "test": (IMAGES[160:], IS_RED[160:])}
    ce.train(config_of(tmp_path / "resumed", train_steps=10), **given)
    result = ce.train(config_of(tmp_path / "resumed"), **given)
    one_hot = given | {"labels": np.eye(2)[IS_RED[:160]], "test": (IMAGES[160:], np.eye(2)[IS_RED[160:]])}
    ce.train(config_of(tmp_path / "whole"), **one_hot)
    assert_same(latest(tmp_path / "resumed"), latest(tmp_path / "whole"), 0)
    predicted = ce.predict(tmp_path / "resumed", IMAGES[160:])["classes"]
    assert result["eval_examples"] == 40 and 0.7 < result["accuracy"] == pytest.approx(
        np.mean(predicted == IS_RED[160:])
    )
    with ce.open_job(tmp_path / "resumed") as job:
        assert job.evaluate(IMAGES, IS_RED)["left_out"] == 160
    command("evaluate", f"--job-dir={tmp_path / 'resumed'}")
    assert '"eval_examples": 40' in capsys.readouterr().out

    with pytest.raises(ce.UserError, match="other"):
        ce.train(config_of(tmp_path / "resumed", train_steps=40), **given | {"labels": 1 - IS_RED[:160]})
    assert len(list((tmp_path / "resumed").glob("arrays-*"))) == 1


@pytest.mark.exports
def test_images_of_many_sizes_train_under_their_labels_names(tmp_path):
    images = [Image.fromarray(image).resize((16 + n % 5, 20)) for n, image in enumerate(IMAGES)]
    names = np.where(IS_RED, "5", "2").tolist()
    assert ce.train(config_of(tmp_path, image_size=16), images=images, labels=names)["accuracy"] > 0.7
    with ce.open_job(tmp_path) as job:
        assert np.mean(job.predict(images)["labels"] == names) > 0.7
        with pytest.raises(ce.UserError, match="a class's name or its place"):
            job.evaluate(IMAGES[:2], [0, 1])


@pytest.mark.parametrize(
    ("task", "labels", "names"),
    [
        ("multi_label", [list(np.compress(row, COLOURS)) for row in TAGS], COLOURS),
        ("regression", NUMBERS[:, 0], ("value",)),
    ],
    ids=["tags", "numbers"],
)
def test_tags_and_numbers_are_learnt(task, labels, names, tmp_path):
    ce.train(config_of(tmp_path, task=task, train_steps=60), images=IMAGES, labels=labels)
    with ce.open_job(tmp_path) as job:
        found = job.predict(IMAGES)
        assert job.class_names == names
    if task == "regression":
        assert np.corrcoef(found["values"][:, 0], labels)[0, 1] > 0.8
    else:
        assert np.mean(found["tags"] == TAGS) > 0.8


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"labels": None}, "images and the labels"),
        ({"labels": IS_RED[:-1]}, "200 images and 199 labels"),
        ({"labels": NUMBERS[:, 1]}, 'task="regression"'),
        ({"labels": TAGS}, 'task="multi_label"'),
        ({"labels": ["a", "b"] * 99 + ["a", None]}, "Image 199 has no label"),
        ({"labels": np.zeros(200, int)}, "class"),
        ({"images": IMAGES / 255}, "0 to 255"),
        ({"images": IMAGES.transpose(0, 3, 1, 2)}, "channels must be last"),
        ({"images": "photos"}, "data_dir"),
        ({"test": IMAGES}, "pair"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(given, words, tmp_path):
    with pytest.raises(ce.UserError, match=words):
        ce.train(config_of(tmp_path), **{"images": IMAGES, "labels": IS_RED} | given)
    assert list(tmp_path.iterdir()) == []


def test_arrays_in_another_place_are_sent_to_the_right_one(tmp_path):
    with pytest.raises(ce.UserError, match="images="):
        ce.make_config(data_dir=IMAGES)
    with pytest.raises(ce.UserError, match="images="):
        ce.train(config_of(tmp_path), IMAGES, IS_RED)
