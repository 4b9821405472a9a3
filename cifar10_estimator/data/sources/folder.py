"""Image files, labelled by their folders or by a table, with or without train, val and test folders above them."""

import functools
import logging
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from cifar10_estimator.data.photos import images
from cifar10_estimator.data.sources.source import (
    RawSubset,
    ReadOptions,
    Source,
    common_shape,
    converted,
    sorted_classes,
)
from cifar10_estimator.data.sources.table import ImageFinder, Row, Table
from cifar10_estimator.data.subsets.splits import SUBSET_OF, split_word_in, subset_named, words_of
from cifar10_estimator.errors import UserError, listed

logger = logging.getLogger(__name__)

Labelled = dict[str, list[tuple[Path, str]]]  # by subset: each image with its class
_UNLABELLED = {"unlabeled", "unlabelled", "unsupervised"}


def _folders(parent: Path) -> list[Path]:
    return sorted(path for path in parent.iterdir() if path.is_dir() and not images.is_hidden(path.name))


def _class_of(folder: Path) -> str:
    return unicodedata.normalize("NFC", folder.name)  # macOS stores accents decomposed


def _images_in(folder: Path) -> list[Path]:
    return [path for path in images.files_under(folder) if images.is_image(path)]


def _by_folder(folders: list[Path]) -> list[tuple[Path, str]]:
    return [(path, _class_of(folder)) for folder in folders for path in _images_in(folder)]


def _subset_roots(base: Path, has_table: bool) -> dict[str, Path]:
    roots: dict[str, Path] = {}
    for folder in _folders(base):
        if (subset := subset_named(folder.name)) and _images_in(folder) and roots.setdefault(subset, folder) != folder:
            raise UserError(f"{roots[subset]} and {folder} are both the {subset} subset; merge or rename them.")
    # A train is also a vehicle. Beside other classes, with nothing else to show a split, it is one of them.
    is_class = list(roots) == ["train"] and not (_folders(roots["train"]) or has_table)
    return {} if is_class else roots


def _class_folders(root: Path, known: set[str]) -> list[Path]:
    """Beneath any folders that only wrap them, as in train/train/ and val/images/."""
    while len(folders := _folders(root)) == 1 and _class_of(folders[0]) not in known:
        root = folders[0]
    return folders


def _from_folders(base: Path, roots: dict[str, Path]) -> Labelled:
    others = [each for each in _folders(base) if each not in roots.values() and each.name.lower() not in _UNLABELLED]
    inner = {folder: _folders(folder) for folder in others}
    if not roots and inner and all(own and all(subset_named(each.name) for each in own) for own in inner.values()):
        found: Labelled = defaultdict(list)  # cat/train/, cat/test/, dog/train/ and so on
        for folder, split in ((folder, split) for folder, own in inner.items() for split in own):
            found[subset_named(split.name) or ""] += [(path, _class_of(folder)) for path in _images_in(split)]
        return found
    train = _by_folder(_class_folders(roots["train"], set()) if "train" in roots else others)
    known = {name for _, name in train}
    return {subset: _by_folder(_class_folders(root, known)) for subset, root in roots.items()} | {"train": train}


def _subset_of_table(path: Path, roots: dict[str, Path]) -> str | None:
    inside = next((subset for subset, root in roots.items() if root in path.parents), None)
    named = {SUBSET_OF[word] for word in words_of(path.stem) if word in SUBSET_OF}
    return SUBSET_OF[split_word_in(path.stem) or ""] if len(named) == 1 else inside


def _table_rows(tables: list[Path], pictures: list[Path], roots: dict[str, Path], options: ReadOptions) -> list[Row]:
    rows, header = [], ""
    for path in sorted(tables, key=lambda path: _subset_of_table(path, roots) not in (None, "train")):
        subset = _subset_of_table(path, roots)
        root = roots.get(subset or "")
        table = Table(path, ImageFinder([p for p in pictures if not root or root in p.parents], roots), options)
        if not table.names_images:
            if options.labels:
                raise UserError(f"No column of {path} names an image in the source; correct --labels or --source.")
            continue
        own, own_header = table.rows(header, may_be_unlabelled=subset == "eval")
        header = header or own_header
        logger.info(f"{path} labels {len(own):,} images{f' by its column {own_header!r}' if own_header else ''}.")
        for row in own:
            inside = next((name for name, folder in roots.items() if folder in row.image.parents), "train")
            rows.append(row._replace(subset=row.subset or subset or inside))
    return rows


