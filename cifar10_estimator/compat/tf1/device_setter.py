"""tf.contrib.training's way of spreading variables over devices."""

from collections.abc import Callable
from typing import Any

from cifar10_estimator.compat import tf


def byte_size_load_fn(op: Any) -> int:
    """The bytes of the variable that `op` makes."""
    shape = tf.TensorShape(op.get_attr("shape"))
    shape.assert_is_fully_defined()
    return shape.num_elements() * op.get_attr("dtype").size


class GreedyLoadBalancingStrategy:
    """A `ps_strategy`: each variable goes to the task that has the least load so far."""

    def __init__(self, num_tasks: int, load_fn: Callable[[Any], float]) -> None:
        self._loads, self._load_fn = [0.0] * num_tasks, load_fn

    def __call__(self, op: Any) -> int:
        task = self._loads.index(min(self._loads))
        self._loads[task] += self._load_fn(op)
        return task
