"""Images that are files, in a folder or within Parquet files. They keep their size and shape until they are read."""

import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.data import labels, marks
from cifar10_estimator.data.contract import SUBSETS, DataSpec
from cifar10_estimator.data.examples import Pixels, resized_pixels
from cifar10_estimator.data.index import Index, group_digest, text_column
from cifar10_estimator.data.label_kinds import CLASSES, NUMBERS, TAGS
from cifar10_estimator.data.labels import Cells
from cifar10_estimator.data.other_tasks import advice_on
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.photos.checks import Checks, Content
from cifar10_estimator.data.photos.colours import Extent
from cifar10_estimator.data.sources.source import ReadOptions, Source
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    """What a reader says of one image."""

    id: str
    subset: str
    cells: Cells
    group: str = ""
    lacking: Cells | None = None  # the tags that it is known to lack; any other is unknown. None if it lacks all others


def _check_trained(root: Path, entries: Sequence[Entry], names: Sequence[str]) -> None:
    trained = {entry.cells for entry in entries if entry.subset == "train"}
    for entry in entries:
        if entry.cells not in trained:
            fix = advice_on(names) or "add some, or give it to --exclude-labels"
            raise UserError(f"The class {entry.cells[0]} of {root / entry.id} has no training images; {fix}.")


def _check_spellings(root: Path, entries: Sequence[Entry], names: Sequence[str], known: Sequence[str]) -> None:
    """Names that a job already has apart stay so."""
    firsts: dict[str, str] = {}
    for name in names:
        first = firsts.setdefault(labels.likeness(name), name)
        if first != name and not (first in known and name in known):
            one, other = (next(entry.id for entry in entries if each in entry.cells) for each in (first, name))
            raise UserError(f"{root / one} is of {first!r}, and {other} of {name!r}; spell a class one way.")


def _mark_unknown(tags: np.ndarray, entries: Sequence[Entry], names: Sequence[str]) -> None:
    numbers = {name: number for number, name in enumerate(names)}
    for own, entry in zip(tags, entries):
        if entry.lacking is not None:
            is_unknown = own != marks.PRESENT
            is_unknown[[numbers[name] for name in entry.lacking if name in numbers]] = False
            own[is_unknown] = marks.UNKNOWN


def index_of(root: Path, entries: Sequence[Entry], options: ReadOptions, listed_names: Sequence[str] = ()) -> Index:
    """It opens no image. `listed_names` are the classes or columns in their order, where the source lists them."""
    kind = options.kind
    names = listed_names or labels.sorted_classes(name for entry in entries for name in entry.cells)
    # Of numbers, --exclude-labels names values that stand for no label, and not columns.
    excluded = labels.excluded(options.settings.exclude_labels, set(names))
    if kind is not NUMBERS:
        if options.is_for_training:
            labels.warn_of_absent(excluded, names)
        names = [name for name in names if name not in excluded]
        if not listed_names:
            _check_spellings(root, entries, names, options.known_names)
    kept = [
        entry._replace(cells=cells) for entry in entries if (cells := kind.without(entry.cells, excluded)) is not None
    ]
    kept.sort(key=lambda entry: SUBSETS.index(entry.subset))

    if not kept:
        raise UserError(f"{root} has no labelled training images; add some, or check --exclude-labels.")
    if options.is_for_training:
        if kept[0].subset != "train":
            raise UserError(
                f"{root} has no labelled training images, as the names of its folders or tables hold all out, such as "
                f"{kept[0].id} for {kept[0].subset}; add some, or rename those."
            )
        kind.check_count(names, root, "put each class in a folder of its own, or check the labels")
        if kind is CLASSES and not listed_names:
            _check_trained(root, kept, names)
    encoded = kind.encoded([entry.cells for entry in kept], names, lambda row: str(root / kept[row].id))
    if kind is TAGS:
        _mark_unknown(encoded, kept, names)
    return Index.of(
        kind,
        names,
        [entry.id for entry in kept],
        encoded,
        subsets=text_column([entry.subset for entry in kept]),
        groups=np.array([group_digest(entry.group) for entry in kept], np.uint64),
    )


class ImageFiles(Source):
    is_encoded = has_whole_files = True

    def __init__(self, root: Path, listed: Index, content_of: Content, checks: Checks) -> None:
        """`checks` are those of the `listed` images."""
        self._root, self._content_of, self.unreadable = root, content_of, checks.faults
        for name, fault in checks.faults.items():
            logger.warning(f"cannot read {root / name}, so it is passed over: {fault}")
        is_readable = checks.found["shape"][:, 0] > 0
        found, readable = checks.found[is_readable], listed.select(is_readable)
        self.index = replace(
            readable, places=np.arange(len(found)), digests=found["digest"].copy(), checksums=found["checksum"].copy()
        )
        for subset in SUBSETS:
            if listed.has(subset) and not readable.has(subset):
                fault = checks.faults[listed.of_subset(subset).ids[-1]]
                raise UserError(
                    f"No {subset} image could be read ({fault}); mend that, or replace the files named above."
                )
        self._trained = found[readable.rows_of("train")] if readable.has("train") else found
        self.stored_shapes, self._surpluses = self._trained["shape"], found["surplus"]

    def surpluses(self) -> tuple[np.ndarray, Sequence[object]]:
        return self._surpluses, self.index.ids.tolist()

    def extents(self) -> list[Extent]:
        found = self._trained["extent"]
        return [Extent(*each) for each in found[~np.isnan(found[:, 0])].tolist()]

    def _visit(self, place: int, work: Callable[[images.Stored], Any]) -> Any:
        name = self.index.ids[place]
        try:
            content = self._content_of(name)
        except FileNotFoundError:
            raise UserError(f"{self._root / name} was moved or deleted during the run; put it back.") from None
        if zlib.crc32(content) != self.index.checksums[place]:
            raise UserError(f"{self._root / name} was changed during the run; put it back, or start another job.")
        return work(content)

    def pixels(self, data: DataSpec) -> Pixels:
        return resized_pixels(self._visit, len(self.index), data)
