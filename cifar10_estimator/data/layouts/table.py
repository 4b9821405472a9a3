"""A sheet that names images: which row is which image, its subset, and the columns that may be its label."""

import functools
import re
from typing import NamedTuple

import numpy as np

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.config.schema import LabelSettings
from cifar10_estimator.data.labels import is_number, plain
from cifar10_estimator.data.layouts import splits
from cifar10_estimator.data.layouts.finder import Finder
from cifar10_estimator.data.layouts.grid import LABEL_HEADERS, TAG_HEADERS, choices_among, grid_of, is_header
from cifar10_estimator.data.layouts.lines import Line, Origin, Sheet
from cifar10_estimator.data.marks import mark_of
from cifar10_estimator.errors import UserError

ONE_HOT = "one-hot"
ID_HEADERS = re.compile(r"(image|img|photo|file)?(id|no|number|index|idx)")
SIZE_HEADERS = re.compile(r"(image|img|file|roi|box|bbox)?(width|height|size|[wh]|[xy](min|max)?)")
FEW_CLASSES = 10  # so many are believable, however few the images
_MARKS_FOR_AN_ODD_CELL = 10
_BOX = 4  # so many bare numbers in a row are no labels

Columns = tuple[int, ...]  # that give a label together


class Row(NamedTuple):
    image: str
    subset: str | None  # by its columns
    line: Line


