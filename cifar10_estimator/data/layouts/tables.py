"""Finds the tables among a folder's files."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cifar10_estimator.config.schema import LabelSettings
from cifar10_estimator.data.layouts import sheets
from cifar10_estimator.data.layouts.class_files import with_classes_by_name
from cifar10_estimator.data.layouts.finder import Finder, ImageFinder, images_named
from cifar10_estimator.data.layouts.folders import Folders, Place
from cifar10_estimator.data.layouts.grid import is_bare_number, telling_sample
from cifar10_estimator.data.layouts.joining import IdFinder, goes_by_numbers, id_finders
from cifar10_estimator.data.layouts.lines import Origin, Sheet
from cifar10_estimator.data.layouts.splits import SPLIT_WORDS
from cifar10_estimator.data.layouts.table import Table
from cifar10_estimator.data.subsets.names import subsets_in_name, words_of
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)

_MOSTLY_NO_TABLES = ".txt", ".json"
_ENOUGH_NAMED = 20
_GLANCE = 2**20  # bytes
OF_LABELS = {"label", "labels", "annotation", "annotations", "instances"}


class TableSearch:
    def __init__(
        self, root: Path, places: Mapping[str, Place], of_folders: Mapping[Folders, Place], settings: LabelSettings
    ) -> None:
        """`places` are those of all the images."""
        self._root, self._places, self._of_folders, self._settings = root, places, of_folders, settings
        self._finder = ImageFinder(places)
        self._unreadable: set[Path] = set()

    def _origin(self, path: Path, sheet: str = "", by_name: bool = True) -> Origin:
        whole, root = path.absolute(), self._root.absolute()
        folders = whole.parent.relative_to(root).parts if whole.is_relative_to(root) else ()
        around = (self._of_folders.get(folders[:depth]) for depth in range(len(folders), -1, -1))
        named = subsets_in_name(sheet) or subsets_in_name(path.stem)
        subset = named.pop() if by_name and len(named) == 1 else next(filter(None, around)).subset
        return Origin(path, sheet, "".join(f"{name}/" for name in folders), subset)

    def _may_be_table(self, path: Path) -> bool:
        """Not a competition's sample, whose labels are made up, nor Excel's lock, nor a note on a single image."""
        suffix, name = path.suffix.lower(), path.name.lower()
        if suffix not in sheets.SUFFIXES or "submission" in name or name.startswith("~$"):
            return False
        is_note = any(map(self._finder.has_stem, (path.stem, Path(path.stem).stem)))
        return suffix not in _MOSTLY_NO_TABLES or bool(subsets_in_name(path.stem)) or not is_note

    def _is_about_the_images(self, path: Path) -> bool:
        """Of a file that cannot be read: by its name, and by the words that it begins with."""
        suffix = path.suffix.lower()
        if suffix in sheets.WORKBOOKS or subsets_in_name(path.stem) or OF_LABELS.intersection(words_of(path.stem)):
            return True
        with path.open("rb") as file:
            words = set(re.split(r"[\s,;|\"'/\\]+", file.read(_GLANCE).replace(b"\0", b"").decode(errors="replace")))
        named = [word for word in words if self._finder.candidates(word)]
        if suffix not in _MOSTLY_NO_TABLES:
            return bool(named)
        return sum(not is_bare_number(word) for word in named) >= min(_ENOUGH_NAMED, len(self._places) / 2)

    def _sheets(self, path: Path, finder: Finder, is_given: bool) -> list[Sheet]:
        origin = self._origin(path)
        try:
            return sheets.read_sheets(path, lambda lines: max(images_named(finder, origin, lines), default=0))
        except UserError as error:
            if is_given or self._is_about_the_images(path):
                raise
            if path not in self._unreadable:
                logger.warning(f"passing over a file: {error}")
            self._unreadable.add(path)
            return []

    def _names_images(self, origin: Origin, sheet: Sheet, finder: Finder, is_given: bool) -> bool:
        """And not by chance. Prose may mention an image, and the numbers in a list of classes may be those of files."""
        sample, counts = telling_sample(finder, origin, sheet.lines)
        if is_given or sheet.answers or not counts:
            return bool(counts)
        most = max(counts)
        is_numbered = sum(is_bare_number(line.cell(counts.index(most))) for line in sample) >= most
        if origin.path.suffix.lower() in _MOSTLY_NO_TABLES and 2 * most < min(len(sample), _ENOUGH_NAMED):
            # It is prose, unless it is a long table of which few images are at hand.
            is_long = len(sample) < len(sheet.lines)
            return is_long and not is_numbered and len({len(line.cells) for line in sample}) <= 2
        has_no_repeats = all(len({line.cell(n) for line in sample}) == len(sample) for n in range(len(counts)))
        is_short = 2 * len(sheet.lines) < len(self._places)
        return not (is_numbered and has_no_repeats and is_short and not origin.subset)

    def _tables_in(self, path: Path, finder: Finder, is_given: bool) -> Iterator[Table]:
        for sheet in self._sheets(path, finder, is_given):
            origin = self._origin(path, sheet.name)
            if self._names_images(origin, sheet, finder, is_given):
                yield Table(origin, sheet, finder, self._settings)

    def _joined(self, paths: Sequence[Path], tables: list[Table], ids: IdFinder, is_given: bool) -> list[Table]:
        """A sheet goes by ids if it has no files' names, and ids explain as many of its rows as names would."""
        by_sheet = {(table.origin.path, table.origin.sheet): table for table in tables}
        for path in paths:
            for sheet in self._sheets(path, ids, is_given):
                origin, earlier = self._origin(path, sheet.name), by_sheet.get((path, sheet.name))
                if earlier and not goes_by_numbers(earlier):
                    continue
                if not ((key := ids.key_of(origin, sheet)) and self._names_images(origin, sheet, ids, is_given)):
                    continue
                joined = Table(origin, sheet, ids, replace(self._settings, image_column=key))
                is_by_key = joined.image_column == joined.column_named(key)
                if is_by_key and not (earlier and len(earlier.rows) > len(joined.rows)):
                    by_sheet[path, sheet.name] = joined
        return list(by_sheet.values())

    def _read(self, paths: Sequence[Path], is_given: bool, beside: Callable[[], list[Table]] = list) -> list[Table]:
        """`beside` gives further tables that ids may be looked up in."""
        tables = [table for path in paths for table in self._tables_in(path, self._finder, is_given)]
        by_names = {table.origin.path for table in tables if not goes_by_numbers(table) and not table.origin.sheet}
        if undecided := [path for path in paths if path not in by_names]:
            for ids in id_finders(tables + beside()):
                tables = self._joined(undecided, tables, ids, is_given)
        return tables

    def _with_agreeing_subsets(self, tables: list[Table]) -> list[Table]:
        """A name such as valid_photos.csv holds nothing out if its table lists most of the images for training."""
        for_training = {image for image, place in self._places.items() if place.subset == "train"}
        for_training |= {row.image for table in tables if table.origin.subset == "train" for row in table.rows}
        for_training = for_training or {image for image, place in self._places.items() if not place.subset}
        agreeing = []
        for table in tables:
            origin = self._origin(table.origin.path, table.origin.sheet, by_name=False)
            taken = for_training.intersection(row.image for row in table.rows)
            if table.origin.subset not in ("train", origin.subset) and 2 * len(taken) > len(for_training):
                table = Table(origin, table.sheet, table.finder, table.settings)
            agreeing.append(table)
        return agreeing

    def tables(self, files: Sequence[str], given: Sequence[str]) -> list[Table]:
        """`given` are those of --labels. Those for training come first, and the longest of them."""
        paths = list(filter(self._may_be_table, map(self._root.joinpath, files)))
        tables = self._given(given, paths) if given else self._read(paths, is_given=False)
        tables = with_classes_by_name(self._with_agreeing_subsets(tables))
        return sorted(tables, key=lambda table: (table.origin.subset not in (None, "train"), -len(table.rows)))

    def _given(self, given: Sequence[str], paths: Sequence[Path]) -> list[Table]:
        """Choosing the labels keeps the split."""
        chosen = [self._root / name for name in given]
        for name, path in zip(given, chosen):
            if not path.is_file():
                raise UserError(f"--labels={name} does not exist; give a table of images and labels, or folders:1.")
        others = [path for path in paths if not any(map(path.samefile, chosen))]
        tables = self._read(chosen, True, lambda: self._keys_among(others))
        if unused := set(chosen) - {table.origin.path for table in tables}:
            raise UserError(f"No column of {min(unused)} names an image in {self._root}; correct --labels.")
        if any(table.origin.subset or any(row.subset for row in table.rows) for table in tables):
            return tables
        splits = [path for path in others if subsets_in_name(path.stem) or SPLIT_WORDS & {*words_of(path.stem)}]
        lists = self._read(splits, False, lambda: tables + self._keys_among(others)) if splits else []
        return tables + [table for table in lists if not table.possible]

    def _keys_among(self, paths: Sequence[Path]) -> list[Table]:
        """The user has chosen other tables, perhaps because one of these is faulty."""
        tables: list[Table] = []
        for path in paths:
            with contextlib.suppress(UserError):
                tables += self._tables_in(path, self._finder, is_given=False)
        return tables
