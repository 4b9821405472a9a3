"""Ctrl-C, SIGTERM and SIGHUP wait for a checkpoint while there are unsaved steps."""

import contextlib
import logging
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from cifar10_estimator.errors import Interrupted

logger = logging.getLogger(__name__)

_PATIENCE_SECS, _IMPATIENCE_SECS = 20.0, 2.0


class _Stop:
    has_unsaved_steps = False
    requested: int | None = None  # the signal
    call_secs = 0.0  # how long the last steps took
    may_end_process = False  # true under the command line, where no calling program would end with it


stop = _Stop()


def _handle(number: int, frame: Any) -> None:
    impatient = number == stop.requested == signal.SIGINT  # a second Ctrl-C
    stop.requested = number  # even when raising, as a destructor would swallow the exception
    if impatient or not stop.has_unsaved_steps:
        raise Interrupted(number)


def _watch(pipe: int, numbers: list[int]) -> None:
    """Python's handlers wait for the main thread, which a device that hangs never gives back."""
    first, deadline, is_impatient = 0, None, False
    while True:
        if select.select([pipe], [], [], deadline and max(0, deadline - time.monotonic()))[0]:
            if not (number := os.read(pipe, 1)[0]):  # the run has ended
                return
            if number in numbers and (not first or first == number == signal.SIGINT):
                is_impatient, first = bool(first), number
                deadline = time.monotonic() + (
                    _IMPATIENCE_SECS if is_impatient else _PATIENCE_SECS + 2 * stop.call_secs
                )
        elif stop.requested and not is_impatient:  # it was heard, and the run is being saved
            deadline = None
        else:
            logger.info("Stopped within a step that did not return; the same command resumes from the last checkpoint.")
            os._exit(128 + first)


@contextlib.contextmanager
def _ending_if_unheard(numbers: list[int]) -> Iterator[None]:
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    previous = signal.set_wakeup_fd(writing)
    watcher = threading.Thread(target=_watch, args=(reading, numbers))
    watcher.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.write(writing, b"\0")
        watcher.join()
        os.close(writing)
        os.close(reading)


@contextlib.contextmanager
def saving_on_signals() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]
    previous = {number: signal.signal(number, _handle) for number in numbers if is_main}
    try:
        with _ending_if_unheard(list(previous)) if is_main and stop.may_end_process else contextlib.nullcontext():
            yield
    finally:
        stop.has_unsaved_steps, stop.requested, stop.call_secs = False, None, 0.0
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def stopping_if_output_closes() -> Iterator[None]:
    """Python ignores SIGPIPE and raises an error in its place. This makes it a request like the other signals."""
    try:
        yield
    except BrokenPipeError:
        stop.requested = stop.requested or signal.SIGPIPE
