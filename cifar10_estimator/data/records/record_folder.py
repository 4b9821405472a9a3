"""A folder of records that another program wrote: which files are which subset, and what the classes are called."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from cifar10_estimator.data.contract import Shape
from cifar10_estimator.data.labels import MOST_CLASSES
from cifar10_estimator.data.photos.images import is_hidden
from cifar10_estimator.data.records.features import NO_LABEL, Encoding
from cifar10_estimator.data.records.manifest import CIFAR10_CLASSES, CIFAR10_SHAPE
from cifar10_estimator.data.records.record_files import RecordFiles
from cifar10_estimator.data.subsets.names import check_shards, split_word_in, subset_named, subsets_of_words
from cifar10_estimator.errors import UserError, listed
from cifar10_estimator.files import read_text

logger = logging.getLogger(__name__)

RECORD_NAME = re.compile(
    r"(?!.*\.(data|array_record)-\d).*(\.(tfrec|tfrecords?|records?)([_.-]\d+)?|[_-]\d+-of-\d+)(\.(gz|gzip|z|zz|zlib))?",
    re.IGNORECASE,
)
# Where some files are named so, others such as train_old.tfrecords are not part of the subset.
_PLAINEST = (
    re.compile(r"(train|validation|eval)\.tfrecords"),
    re.compile(
        r"(.*[_-])?(train|validation|val|test|eval)(([_-]\d+-of-\d+)?\.tfrecords?|(\.tfrecords?)?[_-]\d+-of-\d+)"
    ),
)
_MOST_DEPTH = 4  # TensorFlow Datasets' are at most NAME/CONFIG/VERSION/
_CIFAR10_STARTS = {"train": [6, 9, 9, 4, 1, 1, 2, 7, 8, 3], "eval": [3, 8, 8, 0, 6, 6, 1, 6, 3, 1]}
_NOT_CLASSES = ("background", "__background__", "_background_", "dummy", "???")


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name)) if folder.is_dir() else []


def records_in(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if RECORD_NAME.fullmatch(path.name) and not path.is_dir()]


def _named_files(folder: Path) -> dict[Path, str | None]:
    """The folder's record files, or else its split folders', each with the word that names its subset."""
    if own := records_in(folder):
        return {path: split_word_in(path.name) for path in own}
    splits = [path for path in _visible(folder) if subset_named(path.name)]
    return {
        path: split_word_in(split.name) or subset_named(split.name) for split in splits for path in records_in(split)
    }


def find_root(data_dir: Path) -> Path | None:
    """The folder that holds the records: this one, or the only one beneath it."""
    folders = [data_dir]
    for _ in range(_MOST_DEPTH):
        if roots := [folder for folder in folders if _named_files(folder)]:
            if len(roots) > 1:
                raise UserError(f"{data_dir} holds several sets of records, in {listed(roots)}; give --data-dir one.")
            return roots[0]
        folders = [path for folder in folders for path in _visible(folder) if path.is_dir()]
    return None


def files_by_subset(root: Path) -> dict[str, list[Path]]:
    words = _named_files(root)
    subset_of = subsets_of_words(words.values())
    found: dict[str, list[Path]] = defaultdict(list)
    for path, word in words.items():
        if word or not any(words.values()):  # files that are not split at all are for training
            found[subset_of[word or "train"]].append(path)
    for subset, paths in found.items():
        plainest = ([path for path in paths if pattern.fullmatch(path.name)] for pattern in _PLAINEST)
        found[subset] = paths = next(filter(None, plainest), paths)
        if other := next((path for path in paths if words[path] != words[paths[0]]), None):
            raise UserError(f"{paths[0]} and {other} are both the {subset} subset; move or rename one.")
        check_shards(subset, paths)
    if "train" not in found:
        raise UserError(f"{root} has no train records; copy them there.")
    if unused := sorted(path.name for path in set(words) - {path for paths in found.values() for path in paths}):
        logger.warning(f"passing over {listed(unused)} in {root}; name the files of a subset alike to use them all.")
    return dict(found)


def _read_names(path: Path, offset: int, largest: int) -> tuple[str, ...]:
    """From the class that `offset` makes the first."""
    lines = {number: line.strip() for number, line in enumerate(read_text(path).splitlines(), 1) if line.strip()}
    if not lines:
        raise UserError(f"{path} is empty; write a class's name on each line, or delete it.")
    has_colons = any(re.match(r"\d+\s*:", line) for line in lines.values())
    entries = {
        n: re.fullmatch(r"(\d{1,9})\s*:\s*(.*)" if has_colons else r"(\d{1,9})[\s,;]+(.*)", line)
        for n, line in lines.items()
    }
    if not has_colons and not all(entries.values()):
        plain = tuple(lines.values())
        if offset and plain[0].lower() in _NOT_CLASSES:
            return plain[offset:]
        if offset and len(plain) == largest + 1:
            raise UserError(f"{path} may start at label 0 or at label {offset}; write each line as index:name.")
        return plain
    names: dict[int, str] = {}
    for number, entry in entries.items():
        if not entry or int(entry[1]) >= MOST_CLASSES + offset or names.setdefault(int(entry[1]), entry[2]) != entry[2]:
            raise UserError(
                f"Line {number} of {path} is {lines[number][:40]!r}; write each line as index:name, with an index of "
                f"its own below {MOST_CLASSES:,}."
            )
    return tuple(names.get(index) or str(index) for index in range(offset, max(names) + 1))


def listed_names(root: Path, label_feature: str, offset: int = 0, largest: int = 0) -> tuple[str, ...]:
    """Empty where no file lists them."""
    for name in ("labels.txt", f"{(label_feature or 'label').replace('/', '-')}.labels.txt"):
        if (root / name).is_file():
            return _read_names(root / name, offset, largest)
    return ()


def class_names(
    root: Path, files: dict[str, RecordFiles], shape: Shape, label_feature: str, offset: int
) -> tuple[str, ...]:
    scans = {subset: each.scan for subset, each in files.items()}
    largest = max(int(scan.labels.max()) for scan in scans.values())
    if names := listed_names(root, label_feature, offset, largest):
        return names
    train = scans["train"]
    if (train.label_names != "").any():
        return tuple(sorted(set(files["train"].label_texts()) - {str(NO_LABEL)}))
    starts = [
        scans[subset].labels[:10].tolist() == start for subset, start in _CIFAR10_STARTS.items() if subset in files
    ]
    if shape == CIFAR10_SHAPE and any(starts) and largest < len(CIFAR10_CLASSES):
        return CIFAR10_CLASSES[offset:]
    count = max(largest + 1, int(train.one_hot_lengths.max()))
    if shape == CIFAR10_SHAPE and train.encodings[0] == Encoding.ORIGINAL and not train.one_hot_lengths.any():
        count = max(count, len(CIFAR10_CLASSES))  # so that TensorFlow 1's jobs on such records fit
    return tuple(map(str, range(offset, min(count, MOST_CLASSES + offset))))
