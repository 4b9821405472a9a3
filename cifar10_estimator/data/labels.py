"""Labels as the text that people give. label_kinds.py turns them into arrays."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from cifar10_estimator.config.choices import AUTO, TaskKind
from cifar10_estimator.errors import UserError, did_you_mean, listed

logger = logging.getLogger(__name__)

Cells = tuple[str, ...]  # what a source says of one example: its class, its tags, or a number for each column

MOST_CLASSES = 100_000
_LEAST_NUMBERS = 10  # fewer are as likely to be classes
_TAG_SEPARATORS = "|;,"
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)


def plain(text: str) -> str:
    """Spreadsheets pad cells, and write whole numbers as 3.0. macOS stores accents decomposed."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", text).strip())


def spelling(name: str) -> str:
    """What names are matched by. Spreadsheets drop leading zeros, so a folder or a file 00007 is a table's 7."""
    return name.lstrip("0") or "0" if name.isdecimal() else name.casefold()


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def sorted_classes(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names), key=lambda name: name.zfill(20) if name.isdecimal() else name))


def tag_splitter(texts: Collection[str]) -> Callable[[str], Cells]:
    """For a column of such cells as `a|b`, `a b` or `['a', 'b']`. Spaces part tags only where nothing else does."""
    are_lists = all(text[0] + text[-1] in ("[]", "()") for text in texts if text)
    separator = next((each for each in _TAG_SEPARATORS if any(each in text for text in texts)), None)
    separator = "," if are_lists and (separator or any(re.search("['\"]", text) for text in texts)) else separator

    def split(text: str) -> Cells:
        if are_lists:
            parts = [part.strip().strip("'\"") for part in text[1:-1].split(separator)]
        else:
            parts = [part.strip() for part in text.split(separator)]
        return tuple(dict.fromkeys(map(plain, filter(None, parts))))

    return split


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


def excluded(given: Sequence[str], names: Collection[str], must_exist: bool) -> set[str]:
    """Of --exclude-labels."""
    found = set[str]()
    for each in given:
        is_one_name = plain(each) in names  # a name may hold commas
        found.update([plain(each)] if is_one_name else map(plain, each.split(",")))
    found.discard("")
    if must_exist and (unknown := found.difference(names)):
        advice = did_you_mean(min(unknown), names, f"choose from {listed(sorted(names), 12)}")
        raise UserError(f"--exclude-labels names {min(unknown)!r}, which is no label of the data; {advice}")
    return found


def class_numbers(own: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Where each class is among `others`, or -1. Classes that are only numbered agree with as many named ones."""
    is_numbered, are_others = (all(name.isdecimal() for name in names) for names in (own, others))
    agree = len(own) == len(others) and is_numbered != are_others and not set(own) & set(others)
    if agree or tuple(own) == tuple(others):  # ImageNet has two classes of one name
        return np.arange(len(own), dtype=np.int32)
    numbers = {name: number for number, name in enumerate(others)}
    return np.array([numbers.get(name, -1) for name in own], np.int32)
