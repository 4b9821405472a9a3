"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.optim.contract import State, Tensors

SCALE, _STEADY_STEPS = "loss_scale/scale", "loss_scale/steady_steps"
FIRST_STATE = {SCALE: np.array(2.0**12, np.float32), _STEADY_STEPS: np.array(0, np.float32)}
_STEPS_BEFORE_DOUBLING = 1000


def unless_overflowed(changes: Tensors, state: State, norm: Tensor) -> Tensors:
    """An overflow is routine: the update is skipped and the scale halved."""
    # No tf.cond: every replica and shard runs the same ops, and decides alike.
    finite, steady = tf.math.is_finite(norm), state[_STEADY_STEPS] + 1
    doubles = steady >= _STEPS_BEFORE_DOUBLING
    return {name: tf.where(finite, value, state[name]) for name, value in changes.items()} | {
        SCALE: tf.where(finite, state[SCALE] * tf.where(doubles, 2.0, 1.0), tf.maximum(state[SCALE] / 2, 1.0)),
        _STEADY_STEPS: tf.where(finite & ~doubles, steady, 0.0),
    }
