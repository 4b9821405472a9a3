import csv

import numpy as np
import pytest
from PIL import Image

from cifar10_estimator.config import references
from tests.helpers import command

COLOURS = "blue", "green", "red"
FLAGS = {
    "multi_label": ["--task=multi_label"],
    "regression": ["--task=regression", "--label-column=price,cold"],
    "single_label": ["--label-column=main"],
}


def truths(n):
    """Which of its colours are bright, and two numbers that follow from them."""
    blue, green, red = tags = [n >> bit & 1 for bit in range(3)]
    return tags, [5000 + 800 * red + 300 * green + n % 7, -0.02 * blue - 0.5]


def picture(n):
    noise = np.random.default_rng(n).normal(0, [[[40]], [[10]]] * 8, (16, 1, 3)).mean(0) * 4
    return np.clip(
        np.random.default_rng(n).normal(noise + 80 + 90 * np.array(truths(n)[0][::-1]), 20, (16, 16, 3)), 0, 255
    ).astype(np.uint8)


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    """160 images, with a table of their tags, their numbers and one class."""
    root = tmp_path_factory.mktemp("labelled")
    with (root / "labels.csv").open("w") as file:
        (writer := csv.writer(file)).writerow(["image", "tags", "price", "cold", "main", "split"])
        for n in range(160):
            Image.fromarray(picture(n)).save(root / f"p{n}.png")
            tags, numbers = truths(n)
            names, split = np.compress(tags, COLOURS), "train" if n < 80 else "val" if n < 120 else "test"
            writer.writerow([f"p{n}.png", " ".join(names), *numbers, "<b>red</b>" if tags[2] else "=other", split])
    return root


@pytest.fixture(scope="session")
def flags_for(labelled):
    usual = ["--model=tests.networks:Linear", "--train-batch-size=16", "--seed=1", "--learning-rate=0.03"]
    return lambda task: [f"--data-dir={labelled}", *FLAGS[task], *usual]


@pytest.fixture(scope="session")
def job_of(flags_for, tmp_path_factory):
    jobs = {}

    def job(task):
        references.load("tests.networks:Linear", "--model")  # as training does, which another file may have asked for
        if task not in jobs:
            jobs[task] = tmp_path_factory.mktemp(task)
            pace = ["--train-steps=60", "--save-checkpoints-steps=30", "--mixup=0.2", "--calibrate", "--num-gpus=2"]
            command(*flags_for(task), f"--job-dir={jobs[task]}", *pace)
        return jobs[task]

    return job
