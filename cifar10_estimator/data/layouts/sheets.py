"""A file as sheets. It is read whole, or refused."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cifar10_estimator.data.layouts import known_formats, separated, workbook
from cifar10_estimator.data.layouts.lines import CountImages, Sheet, lines_of
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import read_text

WORKBOOKS = ".xlsx", ".xlsm", ".xls", ".ods"
_JSON_LINES = ".jsonl", ".ndjson"
SUFFIXES = (".csv", ".tsv", *WORKBOOKS, *_JSON_LINES, ".json", ".txt", ".lst")
_MOST_BYTES, _MOST_CELLS = 2**28, 20_000_000


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is not valid JSON ({error}); correct it.") from None


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _of_records(path: Path, name: str, records: Sequence[tuple[int, Any]]) -> Sheet:
    """Each is numbered, and is an object or a list of values."""
    if not all(isinstance(record, dict) for _, record in records):
        rows = ((number, record if isinstance(record, list) else [record]) for number, record in records)
        return Sheet(name, lines_of((number, map(_cell, row)) for number, row in rows))
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    if len(keys) * len(records) > _MOST_CELLS:
        raise UserError(f"{path} has over {_MOST_CELLS:,} cells; keep only the keys of image and label.")
    cells = ((number, [_cell(record.get(key)) for key in keys]) for number, record in records)
    return Sheet(name, lines_of([(0, keys), *cells]), has_header=True)


def _lists_in(content: Any) -> dict[str, list[Any]]:
    """Of a list of records, such lists by name, records by image, or images and labels mapped either way round."""
    if not isinstance(content, dict):
        return {"": content} if isinstance(content, list) else {}
    lists = {key: own for key, own in content.items() if isinstance(own, list) and own and isinstance(own[0], dict)}
    if lists:
        return lists
    if all(isinstance(own, dict) for own in content.values()):
        return {"": [{"id": key} | own for key, own in content.items()]}
    values = {key: (own or [""]) if isinstance(own, list) else [own] for key, own in content.items()}
    return {"": [[key, each] for key, own in values.items() for each in own]}


def _of_json(path: Path, images_named: CountImages) -> Iterator[Sheet]:
    content = _parsed(read_text(path), str(path))
    if known_formats.is_coco(content):
        records = known_formats.coco_records(content, path)
        yield _of_records(path, "", list(enumerate(records, 1)))._replace(answers=["label"])
    elif known_formats.is_label_studio(content):
        records, questions = known_formats.label_studio_records(content, path)
        sheet = _of_records(path, "", list(enumerate(records, 1)))._replace(answers=questions)
        yield known_formats.with_files_named(sheet, images_named)
    else:
        for name, records in _lists_in(content).items():
            yield _of_records(path, name, list(enumerate(records, 1)))


def _of_workbook(path: Path) -> Iterator[Sheet]:
    done = subprocess.run([sys.executable, "-P", workbook.__file__, path], capture_output=True, text=True)
    if done.returncode:
        is_damaged = done.returncode == workbook.DAMAGED
        cause = done.stdout.partition("\n")[0] if is_damaged else f"it needs over {workbook.MOST_MEMORY >> 20:,} MiB"
        raise UserError(
            f"{path} is not a whole workbook, or spans too many cells ({cause}); delete any stray cell far from the "
            "others, save it again or as CSV, or move it away."
        )
    sheets = json.loads(done.stdout)
    for name, rows in sheets.items():
        yield Sheet(name if len(sheets) > 1 else "", lines_of(rows))


def _sheets_in(path: Path, images_named: CountImages) -> Iterator[Sheet]:
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        yield from _of_workbook(path)
    elif suffix == ".json":
        yield from _of_json(path, images_named)
    elif suffix in _JSON_LINES:
        texts = [(number, text) for number, text in enumerate(read_text(path).split("\n"), 1) if text.strip()]
        yield _of_records(path, "", [(number, _parsed(text, f"Line {number} of {path}")) for number, text in texts])
    else:
        yield Sheet("", separated.read_lines(path, images_named))


def read_sheets(path: Path, images_named: CountImages) -> list[Sheet]:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is larger than {_MOST_BYTES // 2**20} MiB; keep only the columns of image and label.")
    return [known_formats.as_label_studio_table(sheet, images_named) for sheet in _sheets_in(path, images_named)]
