"""Writes 1,000 CIFAR-10 images to train on and 2,000 to test on, as a folder of PNG files.

python -m benchmarks.photo_folder CIFAR_RECORDS FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator.data.opening import open_dataset


def write(cifar: Path, folder: Path) -> None:
    dataset = open_dataset(ce.make_config(data_dir=str(cifar)))
    for split, subset, each in (("train", "train", 100), ("test", "validation", 200)):
        examples = dataset.subsets[subset]
        for label, name in enumerate(dataset.spec.class_names):
            (folder / split / name).mkdir(parents=True)
            positions = np.flatnonzero(examples.labels == label)[:each]
            for position, pixels in zip(positions, examples.read(positions)):
                Image.fromarray(pixels).save(folder / split / name / f"{position}.png")


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]))
