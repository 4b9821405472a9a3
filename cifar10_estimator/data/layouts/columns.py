"""From the chosen columns of tables to each image's label."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.data.labels import Cells, is_number, plain, tag_splitter
from cifar10_estimator.data.layouts.table import YES, Columns, Row, Table
from cifar10_estimator.errors import UserError, listed, plural

logger = logging.getLogger(__name__)

_NO_LABEL = {"na", "n/a", "#n/a", "nan", "null", "?"}


class Part(NamedTuple):
    table: Table
    columns: Columns


def _rows_cells(part: Part, task: str) -> list[Cells | None]:
    """None for a row with no label. An empty cell of tags is a label, unless the whole column is empty."""
    table, columns = part
    rows = [tuple(row.line.cell(column) for column in columns) for row in table.rows]
    if task == TaskKind.REGRESSION:
        return [own if all(own) and _NO_LABEL.isdisjoint(map(str.lower, own)) else None for own in rows]
    are_tags = task == TaskKind.MULTI_LABEL and any(map(any, rows))
    if len(columns) > 1:
        if others := [table.title(column) for column in columns if not table.is_yes_or_no(column)]:
            raise UserError(f"The column {others[0]} of {table.origin} is not all 0 and 1; name one column.")
        names = [plain(table.title(column)) for column in columns]
        found = [tuple(name for name, cell in zip(names, own) if plain(cell).lower() in YES) for own in rows]
    elif are_tags and len({row.image for row in table.rows}) == len(rows):  # else each tag has a row
        split = tag_splitter({cell for (cell,) in rows})
        found = [split(cell) for (cell,) in rows]
    else:
        found = [(plain(cell),) if cell else () for (cell,) in rows]
    return [own if (own or are_tags) and _NO_LABEL.isdisjoint(map(str.lower, own)) else None for own in found]


class _Checker:
    def __init__(self, task: str) -> None:
        self._task = task
        self._by_image: dict[str, tuple[Cells, str]] = {}
        self._spellings: dict[str, tuple[str, str]] = {}

    def check(self, part: Part, row: Row, cells: Cells) -> None:
        table = part.table
        place = part.table.place(row.line)
        text = "".join(map(row.line.cell, part.columns))
        if "\n" in text or (table.header and any(row.line.cells[len(table.header) :])):
            raise UserError(f"Line {place} has a stray quote or separator; put quotes around the whole cell.")
        if re.search(r"[\x00-\x1f]", text):
            raise UserError(f"Line {place} has a control character in its label, {text[:40]!r}; remove it.")
        if self._task == TaskKind.SINGLE_LABEL and len(cells) > 1:
            raise UserError(f"Line {place} marks {listed(cells)}; mark one class, or train with --task=multi_label.")
        earlier, there = self._by_image.setdefault(row.image, (cells, place))
        if earlier != cells and self._task != TaskKind.MULTI_LABEL:
            raise UserError(
                f"Line {place} gives {row.image} another label than line {there}; keep one, choose the tables with "
                "--labels, or train with --task=multi_label."
            )
        for name in (name for name in cells if not is_number(name)):
            plainly = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            alike, there = self._spellings.setdefault(plainly, (name, place))
            if alike != name:
                raise UserError(f"Line {place} has {name!r}, and line {there} {alike!r}; spell a class one way.")


def cells_in(parts: Sequence[Part], task: str, checks: bool = False) -> dict[str, Cells]:
    """By image, ordered as in class folders. `checks` refuses or names every faulty line."""
    found, checker = dict[str, Cells](), _Checker(task)
    for part in parts:
        table, unlabelled = part.table, []
        for row, cells in zip(table.rows, _rows_cells(part, task)):
            if cells is None:
                unlabelled.append(row.line.number)
                continue
            if checks:
                checker.check(part, row, cells)
            earlier = found.setdefault(row.image, cells)
            found[row.image] = tuple(dict.fromkeys(earlier + cells)) if task == TaskKind.MULTI_LABEL else earlier
        if checks:
            count = len(table.rows) - len(unlabelled)
            titles = listed([*map(repr, map(table.title, part.columns))])
            logger.info(
                f"{table.origin} labels {count:,} images by its {plural(len(part.columns), 'column')} {titles}."
            )
            for numbers, fault in ((table.absent, "name no image that is there"), (unlabelled, "have no label")):
                if numbers:
                    logger.warning(f"passing over the lines of {table.origin} that {fault}: {listed(numbers)}.")
    return dict(sorted(found.items(), key=lambda item: (item[1], item[0].split("/"))))
