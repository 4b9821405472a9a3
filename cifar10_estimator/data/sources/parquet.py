"""Parquet files, as Hugging Face's image data sets have them."""

import contextlib
import functools
import importlib
import json
import logging
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.data import marks
from cifar10_estimator.data.contract import SUBSETS
from cifar10_estimator.data.labels import Cells
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.photos.checks import check_files
from cifar10_estimator.data.sources.image_files import Entry, ImageFiles, index_of
from cifar10_estimator.data.sources.source import ReadOptions, Source
from cifar10_estimator.data.subsets.names import (
    SUBSET_OF,
    check_shards,
    split_word_in,
    subset_named,
    subsets_of_words,
    words_of,
)
from cifar10_estimator.data.tag_lists import tag_splitter
from cifar10_estimator.errors import UserError, first_line, import_extra, listed

logger = logging.getLogger(__name__)

_LABELS = ("label", "labels", "fine_label", "class", "category", "target", "tags")


class _File:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        import_extra("pyarrow.parquet", "parquet", "Parquet")
        self.path, self._arrow = path, importlib.import_module("pyarrow")
        with self._opened() as file:
            schema = file.schema_arrow
            pictures = [field.name for field in schema if self._holds_files(field.type)]
            settings, usual = options.settings, [name for name in _LABELS if name in schema.names][:1]
            self._images = self._column(schema.names, settings.image_column, pictures, "--image-column")
            if self._images not in pictures:
                raise UserError(f"The column {self._images} of {path} holds no image files; correct --image-column.")
            given = (
                [settings.label_column] if settings.label_column in schema.names else settings.label_column.split(",")
            )
            wanted = given if settings.label_column else usual
            self.label_columns = wanted if set(wanted) <= set(schema.names) else []
            self.columns = schema.names
            rows = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
            self.starts = np.cumsum([0, *rows])
            columns = [file.read([name])[0].to_pylist() for name in self.label_columns]
            self.stored: list[Sequence[Any]] = list(zip(*columns)) or [[None]] * sum(rows)
            group = settings.column_of_groups and self._column(
                schema.names, settings.column_of_groups, [], "--group-column"
            )
            self.groups = file.read([group])[0].to_pylist() if group else [None] * sum(rows)
            described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            feature = described.get("features", {}).get(",".join(self.label_columns), {})
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # of a list's items
            self.class_names = tuple(feature.get("names", ()))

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

    def _column(self, columns: Sequence[str], given: str, usual: Sequence[str], flag: str) -> str:
        found = [given] if given in columns else [] if given else usual
        if len(found) != 1:
            raise UserError(f"{self.path} has the columns {listed(columns, 12)}; name one with {flag}.")
        return found[0]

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
    subset_of = subsets_of_words(words.values())
    found = {"train": paths} if paths and not words else {}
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


def _marks(rows: Sequence[Sequence[Any]]) -> np.ndarray | None:
    """[rows, tags], if each row has a yes or a no for each: in a column for each, or in one list."""
    if len(rows[0]) == 1:
        lengths = {len(own) if isinstance(own, list) else 0 for (own,) in rows if own is not None}
        if len(lengths) != 1 or (length := lengths.pop()) <= 2:
            return None
        rows = [own or [None] * length for (own,) in rows]
    found = [[marks.mark_of("" if value is None else str(value)) for value in own] for own in rows]
    return None if any(None in own for own in found) else marks.tags_of(np.array(found))


def _cells(files: Sequence[_File], task: str, names: Sequence[str]) -> Iterator[tuple[Cells | None, Cells | None]]:
    """Of each row: its label, or None, and then the tags that it is known to lack, as an Entry has them."""
    rows = [own for file in files for own in file.stored]

    def named(values: Iterable[Any]) -> Cells:
        return tuple(names[each] if type(each) is int and 0 <= each < len(names) else str(each) for each in values)

    if rows and task != TaskKind.REGRESSION and (tags := _marks(rows)) is not None:
        for stored, own in zip(rows, tags):
            present, absent = (named(np.flatnonzero(own == mark).tolist()) for mark in (marks.PRESENT, marks.ABSENT))
            yield None if all(value is None for value in stored) else present, absent
        return
    if task != TaskKind.REGRESSION and len(files[0].label_columns) > 1:
        raise UserError(f"The columns {listed(names)} of {files[0].path} are not all 0 and 1; name one column.")
    split = tag_splitter({own[0] for own in rows if isinstance(own[0], str)})
    for own in rows:
        values = own[0] if isinstance(own[0], list) and len(own) == 1 else list(own)
        if None in values or (task == TaskKind.SINGLE_LABEL and values in ([-1], [""], [])):
            yield None, None
        elif task == TaskKind.REGRESSION:
            yield None if any(each != each for each in values) else tuple(map(str, values)), None
        elif task == TaskKind.MULTI_LABEL and isinstance(own[0], str):
            yield split(own[0]), None
        else:
            yield named(values), None


def _listed_names(files: Sequence[_File], task: str) -> tuple[str, ...]:
    first = files[0]
    if not first.label_columns:
        raise UserError(f"{first.path} has the columns {listed(first.columns, 12)}; name one with --label-column.")
    if len({file.class_names for file in files if file.class_names}) > 1:
        raise UserError(f"The files beside {first.path} name their classes differently; keep one data set in a folder.")
    if task == TaskKind.REGRESSION and isinstance(vector := next(iter(first.stored), [None])[0], list):
        return tuple(f"{first.label_columns[0]}_{number}" for number in range(len(vector)))
    is_by_columns = task == TaskKind.REGRESSION or len(first.label_columns) > 1
    return tuple(first.label_columns) if is_by_columns else first.class_names


def _entries(files: Sequence[_File], subset: str, base: Path, task: str, names: Sequence[str]) -> list[Entry]:
    rows = [(file, row) for file in files for row in range(len(file.stored))]
    entries = []
    for (file, row), (cells, lacking) in zip(rows, _cells(files, task, names)):
        if cells is None:
            continue
        if task == TaskKind.SINGLE_LABEL and len(cells) != 1:
            raise UserError(
                f"{file.path}:{row} has {len(cells)} labels; add --task=multi_label or --task=regression, or "
                "choose another --label-column."
            )
        group = "" if file.groups[row] is None else str(file.groups[row])
        entries.append(Entry(f"{file.path.relative_to(base)}:{row}", subset, cells, group, lacking))
    if unlabelled := len(rows) - len(entries):
        logger.warning(f"passing over {unlabelled:,} {subset} images that have no label.")
    return entries


def read_parquet(source: Path, options: ReadOptions) -> Source:
    files = {subset: [_File(path, options) for path in paths] for subset, paths in _files_by_subset(source).items()}
    base = source if source.is_dir() else source.parent
    by_name = {str(file.path.relative_to(base)): file for own in files.values() for file in own}
    names = _listed_names(list(by_name.values()), options.task)
    entries = [entry for subset, own in files.items() for entry in _entries(own, subset, base, options.task, names)]

    # Examples are converted in order, so each group of rows is read about once for each subset that it feeds.
    group_of, lock = functools.lru_cache(2)(_File.files), threading.Lock()

    def content(name: str) -> bytes:
        file_name, _, number = name.rpartition(":")
        file, row = by_name[file_name], int(number)
        group = int(np.searchsorted(file.starts, row, side="right") - 1)
        with lock:
            return group_of(file, group)[row - file.starts[group]]

    index = index_of(base, entries, options, names)
    return ImageFiles(base, index, content, check_files(index.ids, content))
