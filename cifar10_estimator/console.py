"""Messages on standard error, around at most one line that redraws itself."""

import shutil
import sys
import time

PLAIN_INTERVAL_SECS = 10.0
TERMINAL_INTERVAL_SECS = 0.2
_CLEAR = "\r\x1b[K"


def say(message: str) -> None:
    sys.stderr.write(f"{_CLEAR if sys.stderr.isatty() else ''}{message}\n")
    sys.stderr.flush()


def warn(message: str) -> None:
    say(f"Warning: {message}")


class StatusLine:
    """Redraws in place on a terminal; anywhere else it is an occasional plain line."""

    def __init__(self, quiet_at_first: bool = False) -> None:
        self._shown_at = time.monotonic() if quiet_at_first else -float("inf")

    def due(self) -> bool:
        interval = TERMINAL_INTERVAL_SECS if sys.stderr.isatty() else PLAIN_INTERVAL_SECS
        return time.monotonic() - self._shown_at >= interval

    def show(self, text: str, last: bool = False) -> None:
        if not (last or self.due()):
            return
        self._shown_at = time.monotonic()
        if last or not sys.stderr.isatty():
            say(text)
        else:
            sys.stderr.write(_CLEAR + text[: shutil.get_terminal_size().columns - 1])
            sys.stderr.flush()