def _from_rows(rows: list[Row]) -> Labelled:
    by_image: dict[Path, Row] = {}
    spellings: dict[str, Row] = {}
    for row in rows:
        plainly = unicodedata.normalize("NFKC", row.label).casefold().rstrip(".")
        earlier, alike = by_image.setdefault(row.image, row), spellings.setdefault(plainly, row)
        if earlier.label != row.label or earlier.subset != row.subset:
            raise UserError(
                f"{row.place} gives {row.image.name} another {'label' if earlier.label != row.label else 'subset'} "
                f"than l{earlier.place[1:]}; keep one, or choose the tables with --labels."
            )
        if alike.label != row.label:
            raise UserError(
                f"{row.place} has {row.label!r}, and l{alike.place[1:]} {alike.label!r}; spell a class one way."
            )
    found: Labelled = defaultdict(list)
    for row in sorted(by_image.values(), key=lambda row: (row.label, row.image)):  # as in class folders
        found[row.subset or "train"].append((row.image, row.label))
    return found


def _is_label_table(path: Path) -> bool:
    is_table = path.suffix.lower() in (".csv", ".tsv") or path.name.endswith("_annotations.txt")
    return is_table and "submission" not in path.name.lower()  # a competition's sample has made-up labels


def _labelled(source: Path, files: list[Path], options: ReadOptions) -> Labelled:
    base, pictures = source, [path for path in files if images.is_image(path)]
    while len(folders := _folders(base)) == 1 and _folders(folders[0]):  # an unpacked archive's wrapper
        base = folders[0]
    tables = list(options.labels) or [path for path in files if _is_label_table(path)]
    roots = _subset_roots(base, bool(tables))
    found = {subset: own for subset, own in _from_folders(base, roots).items() if own}
    names = {name for _, name in found.get("train", ())}
    are_no_classes = len(names) < 2 or any({"images", "imgs"} & set(words_of(name)) for name in names)
    if tables and (options.labels or are_no_classes):
        return _from_rows(_table_rows(tables, pictures, roots, options)) or found
    if tables and (flat := [root for subset, root in roots.items() if subset not in found]):
        pictures = [path for path in pictures if any(root in path.parents for root in flat)]
        # Not a table for the whole set: it may mean training images that have the same names.
        own = [path for path in tables if _subset_of_table(path, roots) not in (None, *found)]
        return _from_rows(_table_rows(own, pictures, roots, options)) | found
    return found


def read_folder(source: Path, options: ReadOptions, is_for_training: bool = True) -> Source:
    """A folder that is only scored may have one class, and no training images."""
    if not source.is_dir():
        raise UserError(f"{source} is not a folder; give --source a folder with one folder for each class.")
    files = list(images.files_under(source))
    found = _labelled(source, files, options)
    names = sorted_classes(
        name for subset, own in found.items() if subset == "train" or not is_for_training for _, name in own
    )
    if len(names) < (2 if is_for_training else 1):
        raise UserError(
            f"{source} has training images of {len(names)} classes; put each class in a folder of its own, or give "
            "--labels a table of images and labels."
        )
    paths = [path for examples in found.values() for path, _ in examples]
    strays = sorted(set(files) - set(paths))
    if unlabelled := [path for path in strays if images.is_image(path)]:
        logger.warning(f"passing over {len(unlabelled):,} images that have no label, such as {unlabelled[0]}.")
    if others := [path for path in strays if not images.is_image(path)]:
        logger.info(f"Files that are not images: {listed([path.relative_to(source) for path in others], 3)}.")
    shape, label_of = common_shape(paths, options), {name: label for label, name in enumerate(names)}

    def load(examples: list[tuple[Path, str]], position: int) -> np.ndarray | bytes:
        return converted(examples[position][0], shape)

    def raw_subset(examples: list[tuple[Path, str]]) -> RawSubset:
        for path, name in examples:
            if name not in label_of:
                raise UserError(f"The class {name} of {path} has no training images; add some or remove it.")
        ids = [str(path.relative_to(source)) for path, _ in examples]
        labels = np.array([label_of[name] for _, name in examples])
        return RawSubset(labels, functools.partial(load, examples), ids, file=lambda at: examples[at][0].read_bytes())

    return Source(shape, names, {subset: raw_subset(examples) for subset, examples in found.items()})
