"""A sheet that names images: which row is which image, its subset, and the columns that may be its label."""

import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.config.schema import LabelSettings
from cifar10_estimator.data.labels import is_number, plain
from cifar10_estimator.data.layouts.finder import ImageFinder
from cifar10_estimator.data.layouts.sheets import MOST_COLUMNS, Line, sample_of
from cifar10_estimator.data.subsets.names import subset_named, words_of
from cifar10_estimator.errors import UserError, listed

logger = logging.getLogger(__name__)

ONE_HOT = "one-hot"
YES, _NO = {"1", "true", "yes"}, {"0", "-1", "false", "no", ""}
# Headers, in lower case and without spaces or underscores.
_IMAGE_HEADERS = re.compile(r"(image|img|photo|file)?(id|name|file|filename|path|filepath)?s?")
_LABEL_HEADERS = re.compile(r"(label|class|category|target|breed|species)(e?s|name|id)?")
_TAG_HEADERS = re.compile(r"tags?")
_SPLIT_HEADERS = re.compile(r"split|subset|set|dataset|partition|usage")
_SIZE_HEADERS = re.compile(r"(image|img|file|roi|box|bbox)?(width|height|size|[wh]|[xy](min|max)?)")
_ANY_HEADERS = re.compile(
    "|".join(each.pattern for each in (_IMAGE_HEADERS, _LABEL_HEADERS, _TAG_HEADERS, _SPLIT_HEADERS))
)
_ABSENT_IMAGE, _MOST_TITLES = re.compile(r"\.\w{3,4}$|^\d+$|/"), 50
FEW_CLASSES = 10  # so many are believable, however few the images
_BOX = 4  # so many bare numbers in a row are no labels

Columns = tuple[int, ...]  # that give a label together


class Row(NamedTuple):
    image: str
    subset: str | None  # by its columns
    line: Line


class Origin(NamedTuple):
    """Where a sheet is."""

    path: Path
    sheet: str
    home: str  # its folder within the source
    subset: str | None  # by its name or its folder

    def __str__(self) -> str:
        return f"{self.path} (sheet {self.sheet})" if self.sheet else str(self.path)


def _is_header(cell: str, pattern: re.Pattern[str]) -> bool:
    return bool((words := words_of(cell)) and pattern.fullmatch("".join(words)))


def images_named(finder: ImageFinder, origin: Origin, lines: Sequence[Line]) -> list[int]:
    """By each column of these lines."""
    width = min(MOST_COLUMNS, max((len(line.cells) for line in lines), default=0))
    found = (
        {tuple(finder.candidates(line.cell(n), origin.subset, origin.home, line.cells)) for line in lines}
        for n in range(width)
    )
    return [len(each - {()}) for each in found]


