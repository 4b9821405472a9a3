"""From the chosen columns of tables to each image's label."""

import itertools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.data import labels, marks
from cifar10_estimator.data.labels import Cells, plain
from cifar10_estimator.data.layouts import negations
from cifar10_estimator.data.layouts.gaps import WORDS_FOR_A_GAP, gaps_among
from cifar10_estimator.data.layouts.grid import LABEL_HEADERS, TAG_HEADERS
from cifar10_estimator.data.layouts.table import Columns, Row, Table
from cifar10_estimator.data.tag_lists import is_record, listed_in, tag_splitter
from cifar10_estimator.errors import UserError, listed, plural

logger = logging.getLogger(__name__)


class Part(NamedTuple):
    table: Table
    columns: Columns

    @property
    def titles(self) -> list[str]:
        return [plain(self.table.title(column)) for column in self.columns]

    def is_marked(self, task: str) -> bool:
        """Whether each column says yes or no to the class or tag that heads it."""
        if task == TaskKind.REGRESSION:
            return False
        if len(self.columns) > 1:
            return True
        table, (column,) = self
        lists_tags = not table.header or any(table.has_header(column, each) for each in (LABEL_HEADERS, TAG_HEADERS))
        return task == TaskKind.MULTI_LABEL and not lists_tags and table.is_yes_or_no(column)

    def marks(self) -> np.ndarray:
        """[rows, columns]."""
        return np.column_stack([self.table.marks(column) for column in self.columns])


def _names_by_row(part: Part, task: str) -> list[Cells]:
    """Of a single column."""
    cells = [row.line.cell(part.columns[0]) for row in part.table.rows]
    distinct, has_a_row_each = set(cells), len({row.image for row in part.table.rows}) == len(cells)
    if task == TaskKind.MULTI_LABEL and has_a_row_each:
        split = tag_splitter(distinct)
        by_cell = {cell: split(cell) for cell in distinct}
    else:
        by_cell = {cell: (plain(cell),) if cell else () for cell in distinct}
        # Without quotes, [0, 10] is as likely to be a class's name.
        quoted = [cell for cell in distinct if cell == "[]" or re.search("['\"]", cell)]
        by_cell |= {cell: names for cell in quoted if (names := listed_in(cell)) is not None}
    return [by_cell[cell] for cell in cells]


def _rows_cells(part: Part, task: str) -> list[Cells | None]:
    """None for a row with no label. An empty cell of tags is a label, unless the whole column is empty."""
    table, columns = part
    if task == TaskKind.REGRESSION:
        rows = [tuple(_number_in(row.line.cell(column)) for column in columns) for row in table.rows]
        return [own if all(own) and WORDS_FOR_A_GAP.isdisjoint(map(str.lower, own)) else None for own in rows]
    if part.is_marked(task):
        titles = part.titles
        found = [tuple(itertools.compress(titles, own)) for own in (part.marks() == 1).tolist()]
    else:
        found = _names_by_row(part, task)
        if (presence := negations.presence_in(table, columns[0])) is not None:
            found = [own if mark == marks.PRESENT else () for own, mark in zip(found, presence)]
    are_tags = task == TaskKind.MULTI_LABEL and any(table.values(column) - {""} for column in columns)
    return [own if own or are_tags else None for own in found]


def _number_in(cell: str) -> str:
    """Label Studio's answers are lists."""
    names = listed_in(cell) if cell.startswith(('["', '{"', "[{")) else None
    return names[0] if names and len(names) == 1 else cell


