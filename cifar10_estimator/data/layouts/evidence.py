"""All that a folder holds: its images, their folders and subsets, and the tables that name them."""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from cifar10_estimator.config.schema import LabelSettings
from cifar10_estimator.data.labels import plain
from cifar10_estimator.data.layouts import sheets
from cifar10_estimator.data.layouts.finder import ImageFinder
from cifar10_estimator.data.layouts.folders import Folders, Place, places_of, wrapper_depths
from cifar10_estimator.data.layouts.sheets import Line, sample_of
from cifar10_estimator.data.layouts.table import Origin, Row, Table, images_named
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.subsets.names import SUBSET_OF, words_of
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)

FOLDERS = "folders:"
_ENOUGH_NAMED, _MOSTLY_NO_TABLES = 20, (".txt", ".json")


def level_in(flag: str, value: str) -> int:
    """Of `folders:N`; 0 for any other value."""
    number = value.removeprefix(FOLDERS)
    if value.startswith(FOLDERS) and not (number.isdecimal() and int(number)):
        raise UserError(f"{flag}={value} is not valid; count the folders from the outermost, as in {FOLDERS}1.")
    return int(number) if value.startswith(FOLDERS) else 0


def subsets_in_name(name: str) -> set[str]:
    return {SUBSET_OF[word] for word in words_of(name) if word in SUBSET_OF}


