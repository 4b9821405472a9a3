"""rows.cc's ops as differentiable functions."""

from typing import Any

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.kernels.loading import library


def fits(x: Tensor) -> bool:
    return x.dtype in (tf.float32, tf.bfloat16)


def gelu(x: Tensor) -> Tensor:
    return library().row_gelu(x=x)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    """Over the last axis."""
    return library().row_norm(x=x, gamma=gamma, beta=beta, epsilon=epsilon)


@tf.RegisterGradient("RowGelu")
def _gelu_gradient(op: Any, dy: Tensor) -> Tensor:
    return library().row_gelu_grad(x=op.inputs[0], dy=dy)


@tf.RegisterGradient("RowNorm")
def _layer_norm_gradient(op: Any, dy: Tensor) -> list[Tensor]:
    x, gamma, _ = op.inputs
    dx, sums = library().row_norm_grad(x=x, gamma=gamma, dy=dy, epsilon=op.get_attr("epsilon"))
    return [dx, *tf.unstack(tf.ensure_shape(tf.reduce_sum(sums, 0), [2, *gamma.shape]))]
