"""A column that says whether a row's label applies, as `Confidence` does in Open Images."""

import re

import numpy as np

from cifar10_estimator.data import marks
from cifar10_estimator.data.labels import is_number
from cifar10_estimator.data.layouts.lines import Line
from cifar10_estimator.data.layouts.table import SIZE_HEADERS, Table
from cifar10_estimator.errors import UserError

_AFFIRMING = re.compile(r"(is|label)?(confidence|present|presence|exists|applies|contains|correct)")
_DENYING = re.compile(r"(is|label)?(absent|absence|negated|negation|negative|not|notpresent|rejected|wrong|incorrect)")
_OF_ANSWERS = re.compile(r"(is)?(positive|answer)")  # they may be about the label, or be one themselves


def _shares_in(table: Table, column: int) -> list[float]:
    """Its values, if they are all numbers from 0 to 1."""
    values = table.values(column) - {""}
    shares = [float(value.replace(",", ".")) for value in values if is_number(value)]
    return shares if len(shares) == len(values) and all(0 <= share <= 1 for share in shares) else []


def _by_confidence(table: Table, column: int) -> np.ndarray | None:
    """Only 0 says no. What a share below a half says is not for us to guess."""
    shares = _shares_in(table, column)
    if not shares or any(0 < share < 0.5 for share in shares):
        return None
    is_zero = [marks.mark_of(row.line.cell(column)) == 0 for row in table.rows]
    return np.where(is_zero, marks.ABSENT, marks.PRESENT) if any(is_zero) else None


def presence_in(table: Table, label_column: int) -> np.ndarray | None:
    """By row, whether its label is PRESENT, ABSENT or UNKNOWN. None if no column says so."""
    for column in table.others:
        denies = table.has_header(column, _DENYING)
        if column == label_column or not (denies or table.has_header(column, _AFFIRMING)):
            continue
        if not table.is_yes_or_no(column):
            if not denies and (found := _by_confidence(table, column)) is not None:
                return found
        elif denies:
            said = marks.tags_of(table.marks(column)[:, None])[:, 0]
            return np.select([said == marks.PRESENT, said == marks.ABSENT], [marks.ABSENT, marks.PRESENT], said)
        else:
            return marks.tags_of(table.marks(column)[:, None])[:, 0]
    return None


def _varies_with_the_label(table: Table, column: int, label_column: int) -> bool:
    """Within one image."""
    firsts: dict[str, Line] = {}
    for row in table.rows:
        first = firsts.setdefault(row.image, row.line)
        if all(first.cell(each) != row.line.cell(each) for each in (column, label_column)):
            return True
    return False


def _may_say_no(table: Table, column: int) -> bool:
    if table.is_yes_or_no(column):
        return len(table.values(column)) > 1
    return any(share < 0.5 for share in _shares_in(table, column))


def refuse_unexplained(table: Table, label_column: int) -> None:
    """Where an image has a row for each label, any other yes, no or score is about that label, unless it is a box's."""
    has_boxes = any(table.has_header(column, SIZE_HEADERS) for column in table.others)
    for column in table.others:
        if has_boxes or column == label_column or not _may_say_no(table, column):
            continue
        is_an_answer = table.has_header(column, _OF_ANSWERS) and table.is_yes_or_no(column)
        if is_an_answer or _varies_with_the_label(table, column, label_column):
            raise UserError(
                f"The column {table.title(column)} of {table.origin} may say whether each row's label applies; "
                "if it does, head it `present` and write 1 or 0 in it, and otherwise remove it."
            )
