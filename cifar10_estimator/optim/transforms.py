"""What happens to gradients on their way to the optimiser."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.errors import UserError
from cifar10_estimator.models.contract import Values
from cifar10_estimator.optim.contract import Coupling, GradientTransform, State, Step, Tensors
from cifar10_estimator.towers.vectors import Vector, on_device_of, squared_norm


def joined_state(*parts: Values) -> Values:
    state: Values = {}
    for part in parts:
        if shared := state.keys() & part.keys():
            name = min(shared)
            raise UserError(f"Two parts of the update both keep {name}; give your transform's state another name.")
        state |= part
    return state


class Chain(GradientTransform):
    """Each transform takes the one before's output. Any that is None is left out."""

    def __init__(self, *transforms: GradientTransform | None) -> None:
        self._transforms = [transform for transform in transforms if transform]
        self.coupling = max((transform.coupling for transform in self._transforms), default=Coupling.ELEMENTWISE)

    def init(self, weights: Values) -> Values:
        return joined_state(*(transform.init(weights) for transform in self._transforms))

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        changes: Tensors = {}
        for transform in self._transforms:
            gradients, own = transform.update(gradients, state, weights, step)
            changes |= own
        return gradients, changes

    def kind_of(self, weight: str, rank: int) -> Hashable:
        return tuple(transform.kind_of(weight, rank) for transform in self._transforms)


@dataclass
class OnWorker(GradientTransform):
    """Each of `workers` has its own copy of a transform's state, and this is worker `index`."""

    transform: GradientTransform
    names: Sequence[str] = ()  # of its state
    index: int = 0
    workers: int = 1

    def _name_on(self, worker: int, name: str) -> str:
        return f"{name}/worker_{worker}" if worker else name

    def names_on(self, worker: int) -> list[str]:
        return [self._name_on(worker, name) for name in self.names]

    def workers_beyond(self, stored: Values) -> list[int]:
        """Those whose state a checkpoint holds, and that this run lacks."""
        later = itertools.count(self.workers) if self.names else ()
        return list(itertools.takewhile(lambda worker: self._name_on(worker, self.names[0]) in stored, later))

    def init(self, weights: Values) -> Values:
        first = self.transform.init(weights)
        return {self._name_on(worker, name): value for worker in range(self.workers) for name, value in first.items()}

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        """The new state has all of this worker's entries."""
        own = {
            name: state[self._name_on(self.index, name)]
            for name in self.names
            if self._name_on(self.index, name) in state
        }
        gradients, changes = self.transform.update(gradients, ChainMap(own, cast(Tensors, state)), weights, step)
        return gradients, {self._name_on(self.index, name): value for name, value in (own | changes).items()}

    def kind_of(self, weight: str, rank: int) -> Hashable:
        return self.transform.kind_of(weight, rank)


@dataclass
class WeightDecay(GradientTransform):
    """Adds the gradient of an L2 penalty. If `decoupled`, it follows the optimiser, and so applies the rate itself."""

    names: Collection[str]
    factor: Callable[[Tensor], Tensor]  # of the step's number
    decoupled: bool = False
    coupling = Coupling.ELEMENTWISE

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        factor = self.factor(step.number)
        decayed = {
            name: gradient + (step.rate(name) * factor if self.decoupled else factor) * weights[name]
            for name, gradient in gradients.items()
            if name in self.names
        }
        return gradients | decayed, {}

    def kind_of(self, weight: str, rank: int) -> Hashable:
        return weight in self.names

    def penalty(self, state: State, names: Iterable[str], number: Tensor) -> Tensor:
        """What these weights add to the loss."""
        return self.factor(number) / 2 * squared_norm(state[name] for name in names if name in self.names)


@dataclass
class Scale(GradientTransform):
    factor: Callable[[Tensor], Tensor]  # of the step's number
    coupling = Coupling.ELEMENTWISE

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        factor = self.factor(step.number)
        return {name: gradient * factor for name, gradient in gradients.items()}, {}

    def kind_of(self, weight: str, rank: int) -> Hashable:
        return None


@dataclass
class ClipByGlobalNorm(GradientTransform):
    limit: float
    coupling = Coupling.ELEMENTWISE

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        factor = self.limit / tf.maximum(step.global_norm(gradients), self.limit)
        return {name: gradient * factor for name, gradient in gradients.items()}, {}

    def kind_of(self, weight: str, rank: int) -> Hashable:
        return None


@dataclass
class AddNoise(GradientTransform):
    """Gaussian noise that depends only on the seed, `key` and the step, so that every replica adds the same."""

    deviation: Callable[[Tensor], Tensor]  # of the step's number
    key: int  # of 32 bits, whose low 16 are free for the draw's number
    draws: Sequence[Vector]  # the weights that each is for
    coupling = Coupling.PER_WEIGHT

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        noise: Tensors = {}
        deviation = self.deviation(step.number)
        for number, vector in enumerate(self.draws):
            if here := [name for name in vector.shapes if name in gradients]:
                with on_device_of(gradients[here[0]]):
                    seed = tf.stack([tf.cast(step.seed, tf.int64) * 2**32 + (self.key | number), step.number])
                    noise |= vector.split(tf.random.stateless_normal([vector.size], seed, stddev=deviation))
        return {name: gradient + noise[name] for name, gradient in gradients.items()}, {}
