"""Users' code in the settings: a module:name, or from Python the object itself."""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, Self

from cifar10_estimator.errors import UserError, as_users_fault

_importing: list[str] = []
_named: set[str] = set()  # all that the user has named in this process


class Reference(str):
    """An object's module:name, which is what config.json stores, with the object itself for this process."""

    target: Any

    @classmethod
    def to(cls, target: object) -> Self:
        named: Any = target if hasattr(target, "__qualname__") else type(target)
        script = getattr(sys.modules["__main__"], "__file__", "") if named.__module__ == "__main__" else ""
        module = os.path.abspath(script) if script.endswith(".py") else named.__module__
        reference = cls(f"{module}:{named.__qualname__}")
        reference.target = target
        return reference

    def __deepcopy__(self, memo: object) -> Self:
        return self


def parse_reference(label: str, value: Any) -> str:
    if not isinstance(value, str):
        if isinstance(value, int | float | list | tuple | dict | os.PathLike):
            raise UserError(f"{label}={value} names no code; write it as my_module:name.")
        return Reference.to(value)
    if value and not re.fullmatch(r".+:[^\W\d][\w.<>]*|.+:<\w+>", value):
        raise UserError(f"{label}={value} names no code; write it as my_module:name or path/to/file.py:name.")
    return value


def parse_references(label: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and not isinstance(value, Reference):
        value = [item.strip(" '\"") for item in value.strip("[]()").split(",")]
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(parse_reference(label, item) for item in items if item != "")


@contextmanager
def _import_of(module: str) -> Iterator[None]:
    _importing.append(module)
    try:
        yield
    finally:
        _importing.pop()


def refuse_while_importing(model: str) -> None:
    """A script that defines a model may also train it, which must not happen when `evaluate` imports the script."""
    if _importing and isinstance(model, Reference):
        raise UserError(
            f'{_importing[-1]} starts a run when it is imported; put that under `if __name__ == "__main__"`.'
        )


def _import(module: str) -> Any:
    path = Path(module).expanduser().resolve() if module.endswith(".py") else None
    if path and not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    folder, name = (str(path.parent), path.stem) if path else (os.getcwd(), module)
    if path and Path(getattr(sys.modules["__main__"], "__file__", "")).resolve() == path:
        return sys.modules["__main__"]
    if folder not in sys.path:
        sys.path.append(folder)
    with _import_of(module):
        found = importlib.import_module(name)
    if path and Path(found.__file__ or "").resolve() != path:
        raise ImportError(f"another module is already called {name}, so {path.name} needs another name")
    return found


def was_named(reference: str) -> bool:
    return reference in _named


def load(reference: str, flag: str) -> Any:
    """Call it only with what the user has named, and never with what a stored job says."""
    _named.add(reference)
    if isinstance(reference, Reference):
        return reference.target
    module, _, name = reference.rpartition(":")
    if "<" in name or (module == "__main__" and not hasattr(sys.modules[module], name.partition(".")[0])):
        raise UserError(
            f"{flag}={reference} was defined inside a function or a notebook, so it cannot be imported; move it to a "
            "file and name that, or from Python give the object itself."
        )
    with as_users_fault(f"{flag}={reference} cannot be loaded", "correct it, run from its folder, or set PYTHONPATH"):
        return reduce(getattr, name.split("."), _import(module))


def instance(reference: str, flag: str, kind: type, *arguments: Any) -> Any:
    """The object that is named or, if that is a subclass of `kind`, a new one of it."""
    found = load(reference, flag)
    if not (isinstance(found, type) and kind in found.__mro__):
        return found
    with as_users_fault(f"{flag}={reference} cannot be made", "correct it, or name an instance of it"):
        return found(*arguments)
