"""Labels as the text that people give. label_kinds.py turns them into arrays."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from cifar10_estimator.errors import did_you_mean, listed

logger = logging.getLogger(__name__)

Cells = tuple[str, ...]  # what a source says of one example: its class, its tags, or a number for each column

MOST_CLASSES = 100_000
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)


def plain(text: str) -> str:
    """Spreadsheets pad cells, and write whole numbers as 3.0. macOS stores accents decomposed."""
    text = unicodedata.normalize("NFC", text).strip()
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def spelling(name: str) -> str:
    """What names are matched by. Spreadsheets drop leading zeros, so a folder or a file 00007 is a table's 7."""
    return name.lstrip("0") or "0" if name.isdecimal() else name.casefold()


def likeness(name: str) -> str:
    """Names that share it differ only by case, spaces or a last stop or comma. They are one class, spelt twice."""
    if is_number(name):
        return name
    return "".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".,;")


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def sorted_classes(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names), key=lambda name: name.zfill(20) if name.isdecimal() else name))


def excluded(given: Sequence[str], names: Collection[str]) -> set[str]:
    """Of --exclude-labels."""
    found = set[str]()
    for each in given:
        if each in names:  # a name may hold commas, and a folder's may end in a space
            found.add(each)
        elif plain(each) in names:
            found.add(plain(each))
        else:
            found.update(map(plain, each.split(",")))
    return found - {""}


def warn_of_absent(left_out: Collection[str], names: Collection[str]) -> None:
    for name in sorted(set(left_out).difference(names)):
        advice = did_you_mean(name, names, f"its labels are {listed(sorted(names), 12)}")
        logger.warning(f"--exclude-labels names {name!r}, which is no label of the data; {advice}")


def class_numbers(own: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Where each class is among `others`, or -1. Classes that are only numbered agree with as many named ones."""
    is_numbered, are_others = (all(name.isdecimal() for name in names) for names in (own, others))
    agree = len(own) == len(others) and is_numbered != are_others and not set(own) & set(others)
    if agree or tuple(own) == tuple(others):  # ImageNet has two classes of one name
        return np.arange(len(own), dtype=np.int32)
    numbers = {name: number for number, name in enumerate(others)}
    return np.array([numbers.get(name, -1) for name in own], np.int32)
