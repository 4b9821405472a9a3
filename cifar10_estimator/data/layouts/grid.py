"""Which line of a sheet is its header, and which column names its images."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cifar10_estimator.data.labels import is_number, plain
from cifar10_estimator.data.layouts.companions import COMPANION_WORD
from cifar10_estimator.data.layouts.finder import Finder, images_named
from cifar10_estimator.data.layouts.lines import MOST_COLUMNS, Line, Origin, Sheet, samples_of
from cifar10_estimator.data.marks import mark_of
from cifar10_estimator.data.photos.images import is_image
from cifar10_estimator.data.subsets.names import words_of
from cifar10_estimator.errors import UserError, listed

# Headers, in lower case and without spaces or underscores.
IMAGE_HEADERS = re.compile(r"(image|img|photo|picture|file)?(id|name|file|filename|path|filepath)?s?")
LABEL_HEADERS = re.compile(r"(label|class|category|target|breed|species)(e?s|name|id)?")
TAG_HEADERS = re.compile(r"tags?")
SPLIT_HEADERS = re.compile(r"split|subset|set|dataset|partition|usage")
_OTHER_HEADERS = re.compile("|".join(each.pattern for each in (LABEL_HEADERS, TAG_HEADERS, SPLIT_HEADERS)))
_ANY_HEADERS = re.compile(f"{IMAGE_HEADERS.pattern}|{_OTHER_HEADERS.pattern}")
_ABSENT_IMAGE = re.compile(r"\.\w{3,4}$|^\d+$|/")
_MOST_TITLES = 50
_STRAY = re.compile(r'[,;|"\x00-\x1f]')


def is_header(cell: str, pattern: re.Pattern[str]) -> bool:
    return bool((words := words_of(cell)) and pattern.fullmatch("".join(words)))


def is_bare_number(cell: str) -> bool:
    return plain(cell).isdecimal()


def telling_sample(finder: Finder, origin: Origin, lines: Sequence[Line]) -> tuple[Sequence[Line], list[int]]:
    """Some lines that name images, and how many each column names. Both are empty if none does."""
    for sample in samples_of(lines):
        if any(counts := images_named(finder, origin, sample)):
            return sample, counts
    return [], []


class Grid(NamedTuple):
    header: list[str]  # empty if there is none
    lines: list[Line]  # that name an image
    absent: list[int]  # the numbers of those that do not
    images: int  # the column that names them
    width: int

    def column_named(self, name: str) -> int | None:
        return _column_named(self.header, self.width, name)


def _column_named(header: Sequence[str], width: int, name: str) -> int | None:
    folded, name = [plain(cell).casefold() for cell in header[:width]], plain(name).casefold()
    if name and name in folded:
        return folded.index(name)
    return int(name) - 1 if name.isascii() and name.isdecimal() and 0 < int(name[:9]) <= width else None


def choices_among(header: Sequence[str]) -> str:
    """For a message that asks for a column."""
    return f"one of {listed(list(filter(None, header)), 12)}" if header else "its number, counted from 1"


class _Reader:
    def __init__(self, origin: Origin, sheet: Sheet, finder: Finder) -> None:
        self._origin, self._sheet, self._finder = origin, sheet, finder
        self._sample, self._counts = telling_sample(finder, origin, sheet.lines)
        self._of_files = [column for column in range(len(self._counts)) if self._holds_file_names(column)]

    def _holds_file_names(self, column: int) -> bool:
        files = sum(is_image(line.cell(column)) for line in self._sample)
        return 2 * files >= len(self._sample) and 10 * self._counts[column] >= max(self._counts)

    def _find(self, line: Line, column: int) -> list[str]:
        if column in self._of_files and is_bare_number(line.cell(column)):  # such as a count above the header
            return []
        return self._finder.candidates(line.cell(column), self._origin.subset, self._origin.home, line.cells)

    def _naming_columns(self) -> list[int]:
        """Those that name about as many images as any does, or that hold files' names."""
        most = max(self._counts)
        return [column for column, count in enumerate(self._counts) if 2 * count > most or column in self._of_files]

    def _header_place(self, column: int) -> tuple[int | None, int]:
        """The header's position among the lines, and that of the first row. Titles may stand above either."""
        lines = self._sheet.lines
        if self._sheet.has_header:
            return 0, 1
        usual = sorted(min(2, len(line.cells)) for line in self._sample)[len(self._sample) // 2]
        naming = (n for n, line in enumerate(lines) if len(line.cells) >= usual and self._find(line, column))
        first = next(naming, 0)
        if first and self._find(lines[first - 1], column) and not is_bare_number(lines[first - 1].cell(column)):
            first -= 1  # a row with no label, where a number alone would be a count
        above = [
            number
            for number, line in enumerate(lines[: min(first, _MOST_TITLES)])
            if (line.cell(column) or number == first - 1)
            and sum(map(bool, line.cells)) >= usual
            and not (_ABSENT_IMAGE.search(line.cell(column)) or "=" in line.cells[0] or self._is_damaged(line, column))
        ]
        if not above:
            return None, first
        place = max(above, key=lambda n: sum(is_header(cell, _ANY_HEADERS) for cell in lines[n].cells))
        return place, place + 1

    def _lacks_first_name(self, place: int, rows: Sequence[Line], column: int) -> bool:
        """Whether the cells bear out that the header at this place is as R or CelebA writes one."""
        header = self._sheet.lines[place].cells
        if any(len(line.cells) != len(header) + 1 for line in rows):
            return False
        titles = [*header, ""]
        if is_header(titles[column], IMAGE_HEADERS):
            return False
        if column:
            return is_header(titles[column - 1], IMAGE_HEADERS)
        if is_header(titles[0], _OTHER_HEADERS):
            return True
        if any(is_header(title, _OTHER_HEADERS) for title in titles):
            return False
        cells = {cell for line in rows for cell in line.cells[1:]}
        has_count = place > 0 and is_bare_number(" ".join(self._sheet.lines[place - 1].cells))
        return all(mark_of(cell) is not None or (has_count and is_number(cell)) for cell in cells)

    def _titles(self, place: int, rows: Sequence[Line], column: int) -> list[str]:
        """One for each column, from the header at this place. One that is too short is completed or refused."""
        _, header, width = self._sheet.lines[place]
        if rows and self._lacks_first_name(place, rows, column):
            return ["" if column else "image", *header]
        if rows and all(len(line.cells) > max(width, len(header)) for line in rows):
            raise UserError(
                f"Line {rows[0].number} of {self._origin} has {len(rows[0].cells)} cells, and its header "
                f"{len(header)} names; name every column, or put quotes around a cell that holds the separator."
            )
        return [*header, *[""] * (width - len(header))]  # its last columns may have no names

    def _image_column(self, header: Sequence[str], rows: Sequence[Line], given: str) -> int:
        named = _column_named(header, len(self._counts), given)
        if named is not None and named < len(self._counts) and self._counts[named]:
            return named
        titles = [*header, *[""] * len(self._counts)]
        columns = self._naming_columns()
        columns = [n for n in columns if not COMPANION_WORD.search(titles[n].lower())] or columns
        # A bare number never names an image while a file's name is at hand.
        columns = [n for n in columns if not all(is_bare_number(line.cell(n)) for line in rows)] or columns
        columns = [n for n in columns if titles[n]] or columns
        headed = [n for n in columns if is_header(titles[n], IMAGE_HEADERS)]
        if telling := [n for n in headed if words_of(titles[n]) != ["id"]]:
            columns = telling
        elif headed:  # `id` may only count the rows, so a column that names more images is its rival
            columns = [n for n in columns if n in headed or self._counts[n] > self._counts[headed[0]]]
        if len({tuple(tuple(self._find(line, n)) for line in rows) for n in columns}) > 1:
            raise UserError(
                f"It is not clear which column of {self._origin} holds the images; give --image-column "
                f"{choices_among(header)}."
            )
        return columns[0]

    def _is_damaged(self, line: Line, column: int) -> bool:
        """Whether its image is there, but has run together with another cell or a stray mark."""
        cell = line.cell(column if len(line.cells) > 1 else 0)
        parts = [*_STRAY.split(cell), _STRAY.sub("", cell)] if _STRAY.search(cell) else []
        first_word, space, _ = cell.partition(" ")
        if space and is_image(first_word):
            parts.append(first_word)
        return any(self._finder.candidates(part) for part in parts if part and not is_bare_number(part))

    def grid(self, image_column: str) -> Grid:
        best = max(self._of_files or self._naming_columns(), key=self._counts.__getitem__)
        place, start = self._header_place(best)
        header = [] if place is None else self._sheet.lines[place].cells
        below = [line for line in self._sheet.lines[start:] if line.cells != header]
        rows = [line for line in self._sample if line.cells != header and self._find(line, best)]
        titles = [] if place is None else self._titles(place, rows, best)
        column = self._image_column(titles, rows, image_column)

        lines, others = list[Line](), list[Line]()
        for line in below:
            cell = line.cell(column)
            is_named = self._finder.candidates(cell) and not (column in self._of_files and is_bare_number(cell))
            (lines if is_named else others).append(line)
        for line in (*self._sheet.lines[:start], *others):
            if line.cells != header and self._is_damaged(line, column):
                raise UserError(
                    f"Line {line.number} of {self._origin} has a stray quote or separator beside its image; correct it."
                )
        width = max(len(self._counts), len(header), *(len(line.cells) for line in lines))
        if width > MOST_COLUMNS:
            raise UserError(f"{self._origin} has over {MOST_COLUMNS:,} columns; list each image's labels in one.")
        return Grid(titles, lines, [line.number for line in others], column, width)


def grid_of(origin: Origin, sheet: Sheet, finder: Finder, image_column: str) -> Grid:
    """Some column of the sheet names images. `image_column` is the flag's value."""
    return _Reader(origin, sheet, finder).grid(image_column)
