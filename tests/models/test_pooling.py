"""The max pool that XLA gets, against TensorFlow's own."""

import numpy as np
import pytest

from cifar10_estimator.compat import tf
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.batch_norm import Norm, batch_norm
from cifar10_estimator.models.contract import Context


def outputs_and_gradients(layer, backend, x, *weights):
    @tf.function(jit_compile=backend.is_compiled, autograph=False)
    def run(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = backend.as_last(layer(backend, backend.from_last(inputs[0]), *inputs[1:]))
            loss = y * np.random.default_rng(0).integers(1, 9, y.shape).astype(np.float32)
        return [y, *tape.gradient(loss, inputs)]

    return run(x, *weights)


def compiled(channels_first):
    return Backend(channels_first, has_channels_first_ops=True, is_compiled=True)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "channels_first"),
    [(3, 2, 1, True), (3, 2, None, False), (2, 2, 0, True), (2, 2, None, True), (3, 1, 1, False), (2, 3, 0, False)],
)
def test_the_first_of_equal_pixels_gets_the_gradient(size, stride, padding, channels_first):
    def pool(backend, x):
        if backend.is_compiled or not padding:
            return backend.max_pool(x, size, stride, padding)
        return tf.nn.max_pool2d(tf.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-9), size, stride, "VALID")

    x = np.random.default_rng(1).integers(-3, 1, (2, 7, 10, 3)).astype(np.float32)
    for actual, expected in zip(*(outputs_and_gradients(pool, b, x) for b in (compiled(channels_first), Backend()))):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("channels_first", [False, True])
def test_pooling_before_the_norm_changes_nothing_whatever_its_sign(channels_first):
    def stem(backend, x, gamma, beta):
        y, _ = batch_norm(Context(backend), x, Norm(gamma, beta, 1e-3, None), relu=True)
        y = backend.max_pool(y, 3, 2, 1)
        assert any(op.type == "Rsqrt" for op in y.graph.get_operations()) == backend.is_compiled
        return y

    given = np.random.default_rng(2).normal(1, 2, (3, 9, 8, 4)), [1.5, -0.7, 0.2, -2], [0, 0.5, -0.3, -1]
    found = (outputs_and_gradients(stem, b, *map(np.float32, given)) for b in (compiled(channels_first), Backend()))
    for actual, expected in zip(*found):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
