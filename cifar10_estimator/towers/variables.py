"""A run's variables: one for each vector, and read or written by name as NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cifar10_estimator.compat import tf, v1
from cifar10_estimator.models.contract import Values
from cifar10_estimator.towers.replica import Handles, Layout

GLOBAL_STEP = "global_step"


def fed_variable(name: str, shape: Sequence[int], dtype: Any, is_saved: bool = False) -> Any:
    """Estimator knows of it only if it `is_saved`. Its initializer takes a feed."""
    if tf.executing_eagerly():
        return tf.Variable(tf.zeros(shape, dtype), trainable=False)
    return v1.Variable(v1.placeholder(dtype, shape), name=name, trainable=False, collections=None if is_saved else [])


def assign_arrays(session: Any, pairs: Sequence[tuple[Any, np.ndarray]]) -> None:
    if session:
        session.run([v.initializer for v, _ in pairs], {v.initializer.inputs[1]: array for v, array in pairs})
        return
    for variable, array in pairs:
        variable.assign(array)


class Variables:
    """One replica, or one for each tower. A write goes to all. Eager mode gives no `session`."""

    def __init__(self, layout: Layout, devices: Sequence[Mapping[str, str]]) -> None:
        """`devices` gives each vector's device in each replica."""
        self.layout = layout
        self.replicas: list[dict[str, Any]] = [{} for _ in devices]
        for number, (replica, device) in enumerate(zip(self.replicas, devices)):
            for first, vector in layout.items():
                with tf.device(device[first]):
                    name = f"replica_{number}/{first}" if number else first
                    replica[first] = fed_variable(name, vector.shape, vector.dtype, is_saved=not number)
        self.handles: list[Handles] = [{name: each.handle for name, each in own.items()} for own in self.replicas]
        self.step = tf.Variable(0, dtype=tf.int64) if tf.executing_eagerly() else v1.train.get_or_create_global_step()
        self.saved = {**self.replicas[0], GLOBAL_STEP: self.step}

    def read(self, session: Any = None, replica: int = 0) -> Values:
        wanted = {**self.replicas[replica], GLOBAL_STEP: self.step}
        found = session.run(wanted) if session else {name: variable.numpy() for name, variable in wanted.items()}
        values = {GLOBAL_STEP: found[GLOBAL_STEP]}
        for first, vector in self.layout.items():
            values |= vector.split_arrays(found[first])
        return values

    def write(self, values: Values, session: Any = None) -> None:
        """`values` may be any part of the state."""
        given = {first: each for first, each in self.layout.items() if not values.keys().isdisjoint(each.shapes)}
        if any(name not in values for vector in given.values() for name in vector.shapes):
            values = self.read(session) | values
        joined = {first: vector.join_arrays(values) for first, vector in given.items()}
        pairs = [(replica[first], array) for replica in self.replicas for first, array in joined.items()]
        assign_arrays(session, pairs + ([(self.step, values[GLOBAL_STEP])] if GLOBAL_STEP in values else []))
