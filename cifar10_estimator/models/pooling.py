"""A max pool for XLA whose gradient is a gather. XLA's own is a scatter, which a GPU runs with atomic additions."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from cifar10_estimator.compat import Tensor, tf

LARGEST_SIZE = 15  # a place in the window is one byte


def _padded(x: Tensor, axes: Sequence[int], sides: Sequence[tuple[int, int]], value: float) -> Tensor:
    by_axis = dict(zip(axes, sides))
    return tf.pad(x, [by_axis.get(axis, (0, 0)) for axis in range(4)], constant_values=tf.constant(value, x.dtype))


def _part(x: Tensor, axes: Sequence[int], parts: Sequence[slice]) -> Tensor:
    by_axis = dict(zip(axes, parts))
    return x[tuple(by_axis.get(axis, slice(None)) for axis in range(4))]


def _repeated(x: Tensor, axes: Sequence[int], times: int) -> Tensor:
    """Each pixel becomes a square."""
    first, sizes = axes[0], tf.unstack(tf.shape(x))
    before = sizes[:first]
    rows, columns = sizes[first : first + 2]
    after = sizes[first + 2 :]
    apart = tf.reshape(x, [*before, rows, 1, columns, 1, *after])
    squares = tf.broadcast_to(apart, [*before, rows, times, columns, times, *after])
    return tf.reshape(squares, [*before, rows * times, columns * times, *after])


def max_pool(x: Tensor, axes: Sequence[int], size: int, stride: int, padding: int | None) -> Tensor:
    """Without `padding`, it pads as TensorFlow's SAME. Of equal values the first gets the gradient, as there."""
    lengths = [x.shape[axis] for axis in axes]
    totals = [
        max(0, (math.ceil(n / stride) - 1) * stride + size - n) if padding is None else 2 * padding for n in lengths
    ]
    sides = [(total // 2, total - total // 2) for total in totals]
    counts = [(length + total - size) // stride + 1 for length, total in zip(lengths, totals)]

    @tf.custom_gradient
    def pool(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        padded = _padded(x, axes, sides, -math.inf)
        largest = None
        winner = tf.zeros([], tf.uint8)
        for place, corner in enumerate(itertools.product(range(size), repeat=2)):
            parts = [slice(first, first + (count - 1) * stride + 1, stride) for first, count in zip(corner, counts)]
            values = _part(padded, axes, parts)
            largest = values if largest is None else largest
            winner = tf.where(values > largest, tf.constant(place, tf.uint8), winner)
            largest = tf.maximum(largest, values)

        def gradient(upstream: Tensor) -> Tensor:
            # A pixel lies in up to `reach` windows along each axis: the last one that covers it, and those before.
            reach, terms = math.ceil(size / stride), []
            ends = [math.ceil((side[0] + length) / stride) for side, length in zip(sides, lengths)]
            inside = [slice(side[0], side[0] + length) for side, length in zip(sides, lengths)]
            for back in itertools.product(range(reach), repeat=2):
                shift = [(by, max(0, end - count - by)) for by, end, count in zip(back, ends, counts)]
                won, given = (
                    _part(_repeated(_padded(each, axes, shift, 0), axes, stride), axes, inside)
                    for each in (winner, upstream)
                )
                down, across = (
                    tf.reshape(tf.range(part.start, part.stop) % stride + by * stride, [-1, *[1] * (3 - axis)])
                    for part, by, axis in zip(inside, back, axes)
                )
                is_winner = (down < size) & (across < size) & tf.equal(tf.cast(won, tf.int32), down * size + across)
                terms.append(tf.where(is_winner, given, tf.zeros([], given.dtype)))
            return tf.ensure_shape(sum(terms[1:], terms[0]), x.shape)

        return largest, gradient

    return pool(x)


def before_norm(pool: Callable[[Tensor, Sequence[int]], Tensor], norm: Any, axes: Sequence[int]) -> Tensor:
    """What `pool` makes of a training batch norm's output. Only the pixels that win are normalised.

    So the backward pass goes over the large image once, and not three times.
    """
    x, across = norm.inputs[0], [0, *axes]
    shape = [1 if axis in across else -1 for axis in range(4)]
    count = math.prod(x.shape[axis] for axis in across)
    scale, offset, mean, unbiased = (tf.reshape(each, shape) for each in (*norm.inputs[1:3], *norm.outputs[1:3]))
    mean = tf.stop_gradient(mean)
    variance = tf.stop_gradient(unbiased) * ((count - 1) / count)

    @tf.custom_gradient
    def moments(wide: Tensor) -> tuple[list[Tensor], Callable[..., Tensor]]:
        """The norm has measured them already."""
        measured = [tf.identity(mean), tf.identity(variance)]
        return measured, lambda of_mean, of_variance: (of_mean + 2 * of_variance * (wide - mean)) / count

    sign, (centre, spread) = tf.where(scale < 0, -1.0, 1.0), moments(tf.cast(x, tf.float32))
    winners = tf.cast(pool(x * tf.cast(sign, x.dtype), axes), tf.float32) * sign
    return tf.cast((winners - centre) * (scale * tf.math.rsqrt(spread + norm.get_attr("epsilon"))) + offset, x.dtype)
