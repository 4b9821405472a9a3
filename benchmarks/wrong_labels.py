"""Flips 5 % of MNIST's training labels and scores them: python -m benchmarks.wrong_labels MNIST_FOLDER"""

import csv
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from cifar10_estimator.cli import main as command
from cifar10_estimator.data.sources import idx


def main(source: str) -> None:
    mnist, rng = idx.read_idx(Path(source)), np.random.default_rng(0)
    labels, rows = mnist.index.labels, mnist.index.rows_of("train")
    flipped = rng.permutation(len(rows)) < len(rows) // 20
    labels[rows] = np.where(flipped, (labels[rows] + rng.integers(1, 10, len(rows))) % 10, labels[rows])
    with tempfile.TemporaryDirectory() as scratch:
        data, job = f"--data-dir={scratch}/data", f"--job-dir={scratch}/job"
        with mock.patch.object(idx, "read_idx", return_value=mnist):
            command(["convert", "--dataset=mnist", f"--source={source}", data])
        command([data, job, "--model=mnist_convnet", "--train-epochs=1", "--seed=1", "--num-gpus=2"])
        command(["gradients", "score", job, f"--output={scratch}/scores.csv"])
        with open(f"{scratch}/scores.csv") as file:
            ranked = [int(row["id"]) for row in csv.DictReader(file)]
    top = ranked[: len(ranked) // 20]
    print(f"{flipped[top].mean():.1%} of the top {len(top):,} of {len(ranked):,} are flipped")


if __name__ == "__main__":
    main(sys.argv[1])
