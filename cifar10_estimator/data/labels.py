"""Labels as arrays, and as the text that people give and read.

A class is its number: int32 [examples]. Tags are uint8 [examples, tags], and numbers float32 [examples, columns].
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.errors import UserError, did_you_mean, listed

Cells = tuple[str, ...]  # what a source says of one example: its class, its tags, or a number for each column

MOST_CLASSES = 100_000
NAMED: dict[str, str] = {TaskKind.SINGLE_LABEL: "classes", TaskKind.MULTI_LABEL: "tags", TaskKind.REGRESSION: "numbers"}
_MOST_TAG_CELLS, _LARGEST_NUMBER = 2**31, 1e30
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
        parts = (part.strip().strip("'\"" * are_lists) for part in (text[1:-1] if are_lists else text).split(separator))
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


def excluded(given: Sequence[str], names: Collection[str], must_exist: bool) -> set[str]:
    """Of --exclude-labels."""
    found = {plain(part) for each in given for part in ([each] if plain(each) in names else each.split(","))} - {""}
    for name in sorted(found.difference(names)) * must_exist:
        advice = did_you_mean(name, names, f"choose from {listed(sorted(names), 12)}")
        raise UserError(f"--exclude-labels names {name!r}, which is no label of the data; {advice}")
    return found


def _numbers(cells: Sequence[Cells], count: int, place: Callable[[int], str]) -> np.ndarray:
    """A comma is the decimal mark only if some number shows that it cannot part thousands."""
    is_decimal = any(re.search(r",(?!\d{3}$)|^-?(0|\d{4,}),", cell) for own in cells for cell in own)
    numbers, other_mark = np.zeros((len(cells), count), np.float32), "." if is_decimal else ","
    for position, own in enumerate(cells):
        values = [float(cell.replace(",", ".")) for cell in own if is_number(cell) and other_mark not in cell]
        if not len(own) == len(values) == count or max(map(abs, values)) > _LARGEST_NUMBER:
            raise UserError(
                f"{place(position)} has the label {', '.join(own)[:60]!r}; write {count} plain "
                f"number{'s' * (count > 1)}, such as 1250{',' if is_decimal else '.'}5."
            )
        numbers[position] = values
    return numbers


def encoded(task: str, cells: Sequence[Cells], names: Sequence[str], place: Callable[[int], str]) -> np.ndarray:
    """`place` names the example at a position."""
    if task == TaskKind.REGRESSION:
        return _numbers(cells, len(names), place)
    numbers = {name: number for number, name in enumerate(names)}
    for position, name in ((n, name) for n, own in enumerate(cells) for name in own if name not in numbers):
        raise UserError(f"{place(position)} has the label {name!r}, which is none of {listed(names)}; correct it.")
    if task == TaskKind.SINGLE_LABEL:
        return np.array([numbers[name] for (name,) in cells], np.int32)
    if len(cells) * len(names) > _MOST_TAG_CELLS:
        raise UserError(f"{len(cells):,} images times {len(names):,} tags is above {_MOST_TAG_CELLS:,}; use fewer.")
    tags = np.zeros((len(cells), len(names)), np.uint8)
    for position, own in enumerate(cells):
        tags[position, [numbers[name] for name in own]] = 1
    return tags


def counted(task: str, names: Sequence[str]) -> str:
    return f"{len(names):,} {NAMED[task] if len(names) != 1 else re.sub('e?s$', '', NAMED[task])}"


def check_count(task: str, names: Sequence[str], source: object, fix: str) -> None:
    least = 1 + (task == TaskKind.SINGLE_LABEL)
    if not least <= len(names) <= MOST_CLASSES:
        raise UserError(f"{source} has {counted(task, names)}, and from {least} to {MOST_CLASSES:,} are needed; {fix}.")


def texts(labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Each example's label in words."""
    words = np.array(names, object)
    if labels.ndim == 1:
        return words[labels]
    are_tags = labels.dtype.kind != "f"
    return np.array(["|".join(words[row > 0] if are_tags else (f"{x:.6g}" for x in row)) for row in labels], object)


def strata(labels: np.ndarray) -> np.ndarray:
    """What a draw spreads over the subsets: the classes, if there are any."""
    return labels if labels.ndim == 1 else np.zeros(len(labels), np.int32)


def occurring(labels: np.ndarray, count: int) -> np.ndarray:
    """Which of `count` classes, tags or columns any example has."""
    if labels.ndim == 1:
        return np.isin(np.arange(count), labels)
    return np.ones(count, bool) if labels.dtype.kind == "f" else labels.max(0, initial=0) > 0


def renumbered(labels: np.ndarray, numbers: np.ndarray, count: int) -> np.ndarray:
    """`numbers` are the new places among `count`, or -1."""
    if labels.ndim == 1:
        return numbers[labels]
    moved = np.zeros((len(labels), count), labels.dtype)
    moved[:, numbers[numbers >= 0]] = labels[:, numbers >= 0]
    return moved


def scales_of(labels: np.ndarray) -> tuple[tuple[float, float], ...]:
    """Each column's mean and deviation, if the labels are numbers."""
    columns = labels.T.astype(np.float64) if labels.dtype.kind == "f" else ()
    return tuple((float(column.mean()), float(column.std()) or 1.0) for column in columns)
