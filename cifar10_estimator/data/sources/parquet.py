"""Parquet files, as Hugging Face's image data sets have them."""

import contextlib
import functools
import importlib
import json
import logging
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.data.contract import SUBSETS
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.sources.source import (
    RawSubset,
    ReadOptions,
    Source,
    common_shape,
    converted,
    sorted_classes,
)
from cifar10_estimator.data.subsets.splits import (
    SUBSET_OF,
    check_shards,
    split_word_in,
    subset_named,
    subsets_of_words,
    words_of,
)
from cifar10_estimator.errors import UserError, first_line, import_extra, listed

logger = logging.getLogger(__name__)

_LABELS = ("label", "labels", "fine_label", "class", "category", "target")


class _File:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        import_extra("pyarrow.parquet", "parquet", "Parquet")
        self.path, self._arrow = path, importlib.import_module("pyarrow")
        with self._opened() as file:
            schema = file.schema_arrow
            pictures = [field.name for field in schema if self._holds_files(field.type)]
            self._images = self._column(schema.names, options.image_column, pictures, "--image-column")
            usual = [name for name in _LABELS if name in schema.names][:1]
            self.label_column = self._column(schema.names, options.label_column, usual, "--label-column", True)
            if self._images not in pictures:
                raise UserError(f"The column {self._images} of {path} holds no image files; correct --image-column.")
            rows = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
            self.starts = np.cumsum([0, *rows])
            labels = file.read([self.label_column])[0].to_pylist() if self.label_column else [None] * sum(rows)
            self.labels = [None if label in (-1, "") else label for label in labels]
            described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            self.class_names = tuple(described.get("features", {}).get(self.label_column, {}).get("names", ()))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        with self.path.open("rb") as stream:
            try:
                yield self._arrow.parquet.ParquetFile(stream)
            except (self._arrow.ArrowException, OSError, ValueError) as error:
                raise UserError(
                    f"{self.path} is not a whole Parquet file ({first_line(error)}); get it again."
                ) from None

    def _holds_files(self, kind: Any) -> bool:
        types = self._arrow.types
        return (
            types.is_binary(kind)
            or types.is_large_binary(kind)
            or (types.is_struct(kind) and kind.get_field_index("bytes") >= 0)
        )

    def _column(
        self, columns: Sequence[str], given: str, usual: Sequence[str], flag: str, optional: bool = False
    ) -> str:
        found = [given] if given in columns else [] if given else usual
        if len(found) != 1 and not optional:
            raise UserError(f"{self.path} has the columns {listed(columns, 12)}; name one with {flag}.")
        return found[0] if found else ""

    def files(self, group: int) -> list[bytes]:
        """Empty for a row that only names its file."""
        with self._opened() as file:
            cells = file.read_row_group(group, [self._images])[0].to_pylist()
        return [(cell["bytes"] if isinstance(cell, dict) else cell) or b"" for cell in cells]


def _split_of(path: Path, source: Path) -> str:
    """The name that its author gave it, without a shard's number. Empty if that is of no subset."""
    stem, folder = re.sub(r"\d+-of-\d+.*", "", path.stem), path.parent.name.removeprefix("partial-")  # the Hub's
    if split_word_in(stem):
        return "_".join(words_of(stem))
    is_split = source in path.parent.parents and (subset_named(folder) or SUBSET_OF.keys() & words_of(folder)[:1])
    return "_".join(words_of(folder)) if is_split else ""


def _held_out_split(source: Path, subset: str, names: list[str]) -> str:
    """Of those that could be this subset, such as test and test_ood, the plainest."""
    fewest = min(name.count("_") for name in names)
    plainest = [name for name in names if name.count("_") == fewest]
    chosen = [name for name in plainest if split_word_in(name) in ("test", "validation")] or plainest
    if len(chosen) > 1:
        raise UserError(f"{source} has the splits {listed(chosen)}, and each could be the {subset} subset; keep one.")
    return chosen[0]


def _files_by_subset(source: Path) -> dict[str, list[Path]]:
    paths = [path for path in images.files_under(source) if path.suffix == ".parquet"] if source.is_dir() else [source]
    splits = {path: _split_of(path, source) for path in paths}
    words = {name: split_word_in(name) or subset_named(name) or "" for name in splits.values() if name}
    subset_of, found = subsets_of_words(words.values()), {} if words else {"train": paths} if paths else {}
    for subset in SUBSETS:
        if names := [name for name, word in words.items() if subset_of[word] == subset]:
            names = names if subset == "train" else [_held_out_split(source, subset, names)]
            found[subset] = [path for path in paths if splits[path] in names]
    if unused := sorted(set(paths).difference(*found.values())):
        logger.warning(f"passing over {listed(unused)}, as only one split is taken for each of the three subsets.")
    if "train" not in found:
        raise UserError(f"{source} has no Parquet files for training; give --source the folder that holds them.")
    if len(folders := sorted({path.parent for path in found["train"]})) > 1:
        raise UserError(f"{source} holds several data sets, in {listed(folders)}; give --source one.")
    for subset, own in found.items():
        check_shards(subset, own)
    return found


def _class_names(files: list[_File]) -> tuple[str, ...]:
    first, labels = files[0], [label for file in files for label in file.labels if label is not None]
    if not labels or {type(label) for label in labels} not in ({int}, {str}, {bool}):
        raise UserError(f"{first.path} has no column with one class for each image; name one with --label-column.")
    if len({file.class_names for file in files if file.class_names}) > 1:
        raise UserError(f"The files beside {first.path} name their classes differently; keep one data set in a folder.")
    return first.class_names or sorted_classes(map(str, labels))


def read_parquet(source: Path, options: ReadOptions) -> Source:
    files = {subset: [_File(path, options) for path in paths] for subset, paths in _files_by_subset(source).items()}
    names = _class_names([file for subset in sorted(files, key="train".__ne__) for file in files[subset]])
    label_of: dict[Any, int] = {name: label for label, name in enumerate(names)}
    is_numbered = bool(files["train"][0].class_names)
    # Examples are converted in order, so each group of rows is read about once for each subset that it feeds.
    group_of, lock = functools.lru_cache(2)(_File.files), threading.Lock()

    def content(file: _File, row: int) -> bytes:
        group = int(np.searchsorted(file.starts, row, side="right") - 1)
        with lock:
            return group_of(file, group)[row - file.starts[group]]

    rows = {}
    for subset, own in files.items():
        rows[subset] = [(file, row) for file in own for row, label in enumerate(file.labels) if label is not None]
        if unlabelled := sum(len(file.labels) for file in own) - len(rows[subset]):
            logger.warning(f"passing over {unlabelled:,} {subset} images that have no label.")
    shape = common_shape((content(*row) for own in rows.values() for row in own), options)

    def raw_subset(own: list[tuple[_File, int]]) -> RawSubset:
        stored = [file.labels[row] for file, row in own]
        labels = [each if is_numbered and isinstance(each, int) else label_of.get(str(each), -1) for each in stored]
        ids = [f"{file.path.relative_to(source if source.is_dir() else source.parent)}:{row}" for file, row in own]
        return RawSubset(
            np.array(labels), lambda at: converted(content(*own[at]), shape), ids, file=lambda at: content(*own[at])
        )

    return Source(shape, names, {subset: raw_subset(own) for subset, own in rows.items() if own})
