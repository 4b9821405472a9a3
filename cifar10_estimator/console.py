"""Shows the package's log on standard error, around at most one line that redraws itself."""

import logging
import os
import shutil
import sys
import time

PLAIN_INTERVAL_SECS = 10.0
TERMINAL_INTERVAL_SECS = 0.2
_CLEAR = "\r\x1b[K"
_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}

logger = logging.getLogger(__name__)

_originals: dict[str, str] = {}


def show_as(copy: os.PathLike[str], original: str) -> None:
    """Messages will name the bucket path that the user gave, and not our copy of it."""
    _originals.update(dict.fromkeys([os.path.realpath(copy), os.fspath(copy)], original))


def shown(text: object) -> str:
    text = str(text)
    for copy, original in list(_originals.items()):
        text = text.replace(copy, original)
    return text


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = _PREFIXES.get(record.levelno, "") + shown(record.getMessage())
        try:
            if getattr(record, "redraws", False):
                sys.stderr.write(_CLEAR + text[: shutil.get_terminal_size().columns - 1])
            else:
                sys.stderr.write(f"{_CLEAR if sys.stderr.isatty() else ''}{text}\n")
            sys.stderr.flush()
        except OSError as error:  # the pipe's reader, or the terminal, has gone
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # so that saving can go on unheard
            raise BrokenPipeError from error


def show_log() -> None:
    """Leaves alone a level or a handler that the calling program has already given to the package's logger."""
    package = logging.getLogger(__package__)
    package.setLevel(package.level or logging.INFO)
    if not package.handlers:
        package.addHandler(_StandardError())
        package.propagate = False  # TensorFlow may give the root logger a handler, which would repeat each line


class StatusLine:
    """Redraws in place on a terminal; anywhere else it is an occasional plain line."""

    def __init__(self, quiet_at_first: bool = False) -> None:
        self._shown_at = time.monotonic() if quiet_at_first else -float("inf")

    def due(self) -> bool:
        interval = TERMINAL_INTERVAL_SECS if sys.stderr.isatty() else PLAIN_INTERVAL_SECS
        return time.monotonic() - self._shown_at >= interval

    def show(self, text: str, last: bool = False) -> None:
        if last or self.due():
            self._shown_at = time.monotonic()
            logger.info(text, extra={"redraws": not last and sys.stderr.isatty()})
