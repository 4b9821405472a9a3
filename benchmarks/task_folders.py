"""Writes real images with tags or with numbers, and prints what a trivial guess scores on the test images.

    python -m benchmarks.task_folders mosaics cifar-10-data FOLDER   # four images each; the tags are their classes
    python -m benchmarks.task_folders rotations mnist-data FOLDER    # digits, turned by up to 60 degrees either way

No source image is used twice.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator.data.opening import open_dataset

COUNTS = {"mosaics": (1000, 200, 500), "rotations": (10_000, 1000, 2000)}


def main(kind: str, records: str, folder: str) -> None:
    dataset, rng = open_dataset(ce.make_config(data_dir=records)), np.random.default_rng(0)
    source, names = dataset.subsets["train"], np.array(dataset.spec.class_names)
    subsets, rows = np.repeat(["train", "validation", "test"], COUNTS[kind]), []
    Path(folder).mkdir(parents=True)
    for number, subset in enumerate(subsets):
        if kind == "mosaics":
            four = source.read(positions := 4 * number + np.arange(4))
            image = Image.fromarray(np.hstack(np.hstack(four.reshape(2, 2, *four.shape[1:]))))
            label = "|".join(names[np.unique(source.labels[positions])])
        else:
            label = round(rng.uniform(-60, 60), 1)
            image = Image.fromarray(source.read(np.array([number]))[0, ..., 0]).rotate(label, Image.BILINEAR)
        image.save(Path(folder, f"{number}.png"))
        rows.append((f"{number}.png", label, subset))
    with Path(folder, "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "tags" if kind == "mosaics" else "degrees", "split"), *rows])
    train, test = ([label for _, label, subset in rows if subset == wanted] for wanted in ("train", "test"))
    if kind == "mosaics":
        shares = [np.mean([name in label.split("|") for label in test]) for name in names]
        print(f"The same answer for every image has a mean average precision of {np.mean(shares):.1%}.")
    else:
        print(f"The training median has a mean absolute error of {np.abs(test - np.median(train)).mean():.1f} degrees.")


if __name__ == "__main__":
    main(*sys.argv[1:])
