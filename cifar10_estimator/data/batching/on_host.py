"""Runs the TensorFlow functions that augment a batch on the CPU, from arrays to an array."""

import functools
from collections.abc import Callable

import numpy as np

from cifar10_estimator.compat import Tensor, callers_thread_session, tf, v1


def run(function: Callable[..., Tensor], *arrays: np.ndarray) -> np.ndarray:
    specs = (tf.TensorSpec(array.shape, array.dtype) for array in arrays)
    return _compiled(function, *specs)(*arrays)


@functools.lru_cache(32)
def _compiled(function: Callable[..., Tensor], *specs: tf.TensorSpec) -> Callable[..., np.ndarray]:
    """Without XLA, a shift and a flip would take several per cent of a small network's step."""
    with tf.Graph().as_default():
        given = [v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        result = tf.function(function, jit_compile=True, autograph=False)(*given)
        return callers_thread_session().make_callable(result, given)