class Evidence:
    def __init__(self, root: Path, files: Sequence[str], settings: LabelSettings, known_names: Sequence[str]) -> None:
        """`files` are all that are under `root`, and `known_names` the classes of a job that is about to use them."""
        self.root, self.settings, self.known_names = root, settings, known_names
        self.others = [name for name in files if not images.is_image(name)]
        folders = {name: tuple(name.split("/")[:-1]) for name in files if images.is_image(name)}
        self.images = list(folders)
        self._of_folders = places_of(root, dict.fromkeys(folders.values()))
        self.places = {name: self._of_folders[own] for name, own in folders.items() if own in self._of_folders}

    @functools.cached_property
    def _finder(self) -> ImageFinder:
        return ImageFinder(dict.fromkeys(self.images, Place(None, (), True)) | self.places)

    def _origin(self, path: Path, sheet: str = "") -> Origin:
        whole, root = path.absolute(), self.root.absolute()
        folders = whole.parent.relative_to(root).parts if whole.is_relative_to(root) else ()
        around = (self._of_folders.get(folders[:depth]) for depth in range(len(folders), -1, -1))
        named = subsets_in_name(sheet) or subsets_in_name(path.stem)
        subset = named.pop() if len(named) == 1 else next(filter(None, around)).subset
        return Origin(path, sheet, "".join(f"{name}/" for name in folders), subset)

    def _is_by_chance(self, origin: Origin, lines: Sequence[Line]) -> bool:
        """Prose may mention an image, and the numbers in a list of classes may be those of files."""
        counts = images_named(self._finder, origin, sample := sample_of(lines))
        column = counts.index(most := max(counts))
        if origin.path.suffix.lower() in _MOSTLY_NO_TABLES and 2 * most < min(len(sample), _ENOUGH_NAMED):
            return True
        has_no_repeats = all(len({line.cell(n) for line in sample}) == len(sample) for n in range(len(counts)))
        is_numbered = sum(plain(line.cell(column)).isdecimal() for line in sample) >= most
        return is_numbered and has_no_repeats and not origin.subset and 2 * len(lines) < len(self.images)

    def _read(self, path: Path, is_given: bool) -> Iterator[Table]:
        def count(origin: Origin, lines: Sequence[Line]) -> int:
            return max(images_named(self._finder, origin, sample_of(lines)), default=0)

        try:
            found = sheets.read_sheets(path, functools.partial(count, self._origin(path)))
        except UserError as error:
            if is_given or path.suffix.lower() not in _MOSTLY_NO_TABLES:
                raise
            logger.warning(f"passing over a file: {error}")
            return
        for name, lines in found:
            if count(origin := self._origin(path, name), lines) and (is_given or not self._is_by_chance(origin, lines)):
                yield Table(origin, lines, self._finder, self.settings)

    def _may_be_table(self, path: Path) -> bool:
        """Not a competition's sample, whose labels are made up, nor Excel's lock, nor a note on a single image."""
        if (
            path.suffix.lower() not in sheets.SUFFIXES
            or "submission" in path.name.lower()
            or path.name.startswith("~$")
        ):
            return False
        is_note = any(map(self._finder.has_stem, (path.stem, Path(path.stem).stem)))
        return path.suffix.lower() not in _MOSTLY_NO_TABLES or bool(subsets_in_name(path.stem)) or not is_note

    def _given_table(self, given: str) -> list[Table]:
        path = self.root / given
        if not path.is_file():
            raise UserError(f"--labels={given} does not exist; give a table of images and labels, or {FOLDERS}1.")
        if not (tables := list(self._read(path, is_given=True))):
            raise UserError(f"No column of {path} names an image in {self.root}; correct --labels.")
        return tables

    def _found_tables(self, paths: Sequence[Path]) -> list[Table]:
        return [table for path in filter(self._may_be_table, paths) for table in self._read(path, is_given=False)]

    @functools.cached_property
    def tables(self) -> list[Table]:
        """Those for training come first, and the longest of them."""
        paths = [self.root / name for name in self.others]
        given = [each for each in self.settings.labels if not level_in("--labels", each)]
        tables = [table for each in given for table in self._given_table(each)]
        if not given:
            tables = self._found_tables(paths)
        elif not any(table.origin.subset or any(row.subset for row in table.rows) for table in tables):
            lists = self._found_tables([path for path in paths if subsets_in_name(path.stem)])
            tables += [table for table in lists if not table.possible]  # choosing the labels keeps the split
        return sorted(tables, key=lambda table: (table.origin.subset not in (None, "train"), -len(table.rows)))

    @functools.cached_property
    def folder_subsets(self) -> dict[str, str]:
        return {image: place.subset for image, place in self.places.items() if place.subset}

    @functools.cached_property
    def subsets(self) -> dict[str, str]:
        """Of the images that the user gave one. A table's columns count most, and then whatever holds an image out."""
        said: dict[str, tuple[str, Table, Row]] = {}  # by image: its subset, and where that was first said
        for table in self.tables:
            for row in table.rows:
                if not (subset := row.subset or self._subset_by_place(table, row)):
                    continue
                first_subset, first_table, first_row = said.setdefault(row.image, (subset, table, row))
                if first_subset != subset:
                    raise UserError(
                        f"Line {table.place(row.line)} gives {row.image} another subset than "
                        f"line {first_table.place(first_row.line)}; keep one, or choose the tables with --labels."
                    )
        return self.folder_subsets | {image: subset for image, (subset, _, _) in said.items()}

    def _subset_by_place(self, table: Table, row: Row) -> str | None:
        """A table for training may also list images that their folders hold out."""
        if table.origin.subset == "train":
            return self.folder_subsets.get(row.image, "train")
        return table.origin.subset

    def class_folders(self, subsets: dict[str, str], with_aside: bool) -> dict[str, Folders]:
        """By image, those that may be its class. Where the user made a training set, only images in a subset count."""
        has_train, by_subset = "train" in subsets.values(), defaultdict[str, set[Folders]](set)
        counted = {
            image: (subsets.get(image, "train"), place.folders)
            for image, place in self.places.items()
            if (with_aside or not place.is_aside or (image in subsets and not place.subset))
            and (image in subsets or not has_train)
        }
        for subset, folders in counted.values():
            by_subset[subset].add(folders)
        depths = wrapper_depths(by_subset, self.known_names)
        return {image: own for image, (subset, folders) in counted.items() if (own := folders[depths[subset] :])}

    def groups(self, must_exist: bool) -> dict[str, str]:
        """By image, under --group-column."""
        if not (given := self.settings.group_column):
            return {}
        if level := level_in("--group-column", given):
            paths = self.class_folders(self.subsets, with_aside=False)
            found = {image: folders[level - 1] for image, folders in paths.items() if len(folders) >= level}
        else:
            columns = ((table, column) for table in self.tables if (column := table.column_named(given)) is not None)
            found = {row.image: plain(row.line.cell(column)) for table, column in columns for row in table.rows}
        if must_exist and not any(found.values()):
            choices = self.tables[0].choices if self.tables and not level else f"a table's column, or {FOLDERS}N"
            raise UserError(f"--group-column={given} gives no image of {self.root} a group; give it {choices}.")
        return found
