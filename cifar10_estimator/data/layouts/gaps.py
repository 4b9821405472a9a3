"""Words in a column of labels that stand for no label."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from cifar10_estimator.data import labels
from cifar10_estimator.data.layouts.table import Table
from cifar10_estimator.errors import UserError

_ALWAYS = {"n/a", "#n/a", "?"}
WORDS_FOR_A_GAP = _ALWAYS | {"na", "nan", "null"}  # those are also North America, sodium and a bread


def _is_a_gap(name: str, counts: Counter[str], tables: Sequence[Table]) -> bool | None:
    """None if it could as well be a class."""
    others = [other for other in counts if other.lower() not in WORDS_FOR_A_GAP]
    if name.lower() in _ALWAYS or all(map(labels.is_number, others)):
        return True
    is_a_folder = any(name in row.image.split("/")[:-1] for table in tables for row in table.rows)
    if is_a_folder or name == "Na" or all(len(each) == 2 for each in (name, *others)):
        return False
    if 2 * counts[name] < median(counts[other] for other in others):
        return True
    are_codes = all(each.isupper() and len(each) > 1 for each in (name, *others))  # such as NA, EMEA and LATAM
    return False if are_codes else None


def gaps_among(counts: Counter[str], tables: Sequence[Table], checks: bool) -> set[str]:
    """`counts` are of the rows that have each name. `checks` refuses one that cannot be told."""
    verdicts = {name: _is_a_gap(name, counts, tables) for name in counts if name.lower() in WORDS_FOR_A_GAP}
    for name, verdict in verdicts.items():
        if checks and verdict is None and name not in labels.excluded(tables[0].settings.exclude_labels, counts):
            raise UserError(
                f"{counts[name]:,} lines of {tables[0].origin} have {name}, which may be a class or no label; "
                f"add --exclude-labels={name} if it is none, or else give that class a longer name."
            )
    return {name for name, verdict in verdicts.items() if verdict}
