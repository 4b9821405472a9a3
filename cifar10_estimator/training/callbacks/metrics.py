"""The training rows of metrics.csv."""

from collections.abc import Mapping

import numpy as np

from cifar10_estimator.reporting.metrics_file import MetricsFile
from cifar10_estimator.training.callbacks.pace import Every
from cifar10_estimator.training.contract import Callback, Run, StepReport


class TrainingRows(Callback):
    """Each row has the means since the one before. One is written every `steps`, and with each checkpoint."""

    def __init__(self, file: MetricsFile, steps: int) -> None:
        self._file, self._every = file, Every(steps)
        self._unwritten: list[Mapping[str, float]] = []

    def on_start(self, run: Run) -> None:
        self._is_ours = self._file.start(run.step)
        self._every.mark(run.step)

    def next_due(self, run: Run) -> None:
        return None

    def _write(self, step: int) -> None:
        steps, self._unwritten = self._unwritten, []
        if steps and self._is_ours:
            is_classifier = "train_error" in steps[0]
            loss = float(np.mean([each["cross_entropy" if is_classifier else "loss"] for each in steps]))
            accuracy = 1 - float(np.mean([each["train_error"] for each in steps])) if is_classifier else None
            self._file.append(step, "train", loss, accuracy, steps[-1]["learning_rate"])

    def after_steps(self, run: Run, report: StepReport) -> None:
        for step, scalars in enumerate(report.history, run.step - len(report.history) + 1):
            self._unwritten.append(scalars)
            if self._every.due(step):
                self._every.mark(step)
                self._write(step)

    def flush(self, run: Run) -> None:
        self._write(run.step)
