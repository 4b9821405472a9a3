"""Spreads the work on a batch's examples over the cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

_pool = ThreadPoolExecutor(os.cpu_count(), "input")  # it starts no thread until it has work


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(count: int, work: Callable[[int], None]) -> None:
    """Calls `work` with each number below `count`, in any order. It should mostly run without the interpreter lock."""
    if count == 1:  # so that one of the pool's own threads may ask for that much
        work(0)
        return
    numbers = iter(range(count))

    def take_turns() -> None:
        for number in numbers:
            work(number)

    for future in wait([_pool.submit(take_turns) for _ in range(min(count, count_cores()))]).done:
        future.result()
