"""batching/policies.py's operations, with Pillow's arithmetic. Each image gets all of them, and keeps its own."""

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.data.batching.pixel_ops import per_image, pixels_at
from cifar10_estimator.data.batching.policies import Operation

_LEVELS = np.arange(256)
_GREY_WEIGHTS = 19595, 38470, 7471  # of 2¹⁶


def _moved(images: Tensor, matrices: Tensor) -> Tensor:
    """Bilinear, and black outside the image."""
    (height, width), inside = images.shape[1:3], True
    across, down = np.arange(width) + 0.5, np.arange(height)[:, None] + 0.5
    neighbours, fractions = [], []
    for length, first in ((height, 3), (width, 0)):
        a, b, c = (matrices[:, first + n, None, None] for n in range(3))
        places = a * across + b * down + c
        inside, before = (places >= 0) & (places < length) & inside, tf.floor(places - 0.5)
        neighbours.append([tf.cast(tf.clip_by_value(before + n, 0, length - 1), tf.int64) for n in (0, 1)])
        fractions.append((places - 0.5 - before)[..., None])
    lines = []
    for rows in neighbours[0]:
        left, right = (tf.cast(pixels_at(images, rows, columns), tf.float64) for columns in neighbours[1])
        lines.append(left + (right - left) * fractions[1])
    values = tf.cast(lines[0] + (lines[1] - lines[0]) * fractions[0], tf.uint8)
    return tf.where(tf.expand_dims(inside, 3), values, tf.zeros([], tf.uint8))


def _smoothed(values: Tensor) -> Tensor:
    """A pixel counts five times, and its eight neighbours once. The border stays."""
    height, width = values.shape[1:3]
    padded = tf.pad(values, [(0, 0), (1, 1), (1, 1), (0, 0)])
    total = sum((padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)), 4 * values)
    is_inner = np.zeros((height, width, 1), bool)
    is_inner[1:-1, 1:-1] = True
    return tf.where(is_inner, (2 * total + 13) // 26, values)


def _enhanced(images: Tensor, operations: Tensor, factors: Tensor) -> Tensor:
    """Away from a duller image, or towards it."""
    values, count = tf.cast(images, tf.int64), images.shape[1] * images.shape[2]
    grey = values
    if images.shape[3] == 3:
        grey = (
            tf.add_n([part * weight for part, weight in zip(tf.split(values, 3, 3), _GREY_WEIGHTS)]) + 2**15
        ) // 2**16
    mean = (2 * tf.reduce_sum(grey, [1, 2], keepdims=True) + count) // (2 * count)
    dull = tf.zeros([], tf.int64)
    for each, own in ((Operation.COLOUR, grey), (Operation.CONTRAST, mean), (Operation.SHARPNESS, _smoothed(values))):
        dull = tf.where(per_image(tf.equal(operations, each), tf.bool), own, dull)
    change = per_image(factors, tf.float32) * tf.cast(values - dull, tf.float32)
    return tf.cast(tf.clip_by_value(tf.cast(dull, tf.float32) + change, 0, 255), tf.uint8)


def _tables(counts: Tensor, operations: Tensor, amounts: Tensor) -> Tensor:
    """What each level becomes. `counts` is its histogram, and both are [images, channels, levels]."""
    levels, amounts = tf.constant(_LEVELS), tf.cast(amounts, tf.int64)[:, None, None]
    lowest = tf.reduce_min(tf.where(counts > 0, levels, 255 + 0 * levels), 2, keepdims=True)
    highest = tf.reduce_max(tf.where(counts > 0, levels, 0 * levels), 2, keepdims=True)
    # The products are looked up: a fused multiplication would round otherwise, and most are whole numbers or nearly.
    products = np.outer(255 / np.maximum(_LEVELS, 1), _LEVELS).ravel()
    span = 256 * (highest - lowest)
    stretched = tf.cast(tf.gather(products, span + levels) - tf.gather(products, span + lowest), tf.int64)
    step = tf.reduce_sum(counts * tf.cast(levels < highest, tf.int64), 2, keepdims=True) // 255
    equalised = (step // 2 + tf.cumsum(counts, 2, exclusive=True)) // tf.maximum(step, 1)
    tables = {
        Operation.POSTERIZE: tf.bitwise.left_shift(tf.bitwise.right_shift(levels, amounts), amounts),
        Operation.SOLARIZE: tf.where(levels < amounts, levels, 255 - levels),
        Operation.AUTOCONTRAST: tf.where(span > 0, stretched, levels),
        Operation.EQUALIZE: tf.where(step > 0, equalised, levels),
    }
    chosen = levels
    for each, table in tables.items():
        chosen = tf.where(tf.equal(operations, each)[:, None, None], table, chosen)
    return tf.cast(tf.clip_by_value(chosen, 0, 255), tf.uint8)


def _looked_up(images: Tensor, operations: Tensor, amounts: Tensor) -> Tensor:
    count, channels = images.shape[0], images.shape[3]
    places = tf.cast(images, tf.int64) + 256 * np.arange(count * channels).reshape(count, 1, 1, channels)
    # The other images are left out of the histograms, which spares most of the atomic additions.
    counted = tf.where(per_image(operations >= Operation.AUTOCONTRAST, tf.bool), places, tf.constant(-1, tf.int64))
    counts = tf.math.unsorted_segment_sum(tf.ones(images.shape, tf.int32), counted, count * channels * 256)
    tables = _tables(tf.reshape(tf.cast(counts, tf.int64), [count, channels, 256]), operations, amounts)
    return tf.gather(tf.reshape(tables, [-1]), places)


def apply_round(images: Tensor, chosen: Tensor) -> Tensor:
    """`chosen` has a Round's parts side by side."""
    operations, amounts, matrices = chosen[:, 0], chosen[:, 1], chosen[:, 2:]
    moves, enhances = (per_image(operations <= last, tf.bool) for last in (Operation.ROTATE, Operation.SHARPNESS))
    recoloured = tf.where(enhances, _enhanced(images, operations, amounts), _looked_up(images, operations, amounts))
    return tf.where(moves, _moved(images, matrices), recoloured)
