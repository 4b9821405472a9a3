"""The command line as people type it, and as TensorFlow 1's flags took it. Nothing here imports TensorFlow."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.cli.help import help_text
from cifar10_estimator.config.choices import Execution
from cifar10_estimator.config.fields import BOOLEAN_WORDS, Field, flag_name, is_switch, option, parse_field
from cifar10_estimator.config.parsing import ALIASES
from cifar10_estimator.config.schema import FIELDS
from cifar10_estimator.errors import UserError, did_you_mean
from cifar10_estimator.files import read_text

_MOST_NESTED_FLAGFILES = 10


@dataclass(frozen=True)
class Parsed:
    options: dict[str, Any]  # the command's own flags, typed, with defaults
    settings: dict[str, Any]  # the Config's, only those given, as text or a list of it
    rest: list[str]


def _flagfile_words(path: str) -> list[str]:
    if not os.path.isfile(path := os.path.expanduser(path)):
        raise UserError(f"--flagfile={path} does not exist; correct the path.")
    words = []
    for line in map(str.strip, read_text(Path(path)).splitlines()):
        if line and not line.startswith(("#", "//")):
            lexer = shlex.shlex(line.removesuffix("\\").split(" #")[0], posix=True)
            lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""  # patterns hold backslashes
            try:
                parts = list(lexer)
            except ValueError:
                parts = [line]
            # absl's own files put one flag on a line, and a space there belongs to the value.
            is_one_flag = "=" in parts[0] and not any(part.startswith("--") for part in parts[1:])
            words += [" ".join(parts)] if is_one_flag else parts
    return words


def _without_flagfiles(words: Sequence[str], depth: int = 0) -> Iterator[str]:
    if depth > _MOST_NESTED_FLAGFILES:
        raise UserError("The --flagfile includes itself; remove that line.")
    remaining = iter(words)
    for word in remaining:
        name, equals, path = word.lstrip("-").partition("=")
        if word.startswith("-") and name in ("flagfile", "flag-file", "flag_file"):
            yield from _without_flagfiles(_flagfile_words(path if equals else next(remaining, "")), depth + 1)
        else:
            yield word


def _values_and_rest(words: list[str], fields: dict[str, Field]) -> tuple[dict[str, list[str]], list[str]]:
    """Each field's values in the order given, and the words that are not flags."""
    values: dict[str, list[str]] = {name: [] for name in fields}
    rest: list[str] = []
    while words:
        word = words.pop(0)
        if word == "--":
            return values, rest + words
        if not word.startswith("-") or word == "-":
            rest.append(word)
            continue
        typed, equals, value = word.lstrip("-").partition("=")
        name = typed.replace("-", "_")
        negated = name.removeprefix("no").removeprefix("_")
        if name not in fields and not equals and negated in fields and is_switch(fields[negated]):
            name, value = negated, "false"
        elif name not in fields:
            raise UserError(f"There is no flag --{typed}; {did_you_mean(name, fields, 'see --help', flag_name)}")
        elif not equals and is_switch(fields[name]):
            value = words.pop(0) if words and words[0].lower() in BOOLEAN_WORDS | {Execution.FUNCTION} else "true"
        elif not equals:
            if not words or words[0].startswith("--"):
                raise UserError(f"--{typed} needs a value; write {flag_name(name)}=VALUE.")
            value = words.pop(0)
        values[name].append(value)
    return values, rest


def parse(
    words: Sequence[str], usage: str, options: Sequence[Field] = (), settings: Iterable[str] = (), rest: bool = False
) -> Parsed:
    """`settings` names the Config fields that the command takes. `rest` allows words that are not flags."""
    own = {field.name: field for field in options}
    shared = {name: FIELDS[name] for name in settings}
    if text := help_text(words, usage, options, shared):
        print(text)
        raise SystemExit(0)
    fields = {alias: shared[name] for alias, name in ALIASES.items() if name in shared} | shared | own
    if "is_cpu_ps" in fields:
        fields["is_cpu_ps"] = option("is_cpu_ps", bool, True, "")
    repeats, extra = _values_and_rest(list(_without_flagfiles(words)), fields)
    if extra and not rest:
        raise UserError(f"{extra[0]!r} is not a flag; write flags as --name=value, or see --help.")
    given = {n: each if fields[n].metadata.get("repeatable") else each[-1] for n, each in repeats.items() if each}
    for name, field in own.items():
        if field.metadata.get("required") and not given.get(name):
            raise UserError(f"{flag_name(name)} is missing; add it, or see --help.")
        if any(map(is_bucket, repeats[name])) and not field.metadata.get("takes_bucket"):
            raise UserError(f"{flag_name(name)} takes no bucket path; give a local one, and copy the files.")
    typed: dict[str, Any] = {}
    for name, field in own.items():
        if field.metadata.get("repeatable"):
            typed[name] = repeats[name]
        else:
            typed[name] = parse_field(field, given[name]) if name in given else field.default
    return Parsed(typed, {name: value for name, value in given.items() if name not in own}, extra)
