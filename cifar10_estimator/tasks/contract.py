"""The Task contract: all that depends on the kind of label."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from cifar10_estimator.compat import Tensor
from cifar10_estimator.data.contract import Batch

LOGITS = "logits"  # the output that a task's loss and predictions are made from
PENALTY = "penalty"  # an output of a training pass: what the model's own regularisers add to the loss


@dataclass(frozen=True)
class Objective:
    """A loss, and the weights that it trains: those whose names start with `prefix`."""

    prefix: str
    metrics: tuple[str, ...]  # the first is the loss
    measure: Callable[[Mapping[str, Tensor], Batch], list[Tensor]]  # (outputs, batch) → each metric, by example


class Metric(NamedTuple):
    name: str
    higher_is_better: bool
    style: str  # how a value is formatted

    def shown(self, value: float) -> str:
        return f"{self.name} {value:{self.style}}"

    def beats(self, value: float, other: float) -> bool:
        return value > other if self.higher_is_better else value < other


class Evaluator(Protocol):
    """Scores a model in NumPy, a batch at a time."""

    def update(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns each example's loss."""

    def metrics(self) -> dict[str, Any]:
        """Of the examples so far, which may be none: `loss`, `examples`, the best metric and any others, in NumPy."""

    def mistakes(self) -> list[tuple[int, dict[str, Any]]]:
        """The worst examples, by position, each with what went wrong."""

    def details(self) -> dict[str, Any]:
        """What `evaluate` adds to the metrics."""


class Task(Protocol):
    outputs: int  # the width of the model's head
    best: Metric | None  # by which checkpoints are compared; None where nothing is validated
    samples: Batch | None = None  # fixed inputs whose outputs are pictured, where the model makes images

    def objectives(self, has_penalty: bool = False) -> Sequence[Objective]:
        """A training step makes one update for each, in this order."""

    def predictions(self, logits: Tensor) -> dict[str, Tensor]:
        """What an export gives, by name."""

    def close_calls(self, logits: np.ndarray) -> np.ndarray:
        """Which examples' predictions might be others, had the logits not been computed in 16 bits."""
        return np.ones(len(logits), bool)

    def evaluator(self) -> Evaluator: ...
