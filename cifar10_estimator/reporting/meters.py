"""Running figures of a run: its speed, its moving losses and its gradient noise."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

_LOSS_DECAY, _NOISE_DECAY = 0.95, 0.99
_RECENT_CALLS = 50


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


class Meters:
    def __init__(self, examples_per_step: float) -> None:
        self._examples_per_step = examples_per_step
        self._moving: dict[str, MovingAverage] = {}
        self._noise, self._noise_of_run = NoiseScale(), NoiseScale(decay=1.0)
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT_CALLS)  # (steps, seconds)
        self._steps, self._seconds, self._calls = 0, 0.0, 0
        self.skipped_steps = 0

    def add(self, steps: int, seconds: float, history: Sequence[Mapping[str, float]]) -> None:
        """`steps` is how far the run moved in `seconds`, and `history` holds the scalars of this process's steps."""
        self._calls += 1
        if self._calls == 2:  # the first step also compiles
            self._recent.clear()
            self._steps, self._seconds = 0, 0.0
        self._recent.append((steps, seconds))
        self._steps += steps
        self._seconds += seconds
        smoothed = [tag for tag in history[0] if tag.endswith(("loss", "train_error"))]
        for scalars in history:
            self._noise.add(scalars)
            self._noise_of_run.add(scalars)
            for tag in smoothed:
                self._moving.setdefault(tag, MovingAverage(_LOSS_DECAY)).add(scalars[tag])

    @property
    def is_past_first_step(self) -> bool:
        """Until then, the speed says little."""
        return self._calls > 1

    @property
    def secs_per_batch(self) -> float:
        return sum(seconds for _, seconds in self._recent) / max(1, sum(steps for steps, _ in self._recent))

    @property
    def examples_per_sec(self) -> float:
        return self._examples_per_step / self.secs_per_batch

    @property
    def _skips(self) -> dict[str, int]:
        return {"skipped_steps": self.skipped_steps} if self.skipped_steps else {}

    def running_figures(self) -> dict[str, float]:
        """By TensorBoard tag."""
        noise = {"gradient_noise/scale": self._noise.value} if self._noise.value else {}
        moving = {f"{tag}_moving": mean.value for tag, mean in self._moving.items()}
        # Under the validation's tag, so that TensorBoard draws both in one chart.
        accuracy = {"accuracy": 1 - moving["train_error_moving"]} if "train_error_moving" in moving else {}
        return moving | accuracy | noise | self._skips

    def totals(self) -> dict[str, Any]:
        """Of the whole run."""
        noise = self._noise_of_run.value
        return {
            "examples_per_sec": self._steps * self._examples_per_step / self._seconds if self._seconds else None,
            **({"gradient_noise_scale": noise} if noise else {}),
            **self._skips,
        }