class Table:
    def __init__(self, origin: Origin, lines: list[Line], finder: ImageFinder, settings: LabelSettings) -> None:
        """Some column of `lines` names images."""
        self.origin, self._finder, self._settings = origin, finder, settings
        self._named = images_named(finder, origin, sample_of(lines))
        self.header, lines = self._split_off_header(lines)
        self._lines = [line for line in lines if line.cells != self.header]
        self._images = self._image_column()
        # What the columns hold is judged without such rows as totals.
        lines, self._lines = self._lines, [line for line in self._lines if finder.candidates(line.cell(self._images))]
        self._splits = {n: by_cell for n in range(len(self._named)) if (by_cell := self._subsets_in(n))}
        self.rows: list[Row] = []
        for line in self._lines:
            self._add(line)
        self.absent = sorted({line.number for line in lines} - {row.line.number for row in self.rows})

    def place(self, line: Line) -> str:
        """It goes on from the word "line"."""
        return f"{line.number} of {self.origin}"

    def title(self, column: int) -> str:
        """As --label-column takes it."""
        return "".join(self.header[column : column + 1]) or str(column + 1)

    def _find(self, line: Line, column: int, subset: str | None = None) -> list[str]:
        return self._finder.candidates(line.cell(column), subset or self.origin.subset, self.origin.home, line.cells)

    def _has_header(self, column: int, pattern: re.Pattern[str]) -> bool:
        return _is_header("".join(self.header[column : column + 1]), pattern)

    def _values(self, column: int) -> set[str]:
        return {plain(cell) for cell in {line.cell(column) for line in self._lines}}

    def _split_off_header(self, lines: list[Line]) -> tuple[list[str], list[Line]]:
        """Titles may stand above the header, and there may be no header."""
        column = self._named.index(max(self._named))
        first = next(n for n, line in enumerate(lines) if self._find(line, column))
        cells = min(2, sum(map(bool, lines[first].cells)))
        above = [
            number
            for number, line in enumerate(lines[: min(first, _MOST_TITLES)])
            if (line.cell(column) or number == first - 1)
            and sum(map(bool, line.cells)) >= cells
            and not (_ABSENT_IMAGE.search(line.cell(column)) or "=" in line.cells[0])
        ]
        if not above:
            return [], lines[first:]
        number = max(above, key=lambda n: sum(_is_header(cell, _ANY_HEADERS) for cell in lines[n].cells))
        return lines[number].cells, lines[number + 1 :]

    def column_named(self, name: str) -> int | None:
        folded, name = [plain(cell).casefold() for cell in self.header], plain(name).casefold()
        if name and name in folded[: len(self._named)]:
            return folded.index(name)
        return int(name) - 1 if name.isdecimal() and 0 < int(name) <= len(self._named) else None

    def columns_named(self, names: str) -> Columns:
        """Empty unless it has them all."""
        if (whole := self.column_named(names)) is not None:
            return (whole,)
        found = [self.column_named(name) for name in names.split(",")]
        return self._hot if names == ONE_HOT else () if None in found else tuple(n for n in found if n is not None)

    @property
    def choices(self) -> str:
        """For a message that asks for a column."""
        return f"one of {listed(list(filter(None, self.header)), 12)}" if self.header else "its number, counted from 1"

    def _image_column(self) -> int:
        sample = sample_of(self._lines)
        if (given := self.column_named(self._settings.image_column)) is not None and self._named[given]:
            return given
        # A column of row numbers names images too, if the files are numbered.
        columns = [n for n, count in enumerate(self._named) if 2 * count > max(self._named)]
        columns = [n for n in columns if not self.header or any(self.header[n : n + 1])] or columns
        columns = [n for n in columns if self._has_header(n, _IMAGE_HEADERS)] or columns
        columns = [n for n in columns if not all(line.cell(n).isdecimal() for line in sample)] or columns
        if len({tuple(tuple(self._find(line, n)) for line in sample) for n in columns}) > 1:
            raise UserError(
                f"It is not clear which column of {self.origin} holds the images; give --image-column {self.choices}."
            )
        return columns[0]

    def _subsets_in(self, column: int) -> dict[str, str | None]:
        """What each cell of a column says of the subset, if that is what it is for."""
        if column == self._images or column in self.columns_named(self._settings.label_column.replace(ONE_HOT, "")):
            return {}
        cells, words = {line.cell(column) for line in self._lines}, words_of(self.title(column))
        flagged = subset_named(" ".join(words[1:])) if words[:1] == ["is"] else None
        if flagged and self.is_yes_or_no(column):
            otherwise = "eval" if flagged == "train" else None
            return {cell: flagged if plain(cell).lower() in YES else otherwise for cell in cells}
        if not (is_headed := self._has_header(column, _SPLIT_HEADERS)) and not all(map(subset_named, cells)):
            return {}
        subsets = {cell: subset_named(cell) for cell in cells}
        named = set(subsets.values())
        if not (any(named) and (is_headed or len(named) > 1)):
            if is_headed:
                logger.warning(
                    f"the column {self.title(column)} of {self.origin} is not taken as a split; for that, write train, "
                    "validation or test in it."
                )
            return {}
        for line in self._lines:
            if not subsets[line.cell(column)]:
                raise UserError(
                    f"Line {self.place(line)} has the split {line.cell(column)!r}; write train, validation or test."
                )
        return subsets

    def _add(self, line: Line) -> None:
        subset = next(filter(None, (by_cell[line.cell(n)] for n, by_cell in self._splits.items())), None)
        found = self._find(line, self._images, subset)
        if not found and subset:  # the column may take images out of another subset's folder
            found = self._find(line, self._images)
        if len(found) > 1:
            raise UserError(
                f"Line {self.place(line)} names {line.cell(self._images)!r}, which may be {found[0]} or {found[1]}; "
                "write its path."
            )
        self.rows += [Row(image, subset, line) for image in found]

    def _repeats(self, column: int) -> bool:
        return len(self._values(column)) <= max(FEW_CLASSES, len(self._lines) // 2)

    def _counts_rows(self, column: int) -> bool:
        numbers = [int(each) for each in self._values(column) if each.isascii() and each.isdecimal() and len(each) < 10]
        is_each = FEW_CLASSES < len(numbers) == len(self._lines) and not self._has_header(column, _LABEL_HEADERS)
        return is_each and max(numbers) - min(numbers) < len(numbers) and self.origin.subset in (None, "train")

    @functools.cached_property
    def _others(self) -> list[int]:
        taken = {self._images, *self._splits, self.column_named(self._settings.group_column)}
        others = [n for n in range(len(self._named)) if n not in taken and self._values(n) - {""}]
        others = [n for n in others if not self._counts_rows(n)]
        if self.header:
            return [n for n in others if any(self.header[n : n + 1])]
        numbers = [n for n in others if all(map(is_number, self._values(n)))]
        return [n for n in others if n not in numbers or len(numbers) < _BOX]

    def is_yes_or_no(self, column: int) -> bool:
        return {each.lower() for each in self._values(column)} <= YES | _NO

    @functools.cached_property
    def _hot(self) -> Columns:
        """The columns that each say yes or no to one class or tag."""
        hot = tuple(filter(self.is_yes_or_no, self._others))
        return hot if len(hot) > 1 and self.header and self._settings.task != TaskKind.REGRESSION else ()

    def _headed(self, pattern: re.Pattern[str]) -> list[Columns]:
        return [(column,) for column in self._others if self._has_header(column, pattern)]

    def flag_value(self, columns: Columns) -> str:
        return ONE_HOT if columns == self._hot else ",".join(map(self.title, columns))

    @functools.cached_property
    def likely(self) -> list[Columns]:
        """Those that the table itself offers as its labels: by their header, or by being all that there is."""
        if self._hot and list(self._hot) == self._others:
            return [self._hot]
        are_tags = self._settings.task == TaskKind.MULTI_LABEL
        if are_tags and (headed := self._headed(_TAG_HEADERS)):
            return headed
        if headed := self._headed(_LABEL_HEADERS):
            return headed
        if len(self._others) != 1:
            return []
        (column,) = self._others
        is_free_text = not (self._repeats(column) or any(map(is_number, self._values(column))))  # such as captions
        # A competition's test table has other columns, but no labels.
        is_other = self.origin.subset == "eval" or self._has_header(column, _SIZE_HEADERS)
        is_other |= is_free_text and not are_tags
        return [] if self.header and is_other else [(column,)]

    @property
    def possible(self) -> list[Columns]:
        """The likely ones, and then any other that could be a label."""

        def could_be(column: int) -> bool:
            values = self._values(column) - {""}
            are_numbers = all(map(is_number, values))
            if self._settings.task == TaskKind.REGRESSION:
                return are_numbers and len(values) > 1
            is_measured = are_numbers and not all(map(str.isdecimal, values))
            return len(values) > 1 and (is_measured or len(values) < len(self._lines))

        others = [n for n in self._others if n not in self._hot and not self._has_header(n, _SIZE_HEADERS)]
        return list(
            dict.fromkeys([*self.likely, *filter(None, [self._hot]), *((n,) for n in filter(could_be, others))])
        )
