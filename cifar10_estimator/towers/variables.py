"""A run's variables: placed by name, and read or written as NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cifar10_estimator.compat import tf, v1

Values = dict[str, np.ndarray]


class Variables:
    """One copy, or one for each tower. Only the first is saved; a write goes to all."""

    def __init__(
        self, layout: Mapping[str, tuple[tuple[int, ...], Any]], homes: Sequence[Mapping[str, str]], step: Any = None
    ) -> None:
        """`layout` gives each name's shape and dtype. `step` is Estimator's own global step, if there is one."""
        self.replicas: list[dict[str, Any]] = [{} for _ in homes]
        for number, (replica, home) in enumerate(zip(self.replicas, homes)):
            for name, (shape, dtype) in layout.items():
                with tf.device(home[name]):
                    if tf.executing_eagerly():
                        replica[name] = tf.Variable(tf.zeros(shape, dtype), trainable=False)
                    else:
                        replica[name] = v1.Variable(
                            v1.placeholder(dtype, shape),
                            name=f"replica_{number}/{name}" if number else name,
                            trainable=False,
                            collections=[] if number else None,
                        )
        if step is None:
            step = tf.Variable(0, dtype=tf.int64) if tf.executing_eagerly() else v1.train.get_or_create_global_step()
        self.step = step
        self.saved = {**self.replicas[0], "global_step": step}

    def read(self, session: Any = None) -> Values:
        return session.run(self.saved) if session else {name: v.numpy() for name, v in self.saved.items()}

    def write(self, values: Mapping[str, np.ndarray], session: Any = None) -> None:
        pairs = [
            (variable, values[name])
            for replica in (self.saved, *self.replicas[1:])
            for name, variable in replica.items()
            if name in values
        ]
        if session:
            feeds = {variable.initializer.inputs[1]: value for variable, value in pairs}
            session.run([variable.initializer for variable, _ in pairs], feeds)
        else:
            for variable, value in pairs:
                variable.assign(value)
