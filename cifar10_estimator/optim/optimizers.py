"""The optimisers. config/tables.py gives each its --optimizer name."""

import dataclasses
from abc import abstractmethod
from collections.abc import Hashable, Sequence

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.contract import Values
from cifar10_estimator.optim.contract import Coupling, GradientTransform, State, Step, Tensors

Move = tuple[Tensor, Sequence[Tensor]]  # what to subtract from a weight, and its slots' new values


class Optimizer(GradientTransform):
    """The transform that turns gradients into what is subtracted from the weights, one weight at a time."""

    coupling = Coupling.PER_WEIGHT
    slots: tuple[str, ...] = ()  # each has its weight's shape, and starts at zero
    decouples_weight_decay = False

    def __init__(self, momentum: float = 0.9) -> None:
        self.momentum = momentum

    @abstractmethod
    def move(self, gradient: Tensor, weight: Tensor, slots: Sequence[Tensor], rate: Tensor) -> Move:
        """What to subtract from the weight, and the new values of its slots."""

    def init(self, weights: Values) -> Values:
        zero = np.float32(0)
        return {f"{name}/{slot}": np.broadcast_to(zero, w.shape) for name, w in weights.items() for slot in self.slots}

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        moves: Tensors = {}
        changes: Tensors = {}
        for name, gradient in gradients.items():
            slots = [f"{name}/{slot}" for slot in self.slots]
            moves[name], values = self.move(gradient, weights[name], [state[slot] for slot in slots], step.rate(name))
            changes |= zip(slots, values, strict=True)
        return moves, changes

    def kind_of(self, weight: str, rank: int) -> Hashable:
        return None if self.coupling is Coupling.ELEMENTWISE else weight


class Sgd(Optimizer):
    coupling = Coupling.ELEMENTWISE

    def move(self, gradient: Tensor, weight: Tensor, slots: Sequence[Tensor], rate: Tensor) -> Move:
        return rate * gradient, []


class Momentum(Optimizer):
    coupling = Coupling.ELEMENTWISE
    slots = ("momentum",)

    def move(self, gradient: Tensor, weight: Tensor, slots: Sequence[Tensor], rate: Tensor) -> Move:
        velocity = self.momentum * slots[0] + gradient
        return rate * velocity, [velocity]


class Nesterov(Momentum):
    def move(self, gradient: Tensor, weight: Tensor, slots: Sequence[Tensor], rate: Tensor) -> Move:
        velocity = self.momentum * slots[0] + gradient
        return rate * (gradient + self.momentum * velocity), [velocity]


class Adam(Optimizer):
    """Kingma and Ba 2015 (arXiv 1412.6980), in the form at the end of their section 2, as TensorFlow has it."""

    coupling = Coupling.ELEMENTWISE
    slots = ("adam_m", "adam_v")
    # In float32 from the start, so that the averages and their correction see the very same decay.
    _SECOND_DECAY, _EPSILON = np.float32(0.999), 1e-8

    def move(self, gradient: Tensor, weight: Tensor, slots: Sequence[Tensor], rate: Tensor) -> Move:
        mean, square = slots
        mean += (gradient - mean) * (1 - np.float32(self.momentum))
        square += (tf.square(gradient) - square) * (1 - self._SECOND_DECAY)
        return mean * rate / (tf.sqrt(square) + self._EPSILON), [mean, square]

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        taken = tf.cast(step.number + 1, tf.float32)
        correction = tf.sqrt(1 - tf.pow(self._SECOND_DECAY, taken)) / (1 - tf.pow(np.float32(self.momentum), taken))
        return super().update(gradients, state, weights, _faster(step, correction))


class AdamW(Adam):
    decouples_weight_decay = True


class Muon(Optimizer):
    """Turns each convolution kernel by about `rate` radians and keeps its norm. Other weights take Adam."""

    slots = ("momentum",)
    _ADAM_RATE = 0.25

    def __init__(self, momentum: float) -> None:
        super().__init__(momentum)
        self._adam = Adam(momentum)

    def move(self, gradient: Tensor, weight: Tensor, slots: Sequence[Tensor], rate: Tensor) -> Move:
        velocity = self.momentum * slots[0] + gradient
        direction = orthogonalise(tf.reshape(gradient + self.momentum * velocity, [-1, weight.shape[-1]]))
        norm = tf.norm(weight)
        moved = weight - tf.reshape(direction, weight.shape) * (rate * norm / min(direction.shape) ** 0.5)
        return weight - moved * (norm / (tf.norm(moved) + 1e-12)), [velocity]

    def init(self, weights: Values) -> Values:
        kernels, others = _kernels_and_others(weights)
        return super().init(kernels) | self._adam.init(others)

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        kernels, others = _kernels_and_others(gradients)
        turns, changes = super().update(kernels, state, weights, step)
        moves, adam_changes = self._adam.update(others, state, weights, _faster(step, self._ADAM_RATE))
        return turns | moves, changes | adam_changes

    def kind_of(self, weight: str, rank: int) -> Hashable:
        return weight if rank == 4 else None


def _faster(step: Step, factor: Tensor) -> Step:
    return dataclasses.replace(step, learning_rate=step.learning_rate * factor)


def _kernels_and_others(values: Tensors) -> tuple[Tensors, Tensors]:
    kernels = {name: value for name, value in values.items() if len(value.shape) == 4}
    return kernels, {name: value for name, value in values.items() if name not in kernels}


def orthogonalise(matrix: Tensor) -> Tensor:
    """Pushes all singular values of [inputs, outputs] towards one, by Jordan et al. 2024's Newton-Schulz steps."""
    a, b, c = 3.4445, -4.7750, 2.0315
    x = matrix / (tf.norm(matrix) + 1e-12)
    for _ in range(3):
        gram = tf.matmul(x, x, transpose_a=True)
        x = a * x + x @ (b * gram + c * gram @ gram)
    return x
