"""What happens between steps, whoever takes them: the Estimator, eager mode or Ray."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.errors import Interrupted, UserError, explained
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.machine import give_back_memory
from cifar10_estimator.models.contract import Values
from cifar10_estimator.training.contract import Callback, Run, StepReport
from cifar10_estimator.training.signals import stop, stopping_if_output_closes

Metrics = dict[str, Any]
Validate = Callable[[int, Values], Metrics | None]  # a step and its state → None, if that is another task's job


class Saving(NamedTuple):
    job_dir: JobDirectory
    folder: Path  # for this worker's own files; the chief's checkpoints go there
    keep: int
    is_chief: bool
    is_beside_steps: bool = False  # whether the steps go on while checkpoints and exports are written


class Loop(Run):
    """Runs the callbacks, and guards the checkpoints: none holds a NaN, and a signal waits for one."""

    def __init__(
        self,
        callbacks: Sequence[Callback],
        saving: Saving,
        steps: range,
        read: Callable[[], Values],
        validate: Validate,
    ) -> None:
        self._callbacks, self._saving, self._steps = callbacks, saving, steps
        self._read, self._validate, self._backlog = read, validate, saving.job_dir.backlog
        self._stored = Values()  # the state that was last saved
        self._step = self._next_step = self._saved_step = self._evaluated_step = steps.start
        self._wants_details = self.is_stopped = False
        self._started = contextlib.ExitStack()
        self._clock = time.perf_counter()

    @property
    def step(self) -> int:
        return self._step

    @property
    def next_step(self) -> int:
        return self._next_step

    @property
    def first_step(self) -> int:
        return self._steps.start

    @property
    def total_steps(self) -> int:
        return self._steps.stop

    @property
    def folder(self) -> Path:
        return self._saving.folder

    def read_state(self) -> Values:
        return self._read()

    def request_details(self) -> None:
        self._wants_details = True

    def stop(self) -> None:
        self.is_stopped = True

    def _diverged(self, what: str, step: int) -> UserError:
        self._backlog.finish()
        kept = checkpoints.what_is_kept(self._saving.job_dir.path)
        return UserError(f"{what} NaN or infinite at step {step}; {kept}. Lower --learning-rate.")

    def save(self, waits: bool = True) -> None:
        """Also ends the run, if a signal has asked for that. Unless it `waits`, the files may still be on their way."""
        if self._saving.is_chief and self._step != self._saved_step:
            self._stored = values = self._read()
            if not all(np.isfinite(value).all() for value in values.values()):
                raise self._diverged("The weights became", self._step)
            self.flush()
            size = sum(value.nbytes for value in values.values())
            self._backlog.add(functools.partial(checkpoints.write, self.folder, values, self._saving.keep), size)
            self._saved_step, self._clock = self._step, time.perf_counter()
        if waits:
            self._backlog.finish()
        stop.has_unsaved_steps = self._backlog.check()
        if stop.requested:
            self._backlog.finish()
            raise Interrupted(stop.requested, f"Stopped and saved at step {self._step}; the same command resumes.")

    def evaluate(self, waits: bool = True) -> None:
        self.save(waits)
        if self._saving.is_chief and self._step != self._evaluated_step:
            self._evaluated_step = self._step
            metrics = self._validate(self._step, self._stored)
            if waits:
                self._backlog.finish()
            if metrics:
                for callback in self._callbacks:
                    callback.after_evaluation(self, metrics)
            self._clock = time.perf_counter()

    # The side of whoever takes the steps.

    @property
    def goes_on(self) -> bool:
        return self._step < self.total_steps and not (self.is_stopped and self._step > self.first_step)

    def start(self) -> None:
        if self._saving.is_beside_steps:
            self._backlog.open()
            self._started.callback(self._backlog.close)
        for callback in self._callbacks:
            callback.on_start(self)
            self._started.callback(callback.on_end, self)
        give_back_memory()
        self._clock = time.perf_counter()

    def before_steps(self, most: int = 1, agreed: Callable[[int], int] | None = None) -> bool:
        """Settles `next_step`, at most `most` steps on. Returns whether that step should bring its details.

        `agreed` is told how many steps this worker would take, and says how many all take.
        """
        self._backlog.check()
        due = [step for callback in self._callbacks if most > 1 and (step := callback.next_due(self)) is not None]
        wanted = max(1, min(self._step + most, self.total_steps, *due) - self._step)
        self._next_step = self._step + (agreed(wanted) if agreed else wanted)
        stop.has_unsaved_steps, self._wants_details = self._saving.is_chief, False
        for callback in self._callbacks:
            with stopping_if_output_closes():
                callback.before_steps(self)
        if self.is_stopped and not agreed:
            self._next_step = self._step + 1
        return self._wants_details

    def after_steps(
        self,
        step: int,
        history: Sequence[Mapping[str, float]],
        details: Mapping[str, Any] | None,
        input_seconds: float = 0.0,
    ) -> None:
        if self._step == self.first_step:  # building and compiling are over
            give_back_memory()
        now = time.perf_counter()
        report = StepReport(step - self._step, now - self._clock, history, details, input_seconds)
        self._step, self._clock, stop.call_secs = step, now, report.seconds
        self._saving.job_dir.check_claim()
        for number, scalars in enumerate(history, step - len(history) + 1):
            if not math.isfinite(scalars["loss"]):
                raise self._diverged("The loss became", number)
        for callback in self._callbacks:
            with stopping_if_output_closes():
                callback.after_steps(self, report)
        if stop.requested:
            self.save()

    @contextlib.contextmanager
    def saving_on_faults(self) -> Iterator[None]:
        """Around getting a step's input, where a fault leaves the state as the last step made it."""
        try:
            yield
        except (UserError, OSError) as fault:
            if not self._saving.is_chief or self._step == self.first_step:
                raise
            self.save()
            cause = explained(fault) if isinstance(fault, OSError) else fault
            raise UserError(f"{cause} Step {self._step} is saved, and the same command resumes.") from None

    def flush(self) -> None:
        for callback in self._callbacks:
            callback.flush(self)

    def finish(self, read_step: Callable[[], int] | None = None) -> None:
        """Saves and validates the last step. Give `read_step` where other workers may have moved it on."""
        if read_step and self._saving.is_chief:
            self._step = read_step()
        self.evaluate()
        if self.is_stopped and self._saving.is_chief:
            self._saving.job_dir.record_stop(self._step)

    def close(self) -> None:
        """It may be called more than once."""
        self._started.close()
