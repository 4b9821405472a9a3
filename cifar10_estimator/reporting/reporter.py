"""Turns each step's numbers into the progress line and TensorBoard summaries."""

import datetime
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from cifar10_estimator import console
from cifar10_estimator.reporting.summaries import Summaries

_LOSS_DECAY, _NOISE_DECAY = 0.95, 0.99
_RECENT_STEPS = 50


class MovingAverage:
    """Exponential, and unbiased from its first value on."""

    def __init__(self, decay: float) -> None:
        self._decay, self._sum, self._weight = decay, 0.0, 0.0

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self._sum = self._decay * self._sum + value
            self._weight = self._decay * self._weight + 1

    @property
    def value(self) -> float:
        return self._sum / self._weight if self._weight else math.nan


class NoiseScale:
    """The batch size at which gradient noise equals signal. Each is averaged before they are divided."""

    def __init__(self, decay: float = _NOISE_DECAY) -> None:
        self._signal, self._variance = MovingAverage(decay), MovingAverage(decay)

    def add(self, scalars: Mapping[str, float]) -> None:
        if "gradient_noise/signal" in scalars:
            self._signal.add(scalars["gradient_noise/signal"])
            self._variance.add(scalars["gradient_noise/variance"])

    @property
    def value(self) -> float | None:
        signal, variance = self._signal.value, self._variance.value
        return variance / signal if signal > 0 and variance > 0 else None


class Reporter:
    def __init__(self, summaries: Summaries | None, total_steps: int, examples_per_step: float) -> None:
        self._summaries, self._total_steps, self._examples_per_step = summaries, total_steps, examples_per_step
        self._status = console.StatusLine()
        self._moving: dict[str, MovingAverage] = {}
        self._noise, self._noise_of_run = NoiseScale(), NoiseScale(decay=1.0)
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT_STEPS)  # (steps, seconds)
        self._steps, self._seconds, self._calls = 0, 0.0, 0

    def totals(self) -> dict[str, Any]:
        """What result.json says of the training itself."""
        noise = self._noise_of_run.value
        return {
            "examples_per_sec": self._steps * self._examples_per_step / self._seconds if self._seconds else None,
            **({"gradient_noise_scale": noise} if noise else {}),
        }

    def record(
        self, step: int, steps: int, seconds: float, scalars: Mapping[str, float], details: Mapping[str, Any] | None
    ) -> None:
        """`steps` is how far the run moved in `seconds`. Summaries are written where there are `details`."""
        self._calls += 1
        if self._calls == 2:  # the first step also compiles
            self._recent.clear()
            self._steps, self._seconds = 0, 0.0
        self._recent.append((steps, seconds))
        self._steps += steps
        self._seconds += seconds
        self._noise.add(scalars)
        self._noise_of_run.add(scalars)
        for tag, value in scalars.items():
            if tag.endswith(("loss", "train_error")):
                self._moving.setdefault(tag, MovingAverage(_LOSS_DECAY)).add(value)

        last = step >= self._total_steps
        if details is None and not (last or self._status.due()):
            return
        batch_secs = sum(seconds for _, seconds in self._recent) / max(1, sum(steps for steps, _ in self._recent))
        speed = self._examples_per_step / batch_secs
        if details is not None and self._summaries:
            values = {**scalars, **details, **{f"{tag}_moving": mean.value for tag, mean in self._moving.items()}}
            if self._calls > 1 or last:
                values |= {"throughput/examples_per_sec": speed, "throughput/secs_per_batch": batch_secs}
            if self._noise.value:
                values["gradient_noise/scale"] = self._noise.value
            self._summaries.values(step, values)
        line = f"step {step:,}/{self._total_steps:,}  loss {scalars['loss']:.4f}"
        if self._calls > 1 or last:
            left = datetime.timedelta(seconds=round(max(0, self._total_steps - step) * batch_secs))
            line += f"  {speed:,.0f} examples/s  {batch_secs:.3f} s/batch  {left} left"
        self._status.show(line, last)
