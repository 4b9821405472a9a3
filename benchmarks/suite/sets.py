"""The suite's data sets, each cut from its published files. No subject is in both train/ and test/.

They stay outside the project. docs/results.md says where each is from.
"""

import csv
import itertools
import random
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import photo_folder

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_OF_A_SUBSET = 500


class Photo(NamedTuple):
    subset: str
    label: str
    path: Path


def _drawn(photos: list[Photo]) -> Iterator[Photo]:
    for subset in (TRAIN, TEST):
        yield from random.Random(0).sample(sorted(each for each in photos if each.subset == subset), _OF_A_SUBSET)


def _halves(labelled: list[tuple[str, Path]]) -> Iterator[Photo]:
    """For a set that names no subjects."""
    drawn = random.Random(0).sample(sorted(labelled), 2 * _OF_A_SUBSET)
    for place, (label, path) in enumerate(drawn):
        yield Photo(TRAIN if place < _OF_A_SUBSET else TEST, label, path)


def _cifar(source: Path) -> Iterator[Photo]:
    with tempfile.TemporaryDirectory() as scratch:
        photo_folder.write(source, Path(scratch))
        for path in Path(scratch).glob("*/*/*.png"):
            yield Photo(path.parts[-3], path.parent.name, path)


def _groceries(source: Path) -> Iterator[Photo]:
    for own, subset in (("train", TRAIN), ("val", VALIDATION), ("test", TEST)):
        for path in (source / "dataset" / own).rglob("*.jpg"):
            yield Photo(subset, path.parent.name, path)


def _clothes(source: Path) -> Iterator[Photo]:
    """The ten commonest garments. Senders with odd numbers are for the test."""
    with (source / "images.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["label"] != "Not sure"]
    garments = dict(Counter(row["label"] for row in rows).most_common(10))
    photos = [
        Photo(TEST if int(row["sender_id"]) % 2 else TRAIN, row["label"], source / "images" / f"{row['image']}.jpg")
        for row in rows
        if row["label"] in garments
    ]
    return _drawn([photo for photo in photos if photo.path.exists()])


def _solar(source: Path) -> Iterator[Photo]:
    """A module has about sixty cells, which are numbered in a row. Every other such block is for the test."""
    data, photos = source / "src" / "elpv_dataset" / "data", []
    for place, line in enumerate((data / "labels.csv").read_text(encoding="utf-8").splitlines()):
        name, chance_of_defect, _ = line.split()
        photos.append(
            Photo(TEST if place // 60 % 2 else TRAIN, f"grade-{round(3 * float(chance_of_defect))}", data / name)
        )
    return _drawn(photos)


def _tiles(source: Path) -> Iterator[Photo]:
    """A tile's shots have numbers close together. Most faultless tiles are left out."""
    shots = sorted((int(path.stem.rpartition("_")[2]), path) for path in source.glob("MT_*/Imgs/*.jpg"))
    tile = 0
    for (earlier, _), (number, path) in itertools.pairwise([(-1000, Path()), *shots]):
        tile += number - earlier > 400
        label = path.parts[-3].removeprefix("MT_")
        if label != "Free" or tile % 5 < 2:
            yield Photo(TEST if zlib.crc32(bytes([tile % 256])) % 5 < 2 else TRAIN, label, path)


def _signs(source: Path) -> Iterator[Photo]:
    """People were photographed one after another."""
    for digit in (source / "Dataset").iterdir():
        paths = sorted(digit.glob("IMG_*"), key=lambda path: int(path.stem.removeprefix("IMG_")))
        yield from (Photo(TRAIN, digit.name, path) for path in paths[:50])
        yield from (Photo(TEST, digit.name, path) for path in paths[-50:])


def _aerial(source: Path) -> Iterator[Photo]:
    return _halves([(path.parent.name[1:], path) for path in source.glob("*/*.jpg")])


def _steel(source: Path) -> Iterator[Photo]:
    return _halves([(path.stem.rpartition("_")[0], path) for path in source.glob("IMAGES/*.jpg")])


def _blood(source: Path) -> Iterator[Photo]:
    """White cells from two laboratories. The fifth kind has only four, and is left out."""
    kinds = {"1": "neutrophil", "2": "lymphocyte", "3": "monocyte", "4": "eosinophil"}
    for laboratory in ("Dataset 1", "Dataset 2"):
        _, *lines = (source / f"Class Labels of {laboratory}.csv").read_text(encoding="utf-8").splitlines()
        for number, kind in csv.reader(lines):
            if kind in kinds:
                yield Photo(TEST if int(number) % 2 else TRAIN, kinds[kind], source / laboratory / f"{number:0>3}.bmp")


def _circuits(source: Path) -> Iterator[Photo]:
    """Each part of a board is there with faults and without. One of the two is taken, and every other board tests."""
    photos = []
    for place, board in enumerate(sorted(source.glob("PCBData/group*"))):
        for number, faulty in enumerate(sorted(board.glob("*/*_test.jpg"))):
            sound = faulty.with_name(faulty.name.replace("_test", "_temp"))
            label, path = ("faulty", faulty) if number % 2 else ("sound", sound)
            photos.append(Photo(TEST if place % 2 else TRAIN, label, path))
    return _drawn(photos)


def _brains(source: Path) -> Iterator[Photo]:
    """Slices of MRI scans. The whole of its own test set is taken."""
    training = sorted(source.glob("Training/*/*.jpg"))
    yield from (Photo(TRAIN, path.parent.name, path) for path in random.Random(0).sample(training, _OF_A_SUBSET))
    yield from (Photo(TEST, path.parent.name, path) for path in source.glob("Testing/*/*.jpg"))


def _letters(source: Path) -> Iterator[Photo]:
    """Forty Korean letters. Twenty people drew each, and those with even numbers are for the test."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.unpack_archive(source / "python" / "images_background_small1.zip", scratch)
        for path in Path(scratch).glob("*/Korean/*/*.png"):
            person = int(path.stem.rpartition("_")[2])
            yield Photo(TRAIN if person % 2 else TEST, path.parent.name, path)


class Published(NamedTuple):
    folder: str  # as `git clone` names it
    photos: Callable[[Path], Iterator[Photo]]


SETS = {
    "signs": Published("Sign-Language-Digits-Dataset", _signs),
    "tiles": Published("Magnetic-tile-defect-datasets.", _tiles),
    "solar": Published("elpv-dataset", _solar),
    "clothes": Published("clothing-dataset", _clothes),
    "aerial": Published("RSSCN7", _aerial),
    "steel": Published("NEU-DET-Steel-Surface-Defect-Detection", _steel),
    "cifar": Published("cifar-10-batches-bin", _cifar),
    "groceries": Published("GroceryStoreDataset", _groceries),
    "blood": Published("segmentation_WBC", _blood),
    "circuits": Published("DeepPCB", _circuits),
    "brains": Published("Brain-Tumor-Classification-DataSet", _brains),
    "letters": Published("omniglot", _letters),
}


def folder_of(name: str, sources: Path) -> Path:
    """Its class folders, which are written beside the published files the first time."""
    folder, source = sources / "suite" / name, sources / SETS[name].folder
    if not folder.exists():
        if not source.is_dir():
            raise SystemExit(f"{source} is missing; docs/results.md says where to get it.")
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        for subset, label, path in SETS[name].photos(source):
            target = unfinished / subset / label / path.name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target.with_stem(f"{path.parent.name} {path.stem}") if target.exists() else target)
        unfinished.rename(folder)
    return folder
