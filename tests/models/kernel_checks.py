"""What the tests of the CPU kernels share."""

import numpy as np

from cifar10_estimator.compat import tf

# Of the largest value. Storing one in bfloat16 moves it by up to 2⁻⁸, and the factors of a product are rounded too.
TOLERANCES = {tf.float32: 1e-5, tf.bfloat16: 3 * 2**-8}


def with_gradients(function, inputs, dy):
    with tf.GradientTape() as tape:
        tape.watch(inputs := [tf.convert_to_tensor(value) for value in inputs])
        y = function(*inputs)
    return [y, *tape.gradient(y, inputs, tf.cast(dy, y.dtype))]


def in_graph(function, inputs, dy):
    """Only there do the ops take over each other's work."""
    return tf.function(lambda inputs: with_gradients(function, inputs, dy), autograph=False)(inputs)


def in_float64(function, inputs, dy):
    return with_gradients(function, [tf.cast(each, tf.float64) for each in inputs], dy)


def assert_close(actual, expected, tolerance=1e-5, around_zero=0):
    for mine, theirs in zip(actual, expected, strict=True):
        allowed = tolerance * np.abs(theirs).max() or around_zero
        np.testing.assert_allclose(np.float64(mine), theirs, rtol=0, atol=allowed, strict=False)
