"""The time that is left, and what the work will take of it."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from cifar10_estimator import one_off
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.probing.neighbours import VALIDATED, images_to_keep
from cifar10_estimator.training.contract import Callback, Run, StepReport
from cifar10_estimator.training.plan import Plan

# What a training image costs, in images that are only classified. benchmarks/auto_costs.py measures it.
LAST_BLOCKS, ALL_BLOCKS = 1.7, 3.2
# The same of an image that is scored, where that needs float32: for close calls, or for every image.
CLOSE_CALLS, IN_FLOAT32 = 1.2, 3.5  # the second is with AMX, and about twice what it is without
FLOAT32_AGAINST_INT16 = 1.5  # their times for one pass
_REFITTED_IN_A_SETUP, _MOST_OF_A_REFIT = 70_000, 10  # logits, and setups: larger sets are refitted with fewer folds
_SETUPS_OF_A_START = 2.5
_USED = 0.97  # of the budget; the rest is for a test that takes longer than expected
_SLACK = 0.92  # of the time that is left, so much is planned: machines change their speed
_WORTH_A_RESTART = 1.2  # times as many steps
_REMEMBERED_CALLS = 200


class Clock:
    """It stands still while a model is downloaded, or the kernels are compiled."""

    def __init__(self, started: float, minutes: float) -> None:
        self._started, self._one_off_before, self.secs = started, one_off.secs(), 60 * minutes

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started - (one_off.secs() - self._one_off_before)

    @property
    def left(self) -> float:
        return _USED * self.secs - self.elapsed


class Counts(NamedTuple):
    """Of a job's images."""

    train: int
    validation: int
    test: int
    kept: int  # those that a fine-tuned model's familiar embeddings are computed from
    refitted: int  # the logits of a probe's cross-validation: its images times its outputs
    cached: int = 0  # those whose features are at hand

    @classmethod
    def of(cls, plan: Plan, cached: int = 0) -> "Counts":
        train, outputs = len(plan.dataset.to_train_on(plan.config.train_subset)), plan.model.task.outputs
        validation, test = (len(plan.unseen[name].examples) for name in (Subset.VALIDATION, Subset.EVAL))
        kept = min(train, images_to_keep(outputs)) + min(validation, VALIDATED) if plan.config.calibrate else 0
        return cls(train, validation, test, kept, (train + validation) * outputs, cached)

    @property
    def total(self) -> int:
        return self.train + self.validation + self.test


class Pace(NamedTuple):
    """Of one network on this machine, in seconds."""

    image: float  # to classify one that has been decoded
    decoding: float  # of one. For a phone's photo, that is several times as much as a small network takes.
    setup: float  # to build the network, load it and compile it. Other fixed costs are reckoned in these.
    scoring: float = CLOSE_CALLS
    training: float = LAST_BLOCKS  # in images that are only classified
    starting: float = _SETUPS_OF_A_START  # until the first training step has ended, in setups
    int16_gain: float = 1  # training has no part in it

    @property
    def new_image(self) -> float:
        return self.decoding + self.image

    def probe_secs(self, counts: Counts) -> float:
        """A whole job of that kind, with its test and its exports."""
        features = self.new_image * max(0, counts.total - counts.cached)
        in_float32 = self.image * (self.scoring - 1) * (counts.validation + counts.test)
        return features + in_float32 + self.setup * (4 + min(counts.refitted / _REFITTED_IN_A_SETUP, _MOST_OF_A_REFIT))

    @property
    def starting_secs(self) -> float:
        return self.starting * self.setup

    def ending_secs(self, counts: Counts) -> float:
        """From the last step on."""
        scoring = (self.decoding + self.scoring * self.image) * (counts.validation + counts.test)
        return scoring + self.new_image * counts.kept + 3 * self.setup

    def tuning_secs(self, counts: Counts, epochs: float) -> float:
        """A whole job that begins with a probe, and goes on for so many epochs."""
        before = self.probe_secs(counts._replace(test=0)) + self.decoding * counts.train + self.starting_secs
        fixed = before + self.ending_secs(counts)
        return fixed + epochs * self.image * self.training * counts.train / _SLACK

    def epochs_within(self, secs: float, counts: Counts) -> float:
        fixed = self.tuning_secs(counts, 0)
        return (secs - fixed) / (self.tuning_secs(counts, 1) - fixed)


class _StepTimes:
    """Only the later half of a run's calls count. The first compiles, and the next ten steps or so are slow too."""

    def __init__(self) -> None:
        self._calls = deque[tuple[int, float]](maxlen=_REMEMBERED_CALLS)

    def add(self, report: StepReport) -> None:
        self._calls.append((report.steps, report.seconds))

    @property
    def secs_of_a_step(self) -> float:
        """0 until the second call."""
        later = list(self._calls)[math.ceil(len(self._calls) / 2) :]
        return sum(secs for _, secs in later) / sum(steps for steps, _ in later) if later else 0


class Stopwatch(Callback):
    """Times a run from now on."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._began = clock, clock.elapsed
        self.starting_secs, self.times = 0.0, _StepTimes()

    def next_due(self, run: Run) -> int | None:
        return None if run.step else 1

    def after_steps(self, run: Run, report: StepReport) -> None:
        self.times.add(report)
        if run.step == 1:
            self.starting_secs = self._clock.elapsed - self._began


class OtherLength(Exception):
    """The run is saved, and should go on to this step instead."""

    def __init__(self, steps: int) -> None:
        self.steps = steps


class Timekeeper(Callback):
    """No step of the warm-up depends on the run's length. So the length is settled after it, by the measured speed."""

    def __init__(self, secs_for_steps: Callable[[], float], restart_secs: float, warmup: int, most: int) -> None:
        self._secs_for_steps, self._restart_secs, self._warmup, self._most = secs_for_steps, restart_secs, warmup, most
        self.was_cut_short = False

    def on_start(self, run: Run) -> None:
        self._times = _StepTimes()

    def next_due(self, run: Run) -> int | None:
        return self._warmup if run.step < self._warmup else None

    def after_steps(self, run: Run, report: StepReport) -> None:
        self._times.add(report)
        each, left, steps = self._times.secs_of_a_step, self._secs_for_steps(), run.total_steps
        if not each or run.step >= steps:
            return
        if left < each * report.steps:
            self.was_cut_short, steps = True, run.step
        elif run.step == self._warmup:
            affordable = min(self._most, run.step + math.floor(max(0, _SLACK * left - self._restart_secs) / each))
            fits = (steps - run.step) * each <= (1 + _SLACK) / 2 * left
            steps = steps if fits and affordable < _WORTH_A_RESTART * steps else affordable
        if steps != run.total_steps:
            run.save()
            raise OtherLength(steps)
