"""A model's inference in plain TensorFlow on the CPU, from and to NumPy arrays."""

from collections.abc import Mapping
from typing import Any

from cifar10_estimator.compat import Tensor, cpu_session, tf, v1
from cifar10_estimator.data.contract import Batch
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.contract import DEFAULT_SIGNATURE, Context, Model, Values


def _placeholders(specs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: v1.placeholder(spec.dtype, spec.shape) for name, spec in specs.items()}


class PlainModel:
    """It is built once, for any weights."""

    def __init__(self, model: Model, channels_first: bool = False) -> None:
        with tf.Graph().as_default():
            self._weights, self._inputs = map(
                _placeholders, (model.weights, model.signatures[DEFAULT_SIGNATURE].inputs)
            )
            self._outputs = model.apply(self._weights, self._inputs, Context(Backend(channels_first))).outputs
            self._session = cpu_session(plain=True)

    def __call__(self, weights: Values, inputs: Batch) -> Values:
        feeds = {self._weights[name]: value for name, value in weights.items()}
        return self._session.run(self._outputs, feeds | {self._inputs[name]: each for name, each in inputs.items()})
