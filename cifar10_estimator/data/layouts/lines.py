"""Rows of cells, whatever file they were read from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

MOST_COLUMNS = 1000
_SAMPLED_ROWS, _MOST_SAMPLES = 500, 40
_T = TypeVar("_T")


class Line(NamedTuple):
    number: int
    cells: list[str]  # without the empty ones at its end
    width: int = 0  # with them

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Sheet(NamedTuple):
    name: str  # within its file, if that has several
    lines: list[Line]
    has_header: bool = False  # whether its format says that the first line is one
    answers: Sequence[str] = ()  # the headers of the columns that its format says are labels
    is_sure: bool = True  # whether those may be taken unasked


class Origin(NamedTuple):
    """Where a sheet is."""

    path: Path
    sheet: str
    home: str  # its folder within the source
    subset: str | None  # by its name or its folder

    def __str__(self) -> str:
        return f"{self.path} (sheet {self.sheet})" if self.sheet else str(self.path)


CountImages = Callable[[Sequence[Line]], int]  # how many the best column of these lines names


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def lines_of(rows: Iterable[tuple[int, Iterable[Any]]]) -> list[Line]:
    """From numbered rows of values. Empty rows are left out."""
    lines = []
    for number, values in rows:
        cells = list(map(_text, values))
        width = len(cells)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            lines.append(Line(number, cells, width))
    return lines


def sample_of(rows: Sequence[_T]) -> Sequence[_T]:
    return rows[:: len(rows) // _SAMPLED_ROWS + 1]


def samples_of(rows: Sequence[_T]) -> Iterator[Sequence[_T]]:
    """One after another, for a long table of which only a few images are at hand."""
    stride = len(rows) // _SAMPLED_ROWS + 1
    return (rows[first::stride] for first in range(min(stride, _MOST_SAMPLES)))
