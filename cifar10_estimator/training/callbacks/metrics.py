"""The training rows of metrics.csv."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cifar10_estimator.reporting.metrics_file import MetricsFile
from cifar10_estimator.tasks.contract import Task
from cifar10_estimator.training.callbacks.pace import Every
from cifar10_estimator.training.contract import Callback, Run, StepReport


class TrainingRows(Callback):
    """Each row has the means since the one before. One is written every `steps`, and with each checkpoint."""

    def __init__(self, folder: Path, task: Task, steps: int) -> None:
        self._file, self._task, self._every = MetricsFile(folder, task.best), task, Every(steps)
        self._unwritten: list[Mapping[str, float]] = []

    def on_start(self, run: Run) -> None:
        self._is_ours = self._file.start(run.step)
        self._every.mark(run.step)

    def next_due(self, run: Run) -> None:
        return None

    def _write(self, step: int) -> None:
        steps, self._unwritten = self._unwritten, []
        if steps and self._is_ours:
            tags = set(steps[0]).intersection(*steps)
            means = {tag: float(np.mean([each[tag] for each in steps])) for tag in tags}
            self._file.append(step, "train", *self._task.training_row(means), steps[-1]["learning_rate"])

    def after_steps(self, run: Run, report: StepReport) -> None:
        for step, scalars in enumerate(report.history, run.step - len(report.history) + 1):
            self._unwritten.append(scalars)
            if self._every.due(step):
                self._every.mark(step)
                self._write(step)

    def flush(self, run: Run) -> None:
        self._write(run.step)
