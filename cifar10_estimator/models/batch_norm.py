"""Batch norm, for our layers and for Keras's."""

from typing import NamedTuple

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.kernels import ops as kernels
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.contract import Context

Moments = tuple[Tensor, Tensor]  # each channel's mean and variance


class Norm(NamedTuple):
    gamma: Tensor
    beta: Tensor
    epsilon: float
    stored: Moments | None  # None to use the batch's


def batch_moments(backend: Backend, x: Tensor) -> Moments:
    x, axes = tf.cast(x, tf.float32), [0, *backend.spatial_axes(x)]
    mean = tf.reduce_mean(x, axes)
    return mean, tf.reduce_mean(tf.square(x - backend.per_channel(tf.stop_gradient(mean), x)), axes)


def pooled(context: Context, moments: Moments) -> Moments:
    return context.pool_moments(*moments) if context.pool_moments else moments


def batch_norm(
    context: Context, x: Tensor, norm: Norm, shortcut: Tensor | None = None, relu: bool = False
) -> tuple[Tensor, Moments]:
    """Then `shortcut` is added and ReLU applied. Also returns the stored moments, or those of this tower's slice."""
    backend, (gamma, beta, epsilon, stored) = context.backend, norm
    if backend.takes(x, shortcut) and not context.unfused:
        x, mean, variance = (x, *stored) if stored else kernels.moments(x)
        used = stored or pooled(context, (mean, variance))
        return kernels.normalise(x, [gamma, beta, *used], epsilon, shortcut, relu), (mean, variance)
    # oneDNN fuses a convolution, a fused norm and whatever activation follows, and then fails on most of them.
    may_meet_any_activation = stored and not (relu or shortcut is not None)
    is_frozen = stored and context.random is not None
    if x.shape.rank != 4 or context.pool_moments or context.unfused or may_meet_any_activation or is_frozen:
        moments = stored or batch_moments(backend, x)
        mean, variance = stored or pooled(context, moments)
        gain = gamma * tf.math.rsqrt(variance + epsilon)
        y = (x - backend.per_channel(mean, x)) * backend.per_channel(gain, x) + backend.per_channel(beta, x)
    else:
        y, mean, variance = backend.fused_norm(x, gamma, beta, epsilon, stored)
        moments = mean, variance
    y = y if shortcut is None else y + shortcut
    return tf.nn.relu(y) if relu else y, moments
