"""The GradientTransform and StepExtension contracts.

State is one flat mapping by checkpoint name. An entry named `<weight>/<anything>` is a slot of that weight, and
lives on the weight's device or shard. Nothing here changes state: each function returns the entries that are new.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.contract import Model, Values
from cifar10_estimator.towers.vectors import squared_norm

Tensors = dict[str, Tensor]
State = Mapping[str, Tensor]


@dataclass(frozen=True)
class Step:
    """What an update knows of the step that it is part of."""

    number: Tensor  # int64: how many steps were taken before it
    learning_rate: Tensor
    rate_factors: Mapping[str, float] = field(default_factory=dict)
    sum_over_shards: Callable[[Tensor], Tensor] = lambda own: own
    seed: Tensor = 0  # the run's

    def rate(self, weight: str) -> Tensor:
        """The learning rate of one weight."""
        factor = self.rate_factors.get(weight, 1)
        return self.learning_rate if factor == 1 else self.learning_rate * factor

    def global_norm(self, tensors: Tensors) -> Tensor:
        """The norm over the whole model, also where this process holds only a shard of it."""
        return tf.sqrt(self.sum_over_shards(squared_norm(tensors.values())))


class Coupling(IntEnum):
    """Which numbers a transform must see together. That decides where the model may be cut into shards."""

    ELEMENTWISE = 0  # none; it may be given a flat piece of a weight, under that weight's name
    PER_WEIGHT = 1
    WHOLE_MODEL = 2


class GradientTransform(Protocol):
    """A pure function from gradients to gradients. They chain; the last one's output is subtracted from the weights.

    Subclass it to inherit the defaults. `Step.global_norm` does not count towards its `coupling`.
    """

    coupling: Coupling = Coupling.WHOLE_MODEL

    def init(self, weights: Values) -> Values:
        """Its first state, given the trainable weights."""
        return {}

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """New gradients, and its new state. `gradients` and `weights` may be only some of the model's."""

    def kind_of(self, weight: str, rank: int) -> Hashable:
        """Weights of one kind get the same element-wise treatment. They come as one vector, named as the first."""
        return weight


class RunOutline(NamedTuple):
    model: Model
    total_steps: int
    dtype: Any  # that the towers compute in


class StepExtension:
    """A feature with state of its own, around the update. jobs/extensions.py lists them.

    It is part of every update. So it must be element-wise: it may be given vectors of many weights, or a shard.
    """

    def init(self, weights: Values) -> Values:
        """Its first state, given the trainable weights."""
        return {}

    def transform_weights(self, weights: Tensors, state: State) -> Tensors:
        """The weights as the towers use them. Gradients flow back through it."""
        return weights

    def update(self, state: State, weights: Tensors, step: Step) -> Tensors:
        """Its new state, given the weights that the step has just made."""
        return {}

    def scalars(self, state: State, steps_taken: Tensor) -> Tensors:
        """Numbers for TensorBoard, by tag."""
        return {}


class PeriodicExtension(StepExtension, ABC):
    """One whose `update` runs only after some steps, outside XLA, and on the whole model by name."""

    @abstractmethod
    def is_due(self, steps_taken: Tensor) -> Tensor:
        """Element-wise: it may be asked about many steps at once."""


class Variant:
    """What the job must know of an extension that makes another kind of model. This one is the usual kind."""

    label = ""  # a checkpoint competes for `best` only with those of its kind
    settled_step = 0  # and only from this step on

    def warnings(self, resumed: Values | None) -> list[str]:
        """What the user should hear as a run starts, from nothing or from a checkpoint."""
        return []

    def results(self, weights: Values) -> dict[str, float]:
        """Its entries in result.json, given the final weights."""
        return {}
