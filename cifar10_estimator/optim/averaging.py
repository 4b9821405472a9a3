"""Moving averages: of batch norm's statistics, and under --moving-average-decay of the weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.contract import Values
from cifar10_estimator.optim.contract import State, Step, StepExtension, Tensors


def update_moving_averages(
    state: State, values: Tensors, decay: float, step: Tensor, fixed_decays: Mapping[str, float] | None = None
) -> Tensors:
    """The decay rises from 0, so an average never remembers its initial value, and soon forgets early steps.

    One with an initial value worth keeping, as from a trained model, has a fixed decay instead.
    """
    step, fixed = tf.cast(step, tf.float32), fixed_decays or {}
    share = 1 - tf.minimum(decay, step / (step + 9))
    return {
        name: state[name] - (1 - fixed[name] if name in fixed else share) * (state[name] - value)
        for name, value in values.items()
    }


def _average_name(weight: str) -> str:
    return f"{weight}/average"


@dataclass
class WeightAveraging(StepExtension):
    decay: float

    def init(self, weights: Values) -> Values:
        return {_average_name(name): value for name, value in weights.items()}

    def update(self, state: State, weights: Tensors, step: Step) -> Tensors:
        return update_moving_averages(state, self.init(weights), self.decay, step.number)


def averaged(weights: Values, stored: Values) -> Values:
    """Each weight's average in its place, where the checkpoint has one."""
    return {name: stored.get(_average_name(name), value) for name, value in weights.items()}
