"""The optimisers. config/tables.py gives each its --optimizer name."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.contract import Values
from cifar10_estimator.optim.contract import Coupling, GradientTransform, State, Step, Tensors
from cifar10_estimator.towers.vectors import on_device_of

_LEAST_FILLED = 2 / 3  # of a batch of matrices, the share that is not padding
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


class Muon(GradientTransform):
    """Turns each convolution kernel by about `rate` radians and keeps its norm. Other weights take Adam."""

    coupling = Coupling.PER_WEIGHT
    decouples_weight_decay = False
    _ADAM_RATE = 0.25

    def __init__(self, momentum: float) -> None:
        self._nesterov, self._adam = Nesterov(momentum), Adam(momentum)

    def init(self, weights: Values) -> Values:
        kernels, others = _kernels_and_others(weights)
        return self._nesterov.init(kernels) | self._adam.init(others)

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        kernels, others = _kernels_and_others(gradients)
        directions, changes = self._nesterov.update(kernels, state, weights, Step(step.number, 1.0))
        moves, adam_changes = self._adam.update(others, state, weights, _faster(step, self._ADAM_RATE))
        for names in _alike(kernels):
            with on_device_of(kernels[names[0]]):
                own, towards = ([each[name] for name in names] for each in (weights, directions))
                moves |= zip(names, _turns(own, towards, [step.rate(name) for name in names]))
        return {name: moves[name] for name in gradients}, changes | adam_changes

    def kind_of(self, weight: str, rank: int) -> Hashable:
        return weight if rank == 4 else None


def _faster(step: Step, factor: Tensor) -> Step:
    return dataclasses.replace(step, learning_rate=step.learning_rate * factor)


def _kernels_and_others(values: Tensors) -> tuple[Tensors, Tensors]:
    kernels = {name: value for name, value in values.items() if len(value.shape) == 4}
    return kernels, {name: value for name, value in values.items() if name not in kernels}


def _inputs(kernel: Tensor) -> int:
    return math.prod(kernel.shape[:-1])


def _alike(kernels: Tensors) -> list[list[str]]:
    """Those that are turned as one batch: on one device, with equally many outputs, and with little padding."""
    groups: dict[Hashable, list[list[str]]] = {}
    for name in sorted(kernels, key=lambda name: -_inputs(kernels[name])):
        own = groups.setdefault((kernels[name].device, kernels[name].shape[-1]), [[]])
        inputs = [_inputs(kernels[each]) for each in (*own[-1], name)]
        if sum(inputs) < _LEAST_FILLED * len(inputs) * inputs[0]:
            own.append([])
        own[-1].append(name)
    return [names for own in groups.values() for names in own]


def _norms(matrices: Tensor) -> Tensor:
    return tf.sqrt(tf.reduce_sum(tf.square(matrices), [-2, -1], keepdims=True))


def _turns(kernels: list[Tensor], directions: list[Tensor], rates: list[Tensor]) -> list[Tensor]:
    """What to subtract from each kernel. Rows of zeros give all the first one's shape, and stay zero."""
    inputs, outputs = list(map(_inputs, kernels)), kernels[0].shape[-1]

    matrices = (tf.reshape(each, [-1, outputs]) for each in (*kernels, *directions))
    both = tf.stack([tf.pad(each, [(0, inputs[0] - each.shape[0]), (0, 0)]) for each in matrices])
    (before, towards), (norms, lengths) = tf.split(both, 2), tf.split(_norms(both), 2)
    sizes = tf.stack([rate / min(rows, outputs) ** 0.5 for rate, rows in zip(rates, inputs)])[:, None, None]
    turns = orthogonalise(towards / (lengths + 1e-12)) * (sizes * norms)
    factors = tf.unstack(tf.reshape(norms / (_norms(before - turns) + 1e-12), [-1]))
    return [
        kernel - (kernel - tf.reshape(turn[: _inputs(kernel)], kernel.shape)) * factor
        for kernel, turn, factor in zip(kernels, tf.unstack(turns), factors)
    ]


def orthogonalise(x: Tensor) -> Tensor:
    """Pushes the singular values of [..., inputs, outputs] from at most one towards one, by Jordan et al. 2024's
    Newton-Schulz steps.
    """
    a, b, c = 3.4445, -4.7750, 2.0315
    # A step is x (a + bG + cG²). With the square completed and c taken into x, a GPU runs nothing but the products.
    identity, x = tf.eye(x.shape[-1], batch_shape=x.shape[:-2]), x * c**0.25
    within, beside = b / (2 * c**0.5) * identity, (a - b * b / (4 * c)) * identity
    for _ in range(3):
        root = tf.matmul(x, x, transpose_a=True) + within
        x = x @ (root @ root + beside)
    return x / c**0.25
