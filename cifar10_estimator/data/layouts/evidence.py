"""All that a folder holds: its images, their folders and subsets, and the tables that name them."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cifar10_estimator.config.schema import LabelSettings
from cifar10_estimator.data.labels import plain
from cifar10_estimator.data.layouts.companions import Companions, find_companions
from cifar10_estimator.data.layouts.folders import Folders, Place, may_be_classes, places_of, wrapper_depths
from cifar10_estimator.data.layouts.table import Row, Table
from cifar10_estimator.data.layouts.tables import TableSearch
from cifar10_estimator.data.photos import images
from cifar10_estimator.errors import UserError

FOLDERS = "folders:"
_ASIDE = Place(None, (), is_aside=True)


def level_in(flag: str, value: str) -> int:
    """Of `folders:N`; 0 for any other value."""
    number = value.removeprefix(FOLDERS)
    if value.startswith(FOLDERS) and not (number.isdecimal() and int(number)):
        raise UserError(f"{flag}={value} is not valid; count the folders from the outermost, as in {FOLDERS}1.")
    return int(number) if value.startswith(FOLDERS) else 0


class Evidence:
    def __init__(self, root: Path, files: Sequence[str], settings: LabelSettings, known_names: Sequence[str]) -> None:
        """`files` are all that are under `root`, and `known_names` the classes of a job that is about to use them."""
        self.root, self.settings, self.known_names = root, settings, known_names
        self.others = [name for name in files if not images.is_image(name)]
        self.images = images.matching(list(filter(images.is_image, files)), settings.files, root)
        # The user who chooses the files has said which are examples.
        self.companions = Companions({}, []) if settings.files else find_companions(root, self.images)
        self._folders = {
            image: tuple(image.split("/")[:-1]) for image in self.images if image not in self.companions.confirmed
        }

        self._place_images(classes=[])
        doubted = may_be_classes(self._of_folders, set(self._folders.values()), known_names)
        if classes := [folders for folders in doubted if not self._is_labelled_otherwise(folders)]:
            self._place_images(classes)

    def _place_images(self, classes: Sequence[Folders]) -> None:
        """`classes` are folders that are no subsets, whatever their names."""
        self._of_folders = places_of(self.root, dict.fromkeys(self._folders.values()), classes)
        self.places = {image: self._of_folders[own] for image, own in self._folders.items() if own in self._of_folders}
        self.tables: list[Table] = []
        given = [each for each in self.settings.labels if not level_in("--labels", each)]
        if self.images and (self.others or given):
            places = dict.fromkeys(self.images, _ASIDE) | self.places
            self.tables = TableSearch(self.root, places, self._of_folders, self.settings).tables(self.others, given)

    def _is_labelled_otherwise(self, folders: Folders) -> bool:
        """Whether a table gives several labels to the images of one folder here, so that these are no classes."""
        for table in self.tables:
            rows = [(self._folders.get(row.image, ()), row.line) for row in table.rows]
            rows = [(own, line) for own, line in rows if own[:-1] == folders[:-1]]
            for columns in table.likely:
                pairs = {(own, tuple(map(line.cell, columns))) for own, line in rows}
                if len(pairs) > len(dict(pairs)):
                    return True
        return False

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
        if not (given := self.settings.column_of_groups):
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
