"""Finds a network's weights, and how its layers are wired, by tracing it once."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.layers import Layers, Place, WeightSpec

_VALID_NAME = re.compile(r"[A-Za-z0-9][\w.\-/]*", re.ASCII)


@dataclass(frozen=True, eq=False)
class LayerCall:
    role: str
    inputs: list[Tensor]
    output: Tensor
    weights: list[str]
    ops: range  # positions in the graph of the ops that it made


class Declaration(Layers):
    """Stands in for the weights, and notes each one that is asked for."""

    def __init__(self) -> None:
        super().__init__({}, Backend(), 1e-5, Place(0, tf.constant(0, tf.int64), 0, 2))
        self.specs: dict[str, WeightSpec] = {}
        self.calls: list[LayerCall] = []
        self._asked: list[str] = []
        self._inside_layer = False

    def _get(self, name: str, spec: WeightSpec) -> Tensor:
        name = self._prefix + name
        if not _VALID_NAME.fullmatch(name):
            raise ValueError(f"the name {name!r} may hold only letters, digits and _ . - /")
        if self.specs.setdefault(name, spec).shape != spec.shape:
            raise ValueError(f"{name} is used with the shapes {self.specs[name].shape} and {spec.shape}")
        self._asked.append(name)
        return tf.compat.v1.placeholder(tf.float32, spec.shape)

    def _call(self, role: str, layer: Callable[[], Tensor], arguments: list[Any]) -> Tensor:
        if self._inside_layer:
            return layer()
        graph = tf.compat.v1.get_default_graph()
        first_op, first_weight, self._inside_layer = graph.num_operations(), len(self._asked), True
        output = layer()
        self._inside_layer = False
        inputs = [value for value in arguments if tf.is_tensor(value) and value.shape.rank > 1]
        ops = range(first_op, graph.num_operations())
        self.calls.append(LayerCall(role, inputs, output, self._asked[first_weight:], ops))
        return output
