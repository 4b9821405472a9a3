"""Settings whose values have a form of their own."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from cifar10_estimator.config.fields import arrays_refused
from cifar10_estimator.config.references import parse_reference
from cifar10_estimator.errors import UserError

BALANCED = "balanced"
NO_GROUPS, IN_NAME = "none", "name:"  # of --group-column
Points = list[tuple[float, float]]


def _numbers(text: str) -> list[float]:
    """Empty unless all are finite numbers."""
    try:
        numbers = [float(item) for item in re.findall(r"[^\s,:\[\]()]+", text)]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def name_or_code(names: Mapping[str, object]) -> Callable[[str, Any], str]:
    def parse(label: str, value: Any) -> str:
        if not isinstance(value, str) or ":" in value:
            return parse_reference(label, value)
        if (word := value.strip().lower().replace("-", "_")) not in names:
            raise UserError(f"{label}={value} is not known; choose from {', '.join(names)}, or write my_module:name.")
        return word

    return parse


def parse_texts(label: str, value: Any) -> tuple[str, ...]:
    """Of a flag that may be repeated. Each may hold spaces and commas."""
    values = value if isinstance(value, list | tuple) else [value]
    if any(getattr(each, "shape", ()) for each in values):
        raise arrays_refused(label, value)
    return tuple(str(each) for each in values if str(each))


def parse_label_sources(label: str, value: Any) -> tuple[str, ...]:
    """A table that is not found from here is looked for in the data's folder."""
    paths = map(os.path.expanduser, parse_texts(label, value))
    return tuple(os.path.abspath(path) if os.path.isfile(path) else path for path in paths)


def parse_groups(label: str, value: Any) -> str:
    text = "" if value is None else str(value)
    if text.lower() == NO_GROUPS:
        return NO_GROUPS
    if text.startswith(IN_NAME):
        fix = f"give a part's number from 1 on, as in {IN_NAME}1, or a regular expression"
        if not (part := text.removeprefix(IN_NAME)).strip("0"):
            raise UserError(f"{label}={text} names no part; {fix}.")
        try:
            re.compile(part)
        except re.error as error:
            raise UserError(f"{label}={text} is not valid ({error}); {fix}.") from None
    return text


def parse_range(label: str, value: Any) -> tuple[float, ...]:
    ends = _numbers(str(value))
    if value not in ("", (), []) and not (len(ends) == 2 and ends[0] < ends[1]):
        raise UserError(f"{label}={value} is not valid; give the values for black and white, such as 0,4095.")
    return tuple(ends)


def parse_model(label: str, value: Any) -> str:
    if isinstance(value, str | os.PathLike | int | float):
        return value if isinstance(value, str) else str(value)
    if not hasattr(value, "__qualname__"):
        raise UserError(
            f"model= takes a class or a function, not a {type(value).__name__} itself; pass what builds it, or save "
            "a Keras model and pass its file's name."
        )
    return parse_reference(label, value)


def points_of(schedule: str) -> Points:
    """Of STEP:VALUE,STEP:VALUE,... Empty for any other text."""
    numbers = _numbers(schedule) if re.fullmatch(r"[^:,]+:[^:,]+(,[^:,]+:[^:,]+)*", schedule) else []
    return list(zip(numbers[::2], numbers[1::2])) if len(numbers) == 2 * schedule.count(":") else []


def parse_scale(label: str, value: Any) -> float | str:
    if callable(value) or (isinstance(value, str) and re.search(r":[^\W\d]|:<", value) and not value[0].isdigit()):
        return parse_reference(label, value)
    if ":" not in str(value) and len(numbers := _numbers(str(value))) == 1:
        return numbers[0]
    steps = [step for step, _ in points_of(str(value))]
    if not steps or steps != sorted(set(steps)):
        raise UserError(
            f"{label}={value} is not valid; give a number such as 0.5, rising steps with their factors such as "
            "0:1,5000:0.1, or my_module:name."
        )
    return str(value)


def parse_class_weights(label: str, value: Any) -> str:
    text = (
        ",".join(map(str, value)) if not isinstance(value, str | Mapping) and hasattr(value, "__iter__") else str(value)
    )
    if text.lower() in ("", "none", BALANCED):
        return BALANCED if text.lower() == BALANCED else ""
    weights = [] if ":" in text else _numbers(text)
    if not weights or min(weights) < 0 or not max(weights):
        raise UserError(f"{label}={value} is not valid; give balanced, or a weight for each class such as 1,2.5,1.")
    return ",".join(map(str, weights))
