"""Times the real training step, summaries included, with nothing saved or evaluated."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from cifar10_estimator.config.fields import Trait
from cifar10_estimator.config.schema import Config, settings_with
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.machine import peak_memory_mb
from cifar10_estimator.training import run
from cifar10_estimator.training.contract import Callback, Run, StepReport
from cifar10_estimator.training.plan import make_plan, with_settings
from cifar10_estimator.training.trainer import Trainer

AfterCall = Callable[[int], int]  # the steps just taken → the most that the next call may take; 0 ends the run


class _Done(Exception):
    """Unlike Run.stop, it saves nothing."""


class _InTurns(Callback):
    """A call never runs past the end of a turn."""

    def __init__(self, after_call: AfterCall) -> None:
        self._left, self._after_call = 1, after_call
        self.reports: list[StepReport] = []

    def next_due(self, run: Run) -> int:
        return run.step + self._left

    def after_steps(self, run: Run, report: StepReport) -> None:
        self.reports.append(report._replace(history=(), details=None))
        self._left = self._after_call(report.steps)
        if not self._left:
            raise _Done


def take_steps(config: Config, most: int, after_call: AfterCall) -> list[StepReport]:
    """The first call takes one step. Returns each call's times."""
    turns = _InTurns(after_call)
    never: dict[str, Any] = dict.fromkeys(settings_with(Trait.SAVING_PACE))
    with (
        tempfile.TemporaryDirectory() as scratch,
        run.guarded(job_dir := JobDirectory(config.job_dir or scratch)),
        contextlib.suppress(_Done),
    ):
        plan = make_plan(job_dir.with_seed(dataclasses.replace(config, **never)), job_dir=job_dir)
        if plan.length.total_steps <= most:
            plan = with_settings(plan, train_steps=most + 1, train_epochs=None)
        run.take_steps(Trainer(plan), None, [turns])
    return turns.reports


def benchmark(config: Config, steps: int, warmup: int, started: float) -> dict[str, float]:
    """The steps of one call count as equally long."""
    ends: list[float] = []

    def after_call(taken: int) -> int:
        ends.extend(np.linspace(ends[-1] if ends else 0, time.time(), taken + 1)[1:])
        return warmup - len(ends) if len(ends) < warmup else warmup + steps - len(ends)

    reports = take_steps(config, warmup + steps, after_call)
    timed = [each for each, end in zip(reports, np.cumsum([each.steps for each in reports])) if end > warmup]
    low, median, high = np.percentile(config.train_batch_size / np.diff(ends[warmup - 1 :]), [10, 50, 90])
    return {
        "images_per_sec": median,
        "images_per_sec_p10": low,
        "images_per_sec_p90": high,
        "input_wait_share": sum(each.input_seconds for each in timed) / sum(each.seconds for each in timed),
        "first_step_s": ends[0] - started,
        "peak_memory_mb": peak_memory_mb(),
    }
