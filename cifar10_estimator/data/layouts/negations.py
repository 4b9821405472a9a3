"""A column that says whether a row's label applies, as `Confidence` does in Open Images."""

import re

import numpy as np

from cifar10_estimator.data import marks
from cifar10_estimator.data.labels import is_number
from cifar10_estimator.data.layouts.table import SIZE_HEADERS, Table
from cifar10_estimator.errors import UserError

_AFFIRMING = re.compile(r"(is|label)?(confidence|present|presence|exists|applies|contains|correct)")
_DENYING = re.compile(r"(is|label)?(absent|absence|negated|negation|negative|not|notpresent|rejected|wrong|incorrect)")


def _by_confidence(table: Table, column: int) -> np.ndarray | None:
    """Of shares from 0 to 1, only 0 says no."""
    if not all(is_number(value) and 0 <= float(value.replace(",", ".")) <= 1 for value in table.values(column) - {""}):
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


def refuse_unexplained(table: Table, label_column: int) -> None:
    """Where an image has a row for each label, any other yes or no is about that label. One about a box is not."""
    if any(table.has_header(column, SIZE_HEADERS) for column in table.others):
        return
    for column in table.others:
        if column == label_column or not table.is_yes_or_no(column):
            continue
        firsts: dict[str, tuple[str, bool]] = {}
        for row, mark in zip(table.rows, table.marks(column)):
            label, says_yes = firsts.setdefault(row.image, (row.line.cell(label_column), mark == 1))
            if label != row.line.cell(label_column) and says_yes != (mark == 1):
                raise UserError(
                    f"The column {table.title(column)} of {table.origin} may say whether each row's label applies; "
                    "head it `present` if it does, or remove it."
                )
