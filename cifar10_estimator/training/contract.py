"""The Callback contract."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np


class Run(Protocol):
    """A training run, as its callbacks see it."""

    @property
    def step(self) -> int:
        """How many steps the job has taken."""

    @property
    def next_step(self) -> int:
        """In `before_steps`: how many it will have taken at the next `after_steps`."""

    @property
    def first_step(self) -> int:
        """How many it had taken when this run began: 0, unless it resumed."""

    @property
    def total_steps(self) -> int:
        """The step that it ends at, unless it is stopped."""

    @property
    def folder(self) -> Path:
        """The job directory or, for a cluster's other workers, their own folder within it."""

    def read_state(self) -> dict[str, np.ndarray]:
        """All that a checkpoint would hold now, by name."""

    def request_details(self) -> None:
        """Call it in `before_steps` to make `next_step` a summary step, whose report has `details`."""

    def save(self) -> None:
        """Writes a checkpoint, unless this step has one."""

    def evaluate(self) -> None:
        """Saves, and validates that checkpoint. `after_evaluation` follows."""

    def stop(self) -> None:
        """Ends the run after this step or, before one, the next. It is then saved, tested and exported as usual."""


class StepReport(NamedTuple):
    """What the steps since the last report measured."""

    steps: int  # more than one where a call takes several, or other workers step too
    seconds: float  # without saving and evaluation
    history: Sequence[Mapping[str, float]]  # the scalars of each step that this process took
    details: Mapping[str, Any] | None  # on summary steps: histograms' arrays and activations' measures, by tag
    input_seconds: float = 0.0  # the part of `seconds` for which the steps waited for their input

    @property
    def scalars(self) -> Mapping[str, float]:
        """The last step's, by TensorBoard tag, such as "loss" and "learning_rate"."""
        return self.history[-1]


class Callback(Protocol):
    """Code that runs on the host, between steps. Subclass it, and override what you need."""

    def on_start(self, run: Run) -> None:
        """The variables have their first values, and no step has been taken yet."""
        return None

    def next_due(self, run: Run) -> int | None:
        """The step at which it must next be called, or None for any. GPUs take the steps up to there in one call.

        By default, a callback with a `before_steps` or an `after_steps` is called at every step.
        """
        own = type(self).before_steps, type(self).after_steps
        return None if own == (Callback.before_steps, Callback.after_steps) else run.step + 1

    def before_steps(self, run: Run) -> None:
        """The steps up to `run.next_step` are next."""
        return None

    def after_steps(self, run: Run, report: StepReport) -> None:
        """`run.step` already counts them."""
        return None

    def after_evaluation(self, run: Run, metrics: Mapping[str, Any]) -> None:
        """`metrics` has the validation's `loss`, and the task's own, such as `accuracy`."""
        return None

    def flush(self, run: Run) -> None:
        """Write out whatever is buffered: a checkpoint is about to be saved, or the process to be ended."""
        return None

    def on_end(self, run: Run) -> None:
        """The run has ended, or failed. Its state can no longer be read."""
        return None
