"""Errors that the command line prints as one line."""

import contextlib
import difflib
import errno
import importlib
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any


class UserError(Exception):
    """A fault in the input. The message names the cause and the fix."""


class Interrupted(BaseException):
    """A signal, or an output that was closed, ended the run."""

    def __init__(self, signal_number: int, message: str = "Interrupted.") -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def did_you_mean(name: str, valid: Iterable[str], otherwise: str, spell: Callable[[str], str] = str) -> str:
    """The end of a message: a valid name that is close, or the advice `otherwise`."""
    spellings = {each.casefold(): each for each in valid}
    close = difflib.get_close_matches(name.casefold(), spellings, n=1, cutoff=0.75)
    return f"did you mean {spell(spellings[close[0]])}?" if close else f"{otherwise}."


def listed(names: Sequence[object], most: int = 5) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def in_a_row(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def plural(count: int, noun: str, several: str = "") -> str:
    """The noun as it goes with that count. Give `several` unless that only adds an s."""
    return noun if count == 1 else several or f"{noun}s"


def counted(count: int, noun: str, several: str = "") -> str:
    return f"{count:,} {plural(count, noun, several)}"


def explained(error: OSError) -> str:
    place = f" for {error.filename}" if error.filename else ""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "free some space, and run the command again" if is_full else "check the path and its permissions"
    return f"{error.strerror or error}{place}; {fix}."


def first_line(error: BaseException) -> str:
    """Of its cause, where Keras has put that in bold below the name of each layer that it came through."""
    lines = str(getattr(error, "message", error)).rpartition("\x1b[1m")[2].partition("\x1b[0m")[0].strip().splitlines()
    return lines[0] if lines else type(error).__name__


def where_raised(error: BaseException) -> str:
    """The last line of the user's own code that the error came through."""
    not_theirs = str(Path(__file__).parent), sysconfig.get_path("stdlib"), "<"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(not_theirs) and "site-packages" not in frame.filename
    ]
    return f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""


@contextlib.contextmanager
def as_users_fault(what: str, fix: str) -> Iterator[None]:
    """Around the user's own code: any exception becomes one line, which says where it was raised."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{what}{where_raised(error)} ({type(error).__name__}: {first_line(error)}); {fix}.") from None


def import_extra(module: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"{feature} needs {module}; in the checkout, run: pip install '.[{extra}]'") from None
