"""Users' own transforms and optimisers, held to the contract with plain messages."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config import references
from cifar10_estimator.errors import UserError, as_users_fault, listed
from cifar10_estimator.models.contract import Values
from cifar10_estimator.optim.contract import GradientTransform, State, Step, Tensors
from cifar10_estimator.optim.optimizers import Optimizer


@dataclasses.dataclass
class _Function(GradientTransform):
    function: Callable[[Tensors, Step], Tensors]

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        return self.function(gradients, step), {}


class UsersTransform(GradientTransform):
    def __init__(self, reference: str, flag: str, may_overflow: bool = False, momentum: float | None = None) -> None:
        """With a `momentum`, it must be an optimiser."""
        self._arguments = (reference, flag, may_overflow, momentum)
        self._name = f"{flag}={reference}"
        self._may_overflow = may_overflow
        kind: type = GradientTransform if momentum is None else Optimizer
        found = references.instance(reference, flag, kind, *[momentum][: momentum is not None])
        if momentum is None and callable(found) and not isinstance(found, type) and kind not in type(found).__mro__:
            found = _Function(found)
        if kind not in type(found).__mro__:
            raise UserError(f"{self._name} is not one; subclass cifar10_estimator.{kind.__name__}.")
        self._own, self.coupling = found, found.coupling
        self.decouples_weight_decay = getattr(found, "decouples_weight_decay", False)

    def __reduce__(self) -> tuple[Any, ...]:
        return UsersTransform, self._arguments  # another process has to find the user's module again

    def init(self, weights: Values) -> Values:
        with as_users_fault(f"{self._name} fails in init", "correct it"):
            return {name: np.asarray(value, np.float32) for name, value in self._own.init(weights).items()}

    def kind_of(self, weight: str, rank: int) -> Hashable:
        return self._own.kind_of(weight, rank)

    def _checked(self, values: Tensors, like: State) -> Tensors:
        values = {name: tf.cast(value, tf.float32) for name, value in values.items()}
        for name, value in values.items():
            if name not in like:
                raise UserError(f"{self._name} returns {name}, which is no gradient and not from its init; correct it.")
            if not value.shape.is_compatible_with(like[name].shape):
                raise UserError(f"{self._name} gives {name} the shape {value.shape}; keep it {like[name].shape}.")
        return {name: tf.ensure_shape(value, like[name].shape) for name, value in values.items()}

    def update(self, gradients: Tensors, state: State, weights: Tensors, step: Step) -> tuple[Tensors, Tensors]:
        with as_users_fault(f"{self._name} fails", "correct it"):
            changed, own = self._own.update(dict(gradients), state, dict(weights), step)
            changed, own = self._checked(changed, gradients), self._checked(own, state)
        if missing := [name for name in gradients if name not in changed]:
            raise UserError(f"{self._name} returns nothing for {listed(missing, 3)}; return every gradient.")
        if self._may_overflow:  # it may have hidden an overflow, and the step must still be skipped
            is_finite = tf.math.is_finite(step.global_norm(gradients))
            changed = {name: tf.where(is_finite, value, np.float32(np.nan)) for name, value in changed.items()}
        return {name: changed[name] for name in gradients}, own


def users_schedule(reference: str, flag: str) -> Callable[[Tensor], Tensor]:
    function = references.load(reference, flag)

    def schedule(step: Tensor) -> Tensor:
        with as_users_fault(f"{flag}={reference} fails", "make it a function from the step, a tensor, to one number"):
            return tf.ensure_shape(tf.cast(function(tf.cast(step, tf.float32)), tf.float32), [])

    return schedule
