"""Classes that look like numbers, or like combinations of tags."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from cifar10_estimator.config.choices import AUTO, TaskKind
from cifar10_estimator.data.labels import is_number
from cifar10_estimator.data.tag_lists import tag_splitter
from cifar10_estimator.errors import listed

logger = logging.getLogger(__name__)

_LEAST_NUMBERS = 10  # fewer are as likely to be classes


def other_task(names: Collection[str]) -> str:
    """The task that these classes suggest, if they look like numbers, or like combinations of fewer tags."""
    if len(names) >= _LEAST_NUMBERS and all(map(is_number, names)):
        numbers = [float(name.replace(",", ".")) for name in names]
        are_counted = all(map(float.is_integer, numbers)) and min(numbers) in (0, 1) and max(numbers) <= len(numbers)
        return "" if are_counted else TaskKind.REGRESSION
    combinations = list(map(tag_splitter(names), names))
    uses = Counter(tag for tags in combinations for tag in tags)
    are_tags = len(uses) < len(names) and len(set(map(len, combinations))) > 1
    return TaskKind.MULTI_LABEL if are_tags else ""


def advice_on(names: Sequence[str]) -> str:
    """Empty if they look like classes."""
    if not (task := other_task(names)):
        return ""
    what = "numbers" if task == TaskKind.REGRESSION else "combinations of tags"
    return f"the {len(names):,} classes ({listed(list(map(repr, names)), 3)}) look like {what}; add --task={task}"


def warn_of_other_task(asked_for: str, taken: str, names: Sequence[str]) -> None:
    if asked_for == AUTO and taken == TaskKind.SINGLE_LABEL and (advice := advice_on(names)):
        logger.warning(f"{advice}, or --task=single_label if they are classes.")
