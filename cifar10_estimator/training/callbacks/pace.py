"""When checkpoints are saved and evaluated."""

import time

from cifar10_estimator.config.schema import CheckpointSettings
from cifar10_estimator.training.contract import Callback, Run, StepReport
from cifar10_estimator.training.loop import Loop


class Every:
    """Due at each multiple of `steps`, and `secs` after it was last marked."""

    def __init__(self, steps: int | None, secs: float | None = None) -> None:
        self._steps, self._secs = steps, secs
        self.mark(0)

    def mark(self, step: int) -> None:
        self._step, self._time = step, time.monotonic()

    @property
    def next_step(self) -> int | None:
        return (self._step // self._steps + 1) * self._steps if self._steps else None

    def due(self, step: int) -> bool:
        if self.next_step and step >= self.next_step:
            return True
        return self._secs is not None and time.monotonic() - self._time >= self._secs


class SaveAndEvaluate(Callback):
    def __init__(self, settings: CheckpointSettings, steps_per_evaluation: int | None) -> None:
        self._saving = Every(settings.save_checkpoints_steps, settings.save_checkpoints_secs)
        self._evaluating = Every(steps_per_evaluation, settings.eval_every_secs)
        self._evaluates_each_save = not (steps_per_evaluation or settings.eval_every_secs)

    def on_start(self, run: Run) -> None:
        self._saving.mark(run.step)
        self._evaluating.mark(run.step)

    def next_due(self, run: Run) -> int | None:
        return min(filter(None, (self._saving.next_step, self._evaluating.next_step)), default=None)

    def after_steps(self, run: Run, report: StepReport) -> None:
        evaluation_due = self._evaluating.due(run.step)
        assert isinstance(run, Loop)
        if run.step < run.total_steps and (evaluation_due or self._saving.due(run.step)):
            run.save(waits=False)
            self._saving.mark(run.step)
            if evaluation_due or self._evaluates_each_save:
                run.evaluate(waits=False)
                self._evaluating.mark(run.step)
