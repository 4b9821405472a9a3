"""The kernels as differentiable functions, and the shapes that they take."""

from typing import Any

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.kernels.build import library

LANES = 8
# Past this, the transformed kernel no longer fits in cache and oneDNN is as fast.
_MOST_CHANNEL_PAIRS = 256 * 256


def fits(x: Tensor) -> bool:
    return x.shape.rank == 4 and x.shape[-1] % LANES == 0


def fits_conv(x: Tensor, kernel_shape: tuple[int, ...]) -> bool:
    size, _, channels, filters = kernel_shape
    return fits(x) and size in (3, 5) and filters % LANES == 0 and channels * filters <= _MOST_CHANNEL_PAIRS


def fits_max_pool(x: Tensor) -> bool:
    return fits(x) and x.shape[1] % 2 == 0 and x.shape[2] % 2 == 0


def _shaped(tensor: Tensor, *shape: int | None) -> Tensor:
    tensor.set_shape(shape)
    return tensor


def conv(x: Tensor, kernel: Tensor) -> Tensor:
    """Stride 1, padded to the same size."""
    return _shaped(library().winograd_conv(x, kernel), *x.shape[:3], kernel.shape[3])


def conv_kernel_gradients(x: Tensor, dy: Tensor, size: int) -> Tensor:
    """Each example's own gradient of `conv`'s kernel."""
    gradients = library().winograd_per_example(x, dy, size=size)
    return _shaped(gradients, x.shape[0], size, size, x.shape[3], dy.shape[3])


def batch_norm(
    x: Tensor, scale: Tensor, offset: Tensor, shortcut: Tensor | None, epsilon: float, relu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and the batch's mean and variance, which carry no gradient."""
    shortcuts = [] if shortcut is None else [shortcut]
    y, mean, variance = library().norm_add_relu(x, scale, offset, shortcuts, epsilon=epsilon, relu=relu)
    return y, tf.stop_gradient(mean), tf.stop_gradient(variance)


def max_pool(x: Tensor) -> Tensor:
    """2×2 windows with stride 2."""
    return _shaped(library().halving_max_pool(x), x.shape[0], x.shape[1] // 2, x.shape[2] // 2, x.shape[3])


@tf.RegisterGradient("WinogradConv")
def _conv_gradient(op: Any, dy: Tensor) -> list[Tensor]:
    return list(library().winograd_conv_grad(op.inputs[0], op.inputs[1], dy))


@tf.RegisterGradient("NormAddRelu")
def _batch_norm_gradient(op: Any, dy: Tensor, *_: Tensor) -> list[Tensor]:
    y, mean, variance = op.outputs
    gradients = library().norm_add_relu_grad(
        op.inputs[0], op.inputs[1], mean, variance, y, dy, epsilon=op.get_attr("epsilon"), relu=op.get_attr("relu")
    )
    return list(gradients)[: len(op.inputs)]


@tf.RegisterGradient("HalvingMaxPool")
def _max_pool_gradient(op: Any, dy: Tensor) -> Tensor:
    return library().halving_max_pool_grad(op.inputs[0], op.outputs[0], dy)
