"""The time that goes into what a machine does once: downloads, and compiling the kernels. No budget counts it."""

import contextlib
import time
from collections.abc import Iterator

_durations: list[float] = []


def secs() -> float:
    """In this process, so far."""
    return sum(_durations)


@contextlib.contextmanager
def work() -> Iterator[None]:
    began = time.monotonic()
    try:
        yield
    finally:
        _durations.append(time.monotonic() - began)
