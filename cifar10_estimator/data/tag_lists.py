"""Cells that hold several tags."""

import ast
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from cifar10_estimator.data.labels import Cells, plain

_SEPARATORS = "|;,"
_LONGEST_PARSED = 100_000  # characters


def names_in(value: Any) -> list[str]:
    """Of a name, of a list of them, or of one of Label Studio's answers, such as {"choices": ["a", "b"]}."""
    if isinstance(value, list | tuple):
        return [name for item in value for name in names_in(item)]
    if not isinstance(value, dict):
        return [] if value is None else [str(value)]
    if isinstance(paths := value.get("taxonomy"), list):
        return [name for path in paths for name in names_in(path)[-1:]]
    for key, answer in value.items():
        if str(key).endswith(("choices", "labels")) or key in ("label", "name", "rating", "number"):
            return names_in(answer)
    return [json.dumps(value, default=str)]  # no name, which `is_record` tells


def is_record(name: str) -> bool:
    return name.startswith(("{'", '{"', "[{"))


def listed_in(cell: str) -> Cells | None:
    """The names in a cell that is written as JSON or Python writes a list. None for any other cell."""
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}") or len(cell) > _LONGEST_PARSED:
        return None
    if re.fullmatch(r"\[('[^']*'\s+)+'[^']*'\]", cell):  # NumPy writes no commas
        return tuple(map(plain, re.findall(r"'([^']*)'", cell)))
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(cell)
            return tuple(dict.fromkeys(map(plain, names_in(sorted(value) if isinstance(value, set) else value))))
    return None


def tag_splitter(texts: Collection[str]) -> Callable[[str], Cells]:
    """For a column of such cells as `a|b`, `a b` or `['a', 'b']`. Spaces part tags only where nothing else does."""
    lists = {text: names for text in texts if (names := listed_in(text)) is not None}
    others = [text for text in texts if text and text not in lists]
    are_bracketed = all(text[0] + text[-1] in ("[]", "()") for text in others)
    separator = next((each for each in _SEPARATORS if any(each in text for text in others)), None)

    def split(text: str) -> Cells:
        if text in lists:
            parts = list(lists[text])
        elif are_bracketed:
            parts = text[1:-1].split(separator)
        elif lists:  # a single tag needs no list
            parts = [text]
        else:
            parts = text.split(separator)
        return tuple(dict.fromkeys(filter(None, map(plain, parts))))

    return split
