"""Folders in which each subject has several images."""

import csv
import datetime

import numpy as np
from PIL import ExifTags, Image


def subject(number, side=32):
    """Smooth blotches, which no other subject has."""
    blocks = np.random.default_rng(number).integers(40, 216, (5, 5, 3), np.uint8)
    return np.asarray(Image.fromarray(blocks).resize((side, side), Image.BICUBIC))


def shot(number, take, noise=3):
    """Each take is mirrored or turned in another way, and lit otherwise."""
    pixels = np.rot90(subject(number)[:, :: 1 - 2 * (take % 2)], take // 2) * (1 - 0.05 * take)
    return np.uint8((pixels + np.random.default_rng([number, take]).normal(0, noise, pixels.shape)).clip(0, 255))


def save(path, pixels, taken=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if taken is not None:
        when = datetime.datetime(2020, 1, 1) + datetime.timedelta(seconds=taken)
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{when:%Y:%m:%d %H:%M:%S}"
    Image.fromarray(pixels).save(path, exif=exif)


def in_letters(*numbers):
    """A name that shows no order and no part in common."""
    return "".join(np.random.default_rng([7, *numbers]).choice(list("abcdefghij"), 12))


def write_subjects(root, numbers, takes=range(4)):
    """Returns each file's subject by its name. A subject's class has nothing to do with its looks."""
    truth = {}
    for number in numbers:
        for take in takes:
            truth[name := f"{in_letters(number, take)}.png"] = number
            save(root / "abc"[number % 3] / name, shot(number, take))
    return truth


def used(job):
    with open(job / "examples-used.csv") as file:
        return {row["id"].rpartition("/")[2]: row for row in csv.DictReader(file)}


def partition(by_name):
    """The sets of names that have the same value."""
    return {frozenset(name for name, own in by_name.items() if own == value) for value in by_name.values()}
