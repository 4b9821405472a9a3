"""The CPU kernels for functions, gates, layer norm and attention, against TensorFlow's ops in float64."""

import collections
import functools

import numpy as np
import pytest

from cifar10_estimator.compat import tf
from cifar10_estimator.kernels import loading, ops, tokens
from cifar10_estimator.models.backend import Backend
from tests.models.kernel_checks import TOLERANCES, assert_close, in_float64, in_graph, with_gradients

pytestmark = pytest.mark.skipif(not loading.usable(), reason="the kernels need Linux, on Arm or with AVX2")

OWN, PLAIN = Backend(own_kernels=True), Backend()
FUNCTIONS = ["relu", "silu", "gelu", "hard_swish"]
ONE_ROUNDING = {tf.float32: 2e-6, tf.bfloat16: 2**-8}


def plain_layer_norm(x, gamma, beta):
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    return (x - mean) / tf.sqrt(variance + 1e-3) * gamma + beta


@pytest.mark.parametrize("shape", [(1, 3), (7, 3, 37), (2, 5, 9, 16), (700, 200)])
def test_layer_norm_and_its_gradients(normal, dtype, shape):
    inputs, dy = [tf.cast(3 * normal(*shape) + 5, dtype), *normal(2, shape[-1])], normal(*shape)
    found = with_gradients(functools.partial(tokens.layer_norm, epsilon=1e-3), inputs, dy)
    assert_close(found, in_float64(plain_layer_norm, inputs, dy), ONE_ROUNDING[dtype])


def test_layer_norm_takes_no_rows():
    found = with_gradients(
        lambda *given: tokens.layer_norm(*given, 1), [tf.zeros([0, 2]), *tf.ones([2, 2])], np.zeros((0, 2))
    )
    assert found[2].numpy().tolist() == [0, 0]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_and_its_slope(normal, dtype, function):
    x, dy = tf.cast(4 * normal(5, 301, 37), dtype), normal(5, 301, 37)
    own, plain = (functools.partial(backend.activate, function=function) for backend in (OWN, PLAIN))
    assert_close(with_gradients(own, [x], dy), in_float64(plain, [x], dy), ONE_ROUNDING[dtype])

    extremes = tf.cast([[[-1e30, -40, 0, 40, 2.0**100, np.nan]]], dtype)
    y, slope = (np.float64(each).ravel() for each in with_gradients(own, [extremes], np.ones(extremes.shape)))
    np.testing.assert_allclose(y, [0, 0, 0, 40, 2.0**100, np.nan], 1e-6, 1e-7)
    np.testing.assert_allclose(slope[[0, 1, 3, 4]], [0, 0, 1, 1], 1e-6, 1e-7)


@pytest.mark.parametrize("function", ["silu", "gelu"])
def test_small_values_of_a_function_are_as_exact_as_large_ones(dtype, function):
    x = tf.cast(np.linspace(-12, 12, 24001)[None, None], dtype)
    own, plain = (functools.partial(backend.activate, function=function) for backend in (OWN, PLAIN))
    for found, exact in zip(with_gradients(own, [x], np.ones(x.shape)), in_float64(plain, [x], np.ones(x.shape))):
        np.testing.assert_allclose(np.float64(found), exact, 1.1 * ONE_ROUNDING[dtype], ONE_ROUNDING[dtype] / 1.5)


