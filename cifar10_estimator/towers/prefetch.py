"""Copies the next step's slices to their towers while this step runs."""

from typing import Any

from cifar10_estimator.compat import Tensor, tf


class DevicePrefetch:
    """Run `puts` once before the first step, and then with every step."""

    def __init__(self) -> None:
        self.puts: list[Any] = []

    def __call__(self, upcoming: Tensor, device: str) -> Tensor:
        """Returns the value that `upcoming` had one step earlier, on `device`."""
        name = f"prefetch_{len(self.puts)}"
        with tf.device(device):
            self.puts.append(tf.raw_ops.Stage(values=[upcoming], shared_name=name))
            with tf.control_dependencies([upcoming]):  # so that no part of a step runs once the input has ended
                (current,) = tf.raw_ops.Unstage(dtypes=[upcoming.dtype], shared_name=name)
        current.set_shape(upcoming.shape)
        return current