class Table:
    def __init__(self, origin: Origin, sheet: Sheet, finder: Finder, settings: LabelSettings) -> None:
        """Some column of the sheet names images."""
        self.origin, self.sheet, self.finder, self.settings = origin, sheet, finder, settings
        self._grid = grid = grid_of(origin, sheet, finder, settings.image_column)
        self.header, self.image_column, self._lines = grid.header, grid.images, grid.lines
        self._values_by_column: dict[int, set[str]] = {}
        self._marks_by_column: dict[int, np.ndarray] = {}

        taken = {grid.images, *self.columns_named(settings.label_column.replace(ONE_HOT, ""))}
        self._tried_as_splits = {n: splits.subsets_in(grid, n, origin) for n in range(grid.width) if n not in taken}
        self._splits = {column: by_cell for column, by_cell in self._tried_as_splits.items() if by_cell}
        self.rows = [row for line in self._lines if (row := self._row_of(line))]
        unused = {line.number for line in self._lines} - {row.line.number for row in self.rows}
        self.absent = sorted({*grid.absent, *unused})  # the lines whose images are not there

    def _row_of(self, line: Line) -> Row | None:
        subset = next(filter(None, (by_cell[line.cell(n)] for n, by_cell in self._splits.items())), None)
        cell, home = line.cell(self.image_column), self.origin.home
        found = self.finder.candidates(cell, subset or self.origin.subset, home, line.cells)
        if not found and subset:  # the column may take images out of another subset's folder
            found = self.finder.candidates(cell, self.origin.subset, home, line.cells)
        if len(found) > 1:
            raise UserError(
                f"Line {self.place(line)} names {cell!r}, which may be {found[0]} or {found[1]}; write its path."
            )
        return Row(found[0], subset, line) if found else None

    def describe_splits(self) -> None:
        splits.describe(self._grid, self.origin, self._tried_as_splits)

    def place(self, line: Line) -> str:
        """It goes on from the word "line"."""
        return f"{line.number} of {self.origin}"

    # Columns by their names.

    def title(self, column: int) -> str:
        """As --label-column takes it."""
        return "".join(self.header[column : column + 1]) or str(column + 1)

    def has_header(self, column: int, pattern: re.Pattern[str]) -> bool:
        return is_header("".join(self.header[column : column + 1]), pattern)

    def column_named(self, name: str) -> int | None:
        return self._grid.column_named(name)

    def columns_named(self, names: str) -> Columns:
        """Empty unless it has them all."""
        if (whole := self.column_named(names)) is not None:
            return (whole,)
        if names == ONE_HOT:
            return self._hot
        found = [self.column_named(name) for name in names.split(",")]
        return () if None in found else tuple(column for column in found if column is not None)

    @property
    def choices(self) -> str:
        return choices_among(self.header)

    def flag_value(self, columns: Columns) -> str:
        return ONE_HOT if columns == self._hot else ",".join(map(self.title, columns))

    # What the columns hold.

    def values(self, column: int) -> set[str]:
        if column not in self._values_by_column:
            self._values_by_column[column] = set(map(plain, {line.cell(column) for line in self._lines}))
        return self._values_by_column[column]

    def is_yes_or_no(self, column: int) -> bool:
        return all(mark_of(value) is not None for value in self.values(column))

    def _is_mostly_yes_or_no(self, column: int) -> bool:
        """One odd cell must not take a tag's column out of the set unnoticed."""
        if not (odd := {value for value in self.values(column) if mark_of(value) is None}):
            return True
        filled = [plain(cell) for line in self._lines if (cell := line.cell(column))]
        return _MARKS_FOR_AN_ODD_CELL * sum(cell in odd for cell in filled) < len(filled)

    def marks(self, column: int) -> np.ndarray:
        """By row, of a column that should say yes or no."""
        if column not in self._marks_by_column:
            cells = [row.line.cell(column) for row in self.rows]
            by_cell = {cell: mark_of(cell) for cell in set(cells)}
            for row, cell in zip(self.rows, cells):
                if by_cell[cell] is None:
                    raise UserError(
                        f"Line {self.place(row.line)} has {cell[:40]!r} in the column {self.title(column)}, which is "
                        "not all 0 and 1; correct it, or name other columns with --label-column."
                    )
            self._marks_by_column[column] = np.array([by_cell[cell] for cell in cells], np.float32)
        return self._marks_by_column[column]

    def _repeats(self, column: int) -> bool:
        return len(self.values(column)) <= max(FEW_CLASSES, len(self._lines) // 2)

    def _counts_rows(self, column: int) -> bool:
        numbers = [int(each) for each in self.values(column) if each.isascii() and each.isdecimal() and len(each) < 10]
        is_each = FEW_CLASSES < len(numbers) == len(self._lines) and not self.has_header(column, LABEL_HEADERS)
        return is_each and max(numbers) - min(numbers) < len(numbers) and self.origin.subset in (None, "train")

    def _is_unique(self, column: int) -> bool:
        images = {row.image for row in self.rows}
        if column == self.image_column or not 1 < len(images) <= len(self.values(column)):
            return False
        pairs = {(plain(row.line.cell(column)), row.image) for row in self.rows}
        return len(images) == len(pairs) == len(dict(pairs))

    @functools.cached_property
    def unique_columns(self) -> list[int]:
        """Those that give each image a name of its own, by which other tables may know it."""
        if self.header:
            return [n for n, title in enumerate(self.header[: self._grid.width]) if title and self._is_unique(n)]
        is_first_of_two = (self.image_column, self._grid.width) == (1, 2) and self.settings.task != TaskKind.REGRESSION
        return [0] if is_first_of_two and self._is_unique(0) else []

    @functools.cached_property
    def id_column(self) -> int | None:
        return next((n for n in self.unique_columns if not self.header or self.has_header(n, ID_HEADERS)), None)

    @functools.cached_property
    def others(self) -> list[int]:
        """The columns that say something of an image, besides which it is, its subset and its group."""
        taken = {self.image_column, self.id_column, *self._splits, self.column_named(self.settings.column_of_groups)}
        others = [n for n in range(self._grid.width) if n not in taken and self.values(n) - {""}]
        others = [n for n in others if not self._counts_rows(n)]
        if self.header:
            return [n for n in others if any(self.header[n : n + 1])]
        numbers = [n for n in others if all(map(is_number, self.values(n)))]
        return [n for n in others if n not in numbers or len(numbers) < _BOX]

    @functools.cached_property
    def _hot(self) -> Columns:
        """The columns that each say yes or no to one class or tag."""
        hot = tuple(filter(self._is_mostly_yes_or_no, self.others))
        return hot if len(hot) > 1 and self.header and self.settings.task != TaskKind.REGRESSION else ()

    # Which are the labels.

    def _headed(self, pattern: re.Pattern[str]) -> list[Columns]:
        return [(column,) for column in self.others if self.has_header(column, pattern)]

    @property
    def _answers(self) -> list[Columns]:
        return [(column,) for column in self.others if self.title(column) in self.sheet.answers]

    @functools.cached_property
    def likely(self) -> list[Columns]:
        """Those that the table itself offers as its labels: by its format, their header, or being all there is."""
        if not self.sheet.is_sure:
            return []
        if len(self._answers) == 1:
            return self._answers
        are_tags = self.settings.task == TaskKind.MULTI_LABEL
        headed = (self._headed(TAG_HEADERS) if are_tags else []) or self._headed(LABEL_HEADERS)
        if self._hot and list(self._hot) == self.others and len(headed) != 1:
            return [self._hot]
        if headed:
            return headed
        if len(self.others) != 1:
            return []
        (column,) = self.others
        is_free_text = not (self._repeats(column) or any(map(is_number, self.values(column))))  # such as captions
        # A competition's test table has other columns, but no labels.
        is_other = self.origin.subset == "eval" or self.has_header(column, SIZE_HEADERS)
        is_other |= is_free_text and not are_tags
        return [] if self.header and is_other else [(column,)]

    def _could_be_label(self, column: int) -> bool:
        values = self.values(column) - {""}
        are_numbers = all(map(is_number, values))
        if self.settings.task == TaskKind.REGRESSION:
            return are_numbers and len(values) > 1
        is_measured = are_numbers and not all(map(str.isdecimal, values))
        return len(values) > 1 and (is_measured or len(values) < len(self._lines))

    @functools.cached_property
    def possible(self) -> list[Columns]:
        """The likely ones, and then any other that could be a label."""
        if self._answers:
            return list(dict.fromkeys([*self.likely, *self._answers]))
        others = [n for n in self.others if not (n in self._hot and self.is_yes_or_no(n))]
        others = [n for n in others if not self.has_header(n, SIZE_HEADERS)]
        singles = [(column,) for column in others if self._could_be_label(column)]
        hot = [self._hot] if self._hot and all(map(self.is_yes_or_no, self._hot)) else []
        return list(dict.fromkeys([*self.likely, *hot, *singles]))