@pytest.mark.parametrize("colours", [1, 3])
def test_pixels_are_standardised_by_colour(colours):
    images = np.random.default_rng(0).integers(256, size=(2, 5, 7, colours))
    mean, deviation = [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
    found = OWN.standardise(tf.cast(images, tf.float32), mean, deviation)
    np.testing.assert_allclose(found, (images / 255 - mean) / deviation, atol=2e-6)


@pytest.mark.parametrize(
    ("images", "queries", "keys", "heads", "depth"),
    [(1, 1, 1, 1, 1), (3, 1, 50, 2, 64), (9, 17, 17, 3, 5), (2, 197, 197, 2, 64), (1, 101, 290, 3, 37)],
)
def test_attention_and_its_gradients(normal, dtype, images, queries, keys, heads, depth):
    inputs = [tf.cast(2 * normal(images, count, heads * depth), dtype) for count in (queries, keys, keys)]
    dy = normal(*inputs[0].shape)
    expected = in_float64(functools.partial(PLAIN.attend, heads=heads), inputs, dy)
    found = in_graph(functools.partial(tokens.attention, heads=heads), inputs, dy)
    # With one key, the scores' gradient is a difference of equal terms, and only their rounding is left.
    assert_close(found, expected, TOLERANCES[dtype], around_zero=np.finfo(np.float32).eps)


def test_attention_takes_large_scores_and_passes_nan_on(normal, dtype):
    query, key, value = normal(3, 2, 20, 8)
    query, key[1, 3, 0] = 256 * query, np.nan
    found = np.float64(tokens.attention(*tf.cast([query, key, value], dtype), heads=1))
    assert_close([found[0]], [PLAIN.attend(*tf.cast([query, key, value], tf.float64), heads=1)[0]], TOLERANCES[dtype])
    assert np.isnan(found[1]).all()


def conv(backend, x, kernel):
    if backend is OWN:
        return ops.conv(x, kernel, 1, kernel.shape[0] // 2)
    return tf.nn.conv2d(x, kernel, 1, "SAME") if x.shape.rank == 4 else x @ kernel[0, 0]


def norm(backend, x, scale, offset):
    if backend is OWN:
        x, *moments = ops.moments(x)
        return ops.normalise(x, [scale, offset, *moments], 1e-3, None, relu=False)
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [0, 1, 2]), offset, scale, 1e-3)


def inverted_residual(backend, x, widen, taps, excite, narrow, scale, offset, drop):
    y = backend.activate(norm(backend, conv(backend, x, widen), scale, offset), "silu")
    y = backend.activate(norm(backend, backend.convolve_depthwise(y, taps, 1, 2), scale, offset), "silu")
    gates = tf.sigmoid(tf.cast(backend.global_average(y), excite.dtype) @ excite)
    y = norm(backend, conv(backend, backend.multiply(y, gates[:, None, None]), narrow), scale, offset)
    return conv(backend, backend.add(x, backend.multiply(y, drop)), widen)


def token_mlp(backend, x, first, second, bias, scale, drop):
    y = backend.activate(backend.add_bias(conv(backend, x, first), bias), "gelu")
    y = backend.multiply(backend.add_bias(conv(backend, y, second), bias), scale)
    return backend.add(x, backend.multiply(y, drop))


def blocks(normal, side, channels):
    """Each with its inputs."""
    (scale, offset), square = normal(2, channels), lambda size: normal(size, size, channels, channels) / 8
    weights = square(1), normal(5, 5, channels, 1), normal(channels, channels), square(3), scale, offset
    return {
        inverted_residual: [normal(5, side, side + 3, channels), *weights, normal(5, 1, 1, 1)],
        token_mlp: [normal(5, side**2, channels), square(1), square(1), offset, scale, normal(5, 1, 1)],
    }


@pytest.mark.parametrize(("side", "channels"), [(4, 19), (37, 72)])
def test_blocks_whose_layers_take_over_each_others_work(normal, dtype, side, channels):
    for block, (x, *weights) in blocks(normal, side, channels).items():
        inputs, dy = [tf.cast(x, dtype), *weights], normal(*x.shape)
        expected = in_float64(functools.partial(block, PLAIN), inputs, dy)
        for run in (in_graph, with_gradients):
            assert_close(run(functools.partial(block, OWN), inputs, dy), expected, 4 * TOLERANCES[dtype])


def test_norms_biases_functions_and_gates_are_no_passes_of_their_own(normal):
    passes = []
    for block, inputs in blocks(normal, 4, 8).items():
        with tf.Graph().as_default():
            frontier, reached = [block(OWN, *map(tf.constant, inputs)).op], set()
        while frontier:
            reached.add(op := frontier.pop())
            frontier += [tensor.op for tensor in op.inputs if tensor.op not in reached]
        passes.append(collections.Counter(op.get_attr("kind").decode() for op in reached if op.type == "ImageLayer"))
    assert passes == [{"convolution": 3, "depthwise": 1, "global_pool": 1}, {"convolution": 2, "average_pool": 1}]
