"""Checkpoints and exports that are written beside the steps, in the order in which they were asked for."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

_MOST_WAITING, _MOST_WAITING_BYTES = 24, 2**31


class Backlog:
    """It does each piece of work at once, until it is opened."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._waiting = deque[tuple[Future[object], int]]()

    @property
    def is_open(self) -> bool:
        return self._thread is not None

    def open(self) -> None:
        self._thread = ThreadPoolExecutor(1, "backlog")

    def add(self, work: Callable[[], object], size: int = 0) -> None:
        """`size` is the bytes that it keeps in memory. This waits if the disk has fallen too far behind."""
        if not self._thread:
            work()
            return
        while len(self._waiting) >= _MOST_WAITING or sum(each for _, each in self._waiting) > _MOST_WAITING_BYTES:
            self._wait_for_oldest()
        before = self._waiting[-1][0] if self._waiting else None

        def unless_failed() -> None:
            if before:
                before.result()  # later work may rest on it
            work()

        self._waiting.append((self._thread.submit(unless_failed), size))

    def _wait_for_oldest(self) -> None:
        if self._waiting[0][0].exception():
            failed = self._waiting[0][0]
            self._waiting.clear()  # the rest fail alike
            failed.result()
        self._waiting.popleft()

    def check(self) -> bool:
        """Raises what finished work raised. Returns whether any is left."""
        while self._waiting and self._waiting[0][0].done():
            self._wait_for_oldest()
        return bool(self._waiting)

    def finish(self) -> None:
        while self._waiting:
            self._wait_for_oldest()

    def close(self) -> None:
        """Waits for the work, but raises nothing: a run that has not called `finish` is failing already."""
        if self._thread:
            self._thread.shutdown()
        self._thread = None
        self._waiting.clear()
