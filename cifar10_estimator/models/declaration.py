"""Finds a network's weights, and how its layers are wired, by tracing it once."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from cifar10_estimator.compat import Tensor, passes_gradient, tf, v1
from cifar10_estimator.models.contract import WeightSpec
from cifar10_estimator.models.recorder import ChannelUse, Recorder

_VALID_NAME = re.compile(r"[A-Za-z0-9][\w.\-/]*", re.ASCII)


def ops_with_gradient(outputs: Iterable[Tensor]) -> set[Any]:
    """Those that the outputs' gradient can reach. It costs far less than building that gradient."""
    reached, frontier = set(), list(outputs)
    while frontier:
        tensor = frontier.pop()
        if tensor.op not in reached and not (tensor.dtype.is_integer or tensor.dtype.is_bool):
            reached.add(tensor.op)
            frontier += tensor.op.inputs if passes_gradient(tensor.op) else ()
    return reached


@dataclass(frozen=True, eq=False)
class LayerCall:
    use: ChannelUse
    inputs: list[Tensor]
    output: Tensor
    weights: list[str]
    ops: range  # positions in the graph of the ops that it made


class Declaration(Recorder):
    """Stands in for the weights, and notes each one that is asked for. Trace within its `graph`."""

    def __init__(self, freeze: str) -> None:
        super().__init__({}, freeze)
        self.graph = tf.Graph()
        self.specs: dict[str, WeightSpec] = {}
        self.calls: list[LayerCall] = []
        self._asked: list[str] = []
        self._names: dict[Any, str] = {}  # by the op that stands in
        self._inside_layer = False

    def weight(self, name: str, spec: WeightSpec, needed: bool) -> Tensor:
        if not _VALID_NAME.fullmatch(name):
            raise ValueError(f"the name {name!r} may hold only letters, digits and _ . - /")
        if self.specs.setdefault(name, spec).shape != spec.shape:
            raise ValueError(f"{name} is used with the shapes {self.specs[name].shape} and {spec.shape}")
        self._asked.append(name)
        stand_in = v1.placeholder(spec.dtype, spec.shape)
        self._names[stand_in.op] = name
        return stand_in

    def finish(self, outputs: list[Tensor]) -> None:
        """Notes which weights the outputs' gradient can reach."""
        self.outputs = outputs
        reached = {self._names.get(op) for op in ops_with_gradient(outputs)}
        self.specs = {name: replace(spec, has_gradient=name in reached) for name, spec in self.specs.items()}

    def layer(self, use: ChannelUse, build: Callable[[], Tensor], arguments: list[Any]) -> Tensor:
        if self._inside_layer:
            return build()
        first_op = self.graph.num_operations()
        first_weight = len(self._asked)
        self._inside_layer = True
        output = build()
        self._inside_layer = False
        inputs = [value for value in arguments if tf.is_tensor(value) and value.shape.rank > 1]
        ops = range(first_op, self.graph.num_operations())
        self.calls.append(LayerCall(use, inputs, output, self._asked[first_weight:], ops))
        return output
