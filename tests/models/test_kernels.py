import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from cifar10_estimator.compat import tf
from cifar10_estimator.kernels import build, ops

pytestmark = pytest.mark.skipif(not build._processor_fits(), reason="the kernels need x86-64 Linux with AVX2")
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def with_gradients(function, inputs, dy):
    inputs = [tf.constant(value) for value in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = function(*inputs)
    return [y, *tape.gradient(y, inputs, tf.cast(dy, y.dtype))]


def assert_close(actual, expected, tolerance=1e-5):
    for mine, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("shape", [(1, 1, 1, 8, 8), (3, 7, 10, 24, 40), (5, 32, 32, 16, 16), (9, 13, 4, 64, 136)])
def test_convolution_and_its_gradients_match_numpy(size, shape):
    count, rows, columns, channels, filters = shape
    x, dy = normal(count, rows, columns, channels), normal(count, rows, columns, filters)
    kernel = normal(size, size, channels, filters)

    def windows(images):
        padded = np.pad(images.astype(np.float64), [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
        return sliding_window_view(padded, (size, size), (1, 2))

    y = np.einsum("nhwcij,ijck->nhwk", windows(x), kernel, optimize=True)
    dx = np.einsum("nhwkij,ijck->nhwc", windows(dy), kernel[::-1, ::-1], optimize=True)
    each = np.einsum("nhwcij,nhwk->nijck", windows(x), dy, optimize=True)
    assert_close(with_gradients(ops.conv, [x, kernel], dy), [y, dx, each.sum(0)])
    assert_close([ops.conv_kernel_gradients(tf.constant(x), tf.constant(dy), size)], [each])


@pytest.mark.parametrize(("relu", "mean"), [(True, 0), (False, 100)])
def test_batch_norm_matches_its_formula_in_float64(relu, mean):
    inputs, dy = [normal(5, 7, 9, 24) + mean, normal(24), normal(24), normal(5, 7, 9, 24)], normal(5, 7, 9, 24)

    def formula(x, scale, offset, shortcut):
        mean, variance = tf.nn.moments(x, [0, 1, 2])
        y = (x - mean) / tf.sqrt(variance + 1e-3) * scale + offset + shortcut
        return tf.nn.relu(y) if relu else y

    expected = with_gradients(formula, [value.astype(np.float64) for value in inputs], dy)
    assert_close(with_gradients(lambda *args: ops.batch_norm(*args, 1e-3, relu)[0], inputs, dy), expected, 2e-5)
    exact = inputs[0].astype(np.float64)
    assert_close(ops.batch_norm(*inputs, 1e-3, relu)[1:], [exact.mean((0, 1, 2)), exact.var((0, 1, 2))])


def test_max_pool_matches_tensorflow_with_ties():
    x, dy = np.round(normal(3, 6, 10, 16)), normal(3, 3, 5, 16)
    expected = with_gradients(lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"), [x], dy)
    assert_close(with_gradients(ops.max_pool, [x], dy), expected, 0)


def test_wrong_shapes_are_refused_and_not_read():
    with pytest.raises(tf.errors.InvalidArgumentError):
        ops.conv(tf.zeros([1, 4, 4, 8]), tf.zeros([3, 3, 16, 8]))


def test_without_a_compiler_there_is_one_warning_and_no_library(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.library.__wrapped__() is None
    assert "no-such-compiler is not installed" in capsys.readouterr().err
