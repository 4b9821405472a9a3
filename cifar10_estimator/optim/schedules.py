"""The learning rate, the weight decay and the gradients' scale, as functions of the number of steps taken."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import Schedule
from cifar10_estimator.config.schema import ScheduleSettings, UpdateSettings
from cifar10_estimator.config.values import points_of
from cifar10_estimator.optim.users import users_schedule

_ONE_CYCLE_RISE = 0.25


@dataclass(frozen=True)
class LearningRate:
    settings: ScheduleSettings
    total_steps: int
    steps_per_epoch: float
    examples_per_step: float
    extra_steps: float = 0  # how many more the past epochs would have taken at this batch size
    ends_by_epochs: bool = False

    def _clock(self, step: Tensor, in_epochs: bool) -> Tensor:
        return step + self.extra_steps if in_epochs and self.extra_steps else step

    @property
    def _length(self) -> float:
        return self._clock(self.total_steps, self.ends_by_epochs)

    @property
    def _warmup(self) -> tuple[float, bool]:
        """Its steps, and whether it is counted in epochs."""
        if self.settings.warmup_steps is not None:
            return self.settings.warmup_steps, False
        if self.settings.warmup_epochs is not None:
            return self.settings.warmup_epochs * self.steps_per_epoch, True
        rise = _ONE_CYCLE_RISE if self.settings.lr_schedule == Schedule.ONE_CYCLE else 0
        return rise * self._length, self.ends_by_epochs

    def _progress(self, step: Tensor) -> Tensor:
        """From 0 at the end of the warm-up to 1 at the end of the run."""
        warmup, _ = self._warmup
        return tf.clip_by_value((self._clock(step, self.ends_by_epochs) - warmup) / max(self._length - warmup, 1), 0, 1)

    def _piecewise(self, step: Tensor) -> Tensor:
        settings = self.settings
        boundaries = settings.lr_boundary_steps or [e * self.steps_per_epoch for e in settings.lr_boundary_epochs]
        step = self._clock(step, not settings.lr_boundary_steps)
        passed = tf.math.count_nonzero(step[..., None] >= tf.constant(boundaries, tf.float64), -1)
        return tf.gather(tf.constant(settings.lr_factors, tf.float64), passed)

    def _exponential(self, step: Tensor) -> Tensor:
        between_drops = self.settings.decay_steps or (self.settings.decay_epochs or 0) * self.steps_per_epoch
        return self.settings.decay_rate ** tf.floor(self._clock(step, not self.settings.decay_steps) / between_drops)

    def __call__(self, step: Tensor) -> Tensor:
        factors: dict[str, Callable[[Tensor], Tensor]] = {
            Schedule.PIECEWISE: self._piecewise,
            Schedule.EXPONENTIAL: self._exponential,
            Schedule.COSINE: lambda step: (1 + tf.cos(math.pi * self._progress(step))) / 2,
            Schedule.ONE_CYCLE: lambda step: 1 - self._progress(step),
            Schedule.CONSTANT: tf.ones_like,
        }
        settings, step = self.settings, tf.cast(step, tf.float64)
        factor = factors[settings.lr_schedule](step)
        warmup, in_epochs = self._warmup
        if warmup:
            factor *= tf.minimum((self._clock(step, in_epochs) + 1) / warmup, 1)
        scale = self.examples_per_step / settings.lr_reference_batch if settings.lr_reference_batch else 1
        return tf.cast(settings.learning_rate * scale * factor, tf.float32)


def weight_decay(settings: UpdateSettings, step: Tensor) -> Tensor:
    if not settings.weight_decay_steps:
        return tf.constant(settings.weight_decay, tf.float32)
    drops = tf.cast(step // settings.weight_decay_steps, tf.float32)
    return settings.weight_decay * settings.weight_decay_rate**drops


def gradient_scale(given: float | str) -> Callable[[Tensor], Tensor]:
    """Between its points a schedule runs in straight lines, and beyond them it stays level."""
    if not isinstance(given, str):
        return lambda step: given
    if not (points := points_of(given)):
        return users_schedule(given, "--gradient-scale")

    def scale(step: Tensor) -> Tensor:
        step, value = tf.cast(step, tf.float64), tf.constant(points[0][1], tf.float64)
        for (begin, before), (end, after) in itertools.pairwise(points):
            value += (after - before) * tf.clip_by_value((step - begin) / (end - begin), 0, 1)
        return tf.cast(value, tf.float32)

    return scale
