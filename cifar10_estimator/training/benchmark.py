"""Times the real training step, summaries included, with nothing saved or evaluated."""

import dataclasses
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from cifar10_estimator.compat import v1
from cifar10_estimator.config import Config
from cifar10_estimator.reporting.memory import peak_memory_mb
from cifar10_estimator.towers.devices import prepare_eager
from cifar10_estimator.training import job
from cifar10_estimator.training.eager import train_eagerly
from cifar10_estimator.training.estimators import training_estimator, training_input_fn
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.run import guarded


class _Done(Exception):
    pass


class _Stopwatch(v1.train.SessionRunHook):
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.times: list[float] = []

    def after_run(self, *_: Any) -> None:
        self.times.append(time.time())
        if len(self.times) == self._steps:
            raise _Done


def summarise(started: float, step_ends: Sequence[float], warmup: int, batch: int) -> dict[str, float]:
    """The figures of one timed run, from the times at which its steps ended."""
    seconds = np.diff(step_ends[warmup - 1 :])
    low, median, high = np.percentile(batch / seconds, [10, 50, 90])
    return {
        "images_per_sec": median,
        "images_per_sec_p10": low,
        "images_per_sec_p90": high,
        "images_per_sec_mean": batch / seconds.mean(),
        "first_step_s": step_ends[0] - started,
        "peak_memory_mb": peak_memory_mb(),
    }


def benchmark(config: Config, steps: int, warmup: int, started: float) -> dict[str, Any]:
    stopwatch = _Stopwatch(warmup + steps)
    with tempfile.TemporaryDirectory() as scratch, guarded():
        config = dataclasses.replace(
            config,
            job_dir=config.job_dir or scratch,
            save_checkpoints_secs=None,
            save_checkpoints_steps=None,
            eval_every_secs=None,
            eval_every_steps=None,
        )
        plan = make_plan(job.with_seed(config))
        if plan.total_steps <= warmup + steps:
            longer = dataclasses.replace(plan.config, train_steps=warmup + steps + 1, train_epochs=None)
            plan = dataclasses.replace(plan, config=longer)
        try:
            if config.eager == "false":
                training_estimator(plan).train(training_input_fn(plan), hooks=[stopwatch])
            else:
                prepare_eager(config, plan.devices)
                train_eagerly(plan, lambda step: None, stopwatch.after_run)
        except _Done:
            pass
    figures = summarise(started, stopwatch.times, warmup, config.train_batch_size)
    return {**figures, "steps": steps, "towers": len(plan.devices.towers), "on_gpus": plan.devices.on_gpus}
