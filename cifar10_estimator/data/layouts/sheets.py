"""Files as rows of cells: separated text, lists of paths, JSON and workbooks."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import python_calamine

from cifar10_estimator.data.photos.images import EXTENSIONS
from cifar10_estimator.errors import UserError, first_line
from cifar10_estimator.files import read_text

MOST_BYTES, MOST_COLUMNS = 2**28, 1000
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_LINES = ".jsonl", ".ndjson"
SUFFIXES = (".csv", ".tsv", *_WORKBOOKS, *_JSON_LINES, ".json", ".txt", ".lst")
_SAMPLED_ROWS = 500
_PATH_FIRST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, sorted(EXTENSIONS)))})|\S+) +([^\t]*)", re.IGNORECASE)


class Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


CountImages = Callable[[Sequence[Line]], int]  # how many the best column of these lines names


class Sheet(NamedTuple):
    name: str  # within its file, if that has several
    lines: list[Line]


def sample_of(rows: Sequence[Any]) -> Sequence[Any]:
    return rows[:: len(rows) // _SAMPLED_ROWS + 1]


def _lines(rows: Iterable[tuple[int, Iterable[Any]]]) -> list[Line]:
    def text(value: Any) -> str:
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        return "" if value is None else str(value).strip()

    lines = (Line(number, list(map(text, cells))) for number, cells in rows)
    return [line for line in lines if any(line.cells)]


def _split(text: str, separator: str | None) -> list[Line]:
    """Without a separator, a line is a path and then a label, both of which may hold spaces."""
    if separator is None:
        found = ((line, _PATH_FIRST.fullmatch(line[:5000].strip())) for line in text.split("\n"))
        return _lines(enumerate((match.groups() if match else [line] for line, match in found), 1))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):  # a cell too long to be one
        return _lines((reader.line_num, cells) for cells in reader)
    return []


def _of_text(path: Path, images_named: CountImages) -> list[Line]:
    """By the separator under which it names the most images."""
    text = read_text(path)
    sample = "\n".join(sample_of(text.split("\n")))

    def score(separator: str | None) -> tuple[int, int]:
        # A whole line that ends in a path names its image too, so the rows must also fall into columns.
        lines = _split(sample, separator)
        widths = Counter(len(line.cells) for line in lines if len(line.cells) > 1)
        return images_named(lines), max(widths.values(), default=0)

    scores = {separator: score(separator) for separator in [*"\t,; ", None]}
    best = max(scores, key=scores.__getitem__)
    return _split(text, best) if scores[best][0] else []


def _of_records(records: Sequence[tuple[int, Any]]) -> list[Line]:
    if not all(isinstance(record, dict) for _, record in records):
        return _lines((number, record if isinstance(record, list) else [record]) for number, record in records)
    keys = list(dict.fromkeys(key for _, record in records for key in record))[:MOST_COLUMNS]
    return _lines([(0, keys), *((number, map(record.get, keys)) for number, record in records)])


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is not valid JSON ({error}); correct it.") from None


def _of_json(content: Any) -> Iterator[Sheet]:
    """A list of records, such lists by name, or a mapping between images and labels either way round."""
    entries = content.items() if isinstance(content, dict) else ()
    lists = {key: own for key, own in entries if isinstance(own, list) and own and isinstance(own[0], dict)}
    if isinstance(content, list):
        lists = {"": content}
    elif not lists:
        listed = {key: own if isinstance(own, list) else [own] for key, own in entries}
        lists = {"": [[key, each] for key, own in listed.items() for each in own]}
    for name, records in lists.items():
        yield Sheet(name, _of_records(list(enumerate(records, 1))))


def _of_workbook(path: Path) -> Iterator[Sheet]:
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            for name in book.sheet_names:
                rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                yield Sheet(name if len(book.sheet_names) > 1 else "", _lines(enumerate(rows, 1)))
    except python_calamine.CalamineError as error:
        raise UserError(f"{path} is not a whole workbook ({first_line(error)}); save it again, or as CSV.") from None


def read_sheets(path: Path, images_named: CountImages) -> list[Sheet]:
    if path.stat().st_size > MOST_BYTES:
        raise UserError(f"{path} is larger than {MOST_BYTES // 2**20} MiB; keep only the columns of image and label.")
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        return list(_of_workbook(path))
    if suffix == ".json":
        return list(_of_json(_parsed(read_text(path), str(path))))
    if suffix in _JSON_LINES:
        lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
        return [Sheet("", _of_records([(n, _parsed(line, f"Line {n} of {path}")) for n, line in lines]))]
    return [Sheet("", _of_text(path, images_named))]
