"""Shows the package's log on standard error, around at most one line that redraws itself."""

import logging
import os
import shutil
import sys
import threading
from typing import Any

from tqdm import tqdm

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


class _LogAsFile:
    """What tqdm draws goes through the log, so that whoever silences the log silences the bars."""

    encoding = "utf-8"

    def write(self, text: str) -> None:
        if sys.stderr.isatty():
            logger.info(text.strip(), extra={"redraws": True})
        elif text.strip():
            logger.info(text.strip())

    def flush(self) -> None:
        pass


class ProgressBar(tqdm):
    """A bar on a terminal, and an occasional plain line anywhere else. Work that ends soon shows nothing."""

    monitor_interval = 0  # no thread of its own

    def __init__(self, description: str, total: int | None, unit: str = " images", **options: Any) -> None:
        is_terminal = sys.stderr.isatty()
        interval = TERMINAL_INTERVAL_SECS if is_terminal else PLAIN_INTERVAL_SECS
        width: int | None = None
        if is_terminal:
            width = shutil.get_terminal_size().columns - 1
        elif "bar_format" not in options:
            width = 0  # tqdm then gives its figures alone, whatever the format
        usual = {"delay": interval, "mininterval": interval, "miniters": 1, "ncols": width, "leave": False}
        super().__init__(desc=description, total=total, unit=unit, file=_LogAsFile(), position=0, **usual | options)


ProgressBar.set_lock(threading.RLock())  # tqdm's own is a semaphore, which a task that exits abruptly would leak
