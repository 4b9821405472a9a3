"""Errors that the command line prints as one line."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A fault in the input. The message names the cause and the fix."""


class Interrupted(BaseException):
    """Ctrl-C or SIGTERM ended the run."""

    def __init__(self, signal_number: int, message: str = "Interrupted.") -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def nearest(name: str, valid: Iterable[str]) -> str:
    spellings = {each.casefold(): each for each in valid}
    return spellings[difflib.get_close_matches(name.casefold(), spellings, n=1, cutoff=0)[0]]


def first_line(error: BaseException) -> str:
    lines = str(getattr(error, "message", error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__
