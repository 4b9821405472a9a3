"""Cells that say yes or no to one tag or class, or that leave it open."""

import numpy as np

from cifar10_estimator.data.labels import is_number

ABSENT, PRESENT, UNKNOWN = 0, 1, 2  # a tag's values in a label. One that is unknown is neither learnt nor scored

UNSURE = 0.5  # as a mark, which is otherwise 1, 0, -1, or NaN for a blank
_VALUES = {
    **dict.fromkeys(("true", "yes", "y", "present", "positive", "accepted", "correct"), 1.0),
    **dict.fromkeys(("false", "no", "n", "absent", "negative", "rejected", "incorrect"), 0.0),
    "": np.nan,
    **dict.fromkeys(("?", "na", "n/a", "#n/a", "nan", "null", "unsure", "uncertain", "unknown"), UNSURE),
}


def mark_of(cell: str) -> float | None:
    """None unless it is one."""
    cell = cell.strip().replace("\N{MINUS SIGN}", "-")
    if not is_number(cell):
        return _VALUES.get(cell.lower())
    number = float(cell.replace(",", "."))
    return number if number in (-1, 0, 1) else None


def are_marks(numbers: np.ndarray) -> bool:
    return bool((np.isin(numbers, (-1, 0, 1)) | np.isnan(numbers)).all())


def _mark_for_no(marks: np.ndarray) -> int:
    """Where both 0 and -1 occur, -1 says unsure, as in CheXpert, unless it fills most cells."""
    return -1 if (marks == -1).mean() > 0.5 or not (marks == 0).any() else 0


def tags_of(marks: np.ndarray) -> np.ndarray:
    """From [examples, tags]. A blank says no only in a column that has no other way to."""
    is_no = marks == _mark_for_no(marks)
    is_no |= np.isnan(marks) & ~is_no.any(0)
    return np.select([marks == 1, is_no], [PRESENT, ABSENT], UNKNOWN).astype(np.uint8)