class _Checker:
    def __init__(self, task: str) -> None:
        self._task = task
        self._by_image: dict[str, tuple[Cells, Table, Row]] = {}
        self._spellings: dict[str, tuple[str, str]] = {}
        self._names: set[str] = set()

    def _check_name(self, name: str, place: str) -> None:
        if re.search(r"[\x00-\x1f]", name):
            raise UserError(f"Line {place} has a control character in its label, {name[:40]!r}; remove it.")
        if is_record(name):
            raise UserError(f"Line {place} has {name[:40]}, which is no name; choose another --label-column.")
        alike, there = self._spellings.setdefault(labels.likeness(name), (name, place))
        if alike != name:
            raise UserError(f"Line {place} has {name!r}, and line {there} {alike!r}; spell a class one way.")

    def check(self, part: Part, row: Row, cells: Cells) -> None:
        table, line = part.table, row.line
        place = table.place(line)
        text = "".join(map(line.cell, part.columns))
        has_stray_quote = "\n" in text or (text.count('"') % 2 and not re.search(r'\d"', text))  # inches
        has_run_together = self._task == TaskKind.SINGLE_LABEL and line.width < len(table.header) and ";" in text
        if has_stray_quote or has_run_together or (table.header and len(line.cells) > len(table.header)):
            raise UserError(f"Line {place} has a stray quote or separator; put quotes around the whole cell.")
        for name in cells:
            if name not in self._names:
                self._check_name(name, place)
                self._names.add(name)
        if self._task == TaskKind.SINGLE_LABEL and len(cells) > 1:
            raise UserError(f"Line {place} marks {listed(cells)}; mark one class, or train with --task=multi_label.")
        earlier, first_table, first_row = self._by_image.setdefault(row.image, (cells, table, row))
        if earlier != cells and self._task != TaskKind.MULTI_LABEL:
            raise UserError(
                f"Line {place} gives {row.image} another label than line {first_table.place(first_row.line)}; keep "
                "one, choose the tables with --labels, or train with --task=multi_label."
            )


def _describe(part: Part, task: str, unlabelled: Collection[int]) -> None:
    table = part.table
    is_of_names = task != TaskKind.REGRESSION and not part.is_marked(task)
    has_negations = is_of_names and negations.presence_in(table, part.columns[0]) is not None
    if is_of_names and not has_negations:
        negations.refuse_unexplained(table, part.columns[0])
    count = len({row.image for row in table.rows if row.line.number not in unlabelled})
    titles = listed([*map(repr, part.titles)])
    logger.info(f"{table.origin} labels {count:,} images by its {plural(len(part.columns), 'column')} {titles}.")
    if table.absent:
        logger.warning(
            f"passing over the lines of {table.origin} that name no image that is there: {listed(table.absent)}."
        )
    if unlabelled and not has_negations:
        logger.warning(f"passing over the lines of {table.origin} that have no label: {listed(sorted(unlabelled))}.")


def cells_in(parts: Sequence[Part], task: str, checks: bool = False) -> dict[str, Cells]:
    """By image, ordered as in class folders. `checks` refuses or names every faulty line."""
    found, checker = dict[str, Cells](), _Checker(task)
    rows = [_rows_cells(part, task) for part in parts]
    counts = Counter(name for own in rows for cells in own for name in cells or ())
    gaps = gaps_among(counts, [part.table for part in parts], checks)
    for part, own in zip(parts, rows):
        labelled = [(row, cells) for row, cells in zip(part.table.rows, own) if cells is not None]
        labelled = [(row, cells) for row, cells in labelled if gaps.isdisjoint(cells)]
        if checks:
            numbers = {row.line.number for row in part.table.rows} - {row.line.number for row, _ in labelled}
            _describe(part, task, numbers)
        for row, cells in labelled:
            if checks:
                checker.check(part, row, cells)
            earlier = found.setdefault(row.image, cells)
            if task == TaskKind.MULTI_LABEL:
                found[row.image] = tuple(dict.fromkeys(earlier + cells))
    return dict(sorted(found.items(), key=lambda item: (item[1], item[0].split("/"))))


def _lacking_by_marks(parts: Sequence[Part]) -> Iterator[tuple[str, Iterable[str]]]:
    """Tables with the same columns are judged together, as a small one may not show what -1 or a blank means."""
    by_titles = defaultdict(list)
    for part in parts:
        by_titles[tuple(part.titles)].append(part)
    for titles, own in by_titles.items():
        is_absent = marks.tags_of(np.concatenate([part.marks() for part in own])) == marks.ABSENT
        for row, absent in zip((row for part in own for row in part.table.rows), is_absent.tolist()):
            yield row.image, itertools.compress(titles, absent)


def lacking_in(parts: Sequence[Part]) -> dict[str, Cells]:
    """The tags that each image is said to lack, where its table can say no. Of any other, it says nothing."""
    task, lacking = TaskKind.MULTI_LABEL, defaultdict[str, list[str]](list)
    for image, names in _lacking_by_marks([part for part in parts if part.is_marked(task)]):
        lacking[image] += names
    for part in parts:
        presence = None if part.is_marked(task) else negations.presence_in(part.table, part.columns[0])
        if presence is not None:
            for row, names, mark in zip(part.table.rows, _names_by_row(part, task), presence):
                lacking[row.image] += names if mark == marks.ABSENT else ()
    return {image: tuple(names) for image, names in lacking.items()}
