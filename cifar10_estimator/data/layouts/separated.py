"""Text as rows of cells: CSV and its kin, and lists of paths."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from cifar10_estimator.data.labels import is_number
from cifar10_estimator.data.layouts.lines import CountImages, Line, lines_of, samples_of
from cifar10_estimator.data.photos.images import EXTENSIONS
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import read_text

Separator = str | None  # without one, a line is a path and then a label, both of which may hold spaces

_SEPARATORS: list[Separator] = [*"\t,;| ", None]
_PATH_FIRST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, sorted(EXTENSIONS)))})|\S+) +([^\t]*)", re.IGNORECASE)
_LONGEST_PATH_LINE = 5000
_END = "the end"  # a line that is put after the last, and that an open quote swallows

csv.field_size_limit(2**31 - 1)  # the file's own limit bounds a cell


def _cells(texts: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(texts, delimiter=separator, skipinitialspace=True)


def _path_and_label(text: str) -> Sequence[str]:
    """Several numbers are several columns."""
    if len(text) > _LONGEST_PATH_LINE or not (match := _PATH_FIRST.fullmatch(text.strip())):
        return [text]
    path, label = match.groups()
    return [path, *label.split()] if all(map(is_number, label.split())) else [path, label]


def _each_alone(texts: Sequence[str], separator: Separator) -> list[Line]:
    """A quote that is left open ends with its line."""
    rows = (next(_cells([text], separator), []) if separator else _path_and_label(text) for text in texts)
    return lines_of(enumerate(rows, 1))


def _whole(path: Path, texts: Sequence[str], separator: str, images_named: CountImages) -> list[Line]:
    """A quoted cell may have several lines, unless those are rows themselves."""
    rows, start = [], 1
    for cells in _cells((f"{text}\n" for text in (*texts, _END)), separator):
        if start > len(texts):
            break
        end = start + sum(cell.count("\n") for cell in cells)
        inner = [line for line in _each_alone(texts[start:end], separator) if len(line.cells) >= min(2, len(cells))]
        if end > len(texts) or (inner and images_named(inner)):
            raise UserError(f"Line {start} of {path} has a quote that is not closed; close it, or remove it.")
        rows.append((start, cells))
        start = end + 1
    return lines_of(rows)


def _score(lines: Sequence[Line], images_named: CountImages) -> tuple[int, int]:
    """A whole line that ends in a path names its image too, so the rows must also fall into columns."""
    widths = Counter(len(line.cells) for line in lines if len(line.cells) > 1)
    return images_named(lines), max(widths.values(), default=0)


def read_lines(path: Path, images_named: CountImages) -> list[Line]:
    """By the separator under which it names the most images. Empty if it names none."""
    texts = [text.rstrip(" ") for text in read_text(path).split("\n")]
    for sample in samples_of(texts):
        scores = {separator: _score(_each_alone(sample, separator), images_named) for separator in _SEPARATORS}
        best = max(scores, key=scores.__getitem__)
        if scores[best][0]:
            return _whole(path, texts, best, images_named) if best else _each_alone(texts, None)
    return []
