"""How a setting is declared, and how text becomes its value."""

import dataclasses
import enum
import math
import os
import re
import typing
from typing import Any

from cifar10_estimator.config.choices import AUTO
from cifar10_estimator.errors import UserError

Field = dataclasses.Field[Any]

_TRUE, _FALSE = {"true", "t", "yes", "y", "on", "1"}, {"false", "f", "no", "n", "off", "0"}
BOOLEAN_WORDS = _TRUE | _FALSE


class Trait(enum.Flag):
    """What the pipeline must know of a setting besides its value. `settings_with` lists those that have one."""

    DEFINES_JOB = enum.auto()  # a checkpoint means nothing under another value
    PER_WORKER = enum.auto()  # may differ between the workers of a cluster
    PATH = enum.auto()
    OF_MACHINE = enum.auto()  # goes back to its default when a trained job is opened
    FOR_INFERENCE = enum.auto()  # a flag of evaluate, predict and export too
    NEEDS_LABELS = enum.auto()  # a GAN has no use for it
    MAY_BE_CODE = enum.auto()  # it takes my_module:name
    DERIVED = enum.auto()  # worked out from the others, and so no flag
    SAVING_PACE = enum.auto()  # when checkpoints are written and evaluated


def setting(default: Any, help_text: str, traits: Trait | None = None, compare: bool = True, **metadata: Any) -> Any:
    """A dataclass field.

    Its limits are `choices`, `least`, `above`, `below`, `most` and `regex`. A field that is unset by default may
    name a `twin`: the same quantity in another unit. `parse` takes the flag's name and the value, in place of the
    type's parser. A `repeatable` flag gives a list of all its values.
    """
    metadata = {"help": help_text, "traits": traits or Trait(0), **metadata}
    return dataclasses.field(default=default, compare=compare, metadata=metadata)


def option(name: str, kind: Any, default: Any, purpose: str, **limits: Any) -> Field:
    """A flag of one command. It may be `required`, `repeatable` to get a list of all its values, or `takes_bucket`."""
    field = setting(default, purpose, **limits)
    field.name, field.type = name, kind
    return field


def is_switch(field: Field) -> bool:
    """Whether the flag may stand with no value."""
    return field.type in (bool, bool | None) or "true" in choices_of(field)


def choices_of(field: Field) -> list[str]:
    """`or_auto` adds the choice that leaves it to the pipeline."""
    choices = [str(choice) for choice in field.metadata.get("choices", ())]
    return [AUTO, *choices] if field.metadata.get("or_auto") else choices


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_boolean(label: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in BOOLEAN_WORDS:
        raise UserError(f"{label}={value} is not a boolean; write true or false.")
    return word in _TRUE


def _parse_number(label: str, kind: type, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        example = "a whole number such as 8" if kind is int else "a number such as 0.5"
        raise UserError(f"{label}={value} is not valid; give {example}.")
    return kind(number)


def checked_regex(text: str, described: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise UserError(f"{described} is not a regular expression ({error}); correct it.") from None
    return text


def arrays_refused(label: str, value: Any) -> UserError:
    return UserError(
        f"{label} takes text or a path, not a {type(value).__name__}; give arrays to `train`, as images= and labels=."
    )


def _parse_scalar(label: str, kind: type, field: Field, value: Any) -> Any:
    limits = field.metadata
    if kind is bool:
        return parse_boolean(label, value)
    if kind is not str:
        number = _parse_number(label, kind, value)
        for key, words, holds in (
            ("least", "at least", number.__ge__),
            ("above", "above", number.__gt__),
            ("below", "below", number.__lt__),
            ("most", "at most", number.__le__),
        ):
            if key in limits and not holds(limits[key]):
                raise UserError(f"{label}={value} is out of range; it must be {words} {limits[key]}.")
        return number
    if not isinstance(value, str | os.PathLike) and hasattr(value, "__len__") and "choices" not in limits:
        raise arrays_refused(label, value)
    text = str(value)
    if "choices" in limits:
        choices = {choice.lower(): choice for choice in choices_of(field)}
        word = text.strip().lower().replace("-", "_")
        if "true" in choices and word in BOOLEAN_WORDS:
            word = str(word in _TRUE).lower()
        if word not in choices:
            raise UserError(f"{label}={text} is not known; choose from {', '.join(choices.values())}.")
        return choices[word]
    return checked_regex(text, f"{label}={text}") if limits.get("regex") else text


def parse_field(field: Field, value: Any, label: str = "") -> Any:
    """Turns text, or a Python or JSON value, into the field's type and checks its limits."""
    label = label or flag_name(field.name)
    kind: Any = field.type
    if type(None) in typing.get_args(kind):
        if value is None or str(value).lower() in ("none", AUTO):
            return None
        kind = typing.get_args(kind)[0]
    if value is None:
        raise UserError(f"{label} cannot be empty; give it a value or leave it out.")
    if "parse" in field.metadata:
        return field.metadata["parse"](label, value)
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else re.findall(r"[^\s,\[\]()]+", str(value))
        return tuple(_parse_scalar(label, typing.get_args(kind)[0], field, item) for item in items)
    return _parse_scalar(label, kind, field, value)
