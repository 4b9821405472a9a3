"""Crops from photos that lie end to end on a device, resampled in two passes with Pillow's fixed-point arithmetic."""

import math
from collections.abc import Sequence

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import Interpolation, Resize
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.photos import images

_BITS = 22
_AXIS = 6  # numbers for each: its stride, its length, the box's start and step, and which outputs those fill
MOST_ELONGATION = 6  # every crop costs as much as one of the longest photo, in sides of a crop


def chosen_crops(places: np.ndarray, boxes: Sequence[images.ChooseBox], side: int) -> np.ndarray:
    """For each photo: its first pixel, whether rows are resampled first, and the first pass's axis and the second's.

    `places` are as `Photos.end_to_end` gives them.
    """
    found = []
    for (_, height, width), choose_box in zip(places.tolist(), boxes):
        if images.is_inside(box := choose_box(width, height), (width, height)):
            found.append((*box, 0, 0, side, side))
        else:
            box, (rows, columns) = images.within(box, (width, height), (side, side))
            found.append((*box, columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start))
    starts, stops, firsts, filled = np.split(np.array(found, np.float32), 4, 1)  # each is across, and then down
    lengths, strides = places[:, :0:-1], np.c_[np.ones(len(places)), places[:, 2]]
    axes = np.stack([strides, lengths, starts, np.float64(stops - starts) / filled, firsts, filled], 2)
    spare = lengths - filled
    is_down_first = spare[:, 1] > np.maximum(0, 2 * spare[:, 0])
    in_order = np.where(is_down_first[:, None, None], axes[:, ::-1], axes)
    return np.c_[places[:, 0], is_down_first, in_order.reshape(-1, 2 * _AXIS)]


def _filter(axis: Tensor, side: int, taps: int, is_cubic: bool) -> tuple[Tensor, Tensor]:
    """Each output's inputs, and their weights: both [images, side, taps]."""
    _, length, start, step, first, filled = (each[:, None, None] for each in tf.unstack(axis, axis=1))
    outputs = np.arange(side, dtype=np.float64)[:, None] - first
    stretch = tf.maximum(step, 1)
    centres, radius = start + (outputs + 0.5) * step, stretch * (2 if is_cubic else 1)
    begin, end = (tf.clip_by_value(tf.floor(edge + 0.5), 0, length) for edge in (centres - radius, centres + radius))
    inputs = begin + np.arange(taps, dtype=np.float64)
    x = tf.abs((inputs - centres + 0.5) * (1 / stretch))
    heights = tf.maximum(1 - x, 0)
    if is_cubic:
        heights = tf.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
        heights *= tf.cast(x < 2, tf.float64)
    heights *= tf.cast((inputs < end) & (outputs >= 0) & (outputs < filled), tf.float64)
    shares = tf.math.divide_no_nan(heights, tf.reduce_sum(heights, 2, keepdims=True))
    return tf.cast(tf.minimum(inputs, length - 1), tf.int64), tf.cast(tf.sign(shares) / 2 + shares * 2**_BITS, tf.int32)


def _weighted(pixels: Tensor, firsts: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """[images, lines, outputs, channels], from each line's first pixel and each output's offsets within a line."""
    total = 2 ** (_BITS - 1)
    for offset, weight in zip(tf.unstack(offsets, axis=2), tf.unstack(weights, axis=2)):
        total += tf.cast(tf.gather(pixels, firsts[:, :, None] + offset[:, None]), tf.int32) * weight[:, None, :, None]
    return tf.cast(tf.clip_by_value(tf.bitwise.right_shift(total, _BITS), 0, 255), tf.uint8)


def cut_out(pixels: Tensor, chosen: Tensor, data: DataSpec, longest: int) -> Tensor:
    """`chosen` is from `chosen_crops`, and `longest` is the longest side of any photo."""
    side, _, channels = data.shape
    is_cubic = data.interpolation == Interpolation.BICUBIC
    count = chosen.shape[0]
    # Where padding leaves a photo few rows, rounding their number makes each a quarter higher at most.
    step = max(1, longest / side * (1.25 if data.resize == Resize.PAD else 1))
    taps = math.ceil(2 * step * (2 if is_cubic else 1)) + 1
    axes = tf.split(chosen[:, 2:], 2, 1)
    (inputs, weights), (lines, line_weights) = (_filter(axis, side, taps, is_cubic) for axis in axes)
    stride, line_stride, line_count = (
        tf.cast(each[:, None], tf.int64) for each in (axes[0][:, 0], axes[1][:, 0], axes[1][:, 1])
    )
    every_line = tf.minimum(tf.range(longest, dtype=tf.int64), line_count - 1)
    firsts = tf.cast(chosen[:, :1], tf.int64) + every_line * line_stride
    narrow = tf.reshape(_weighted(pixels, firsts, inputs * stride[:, None], weights), [-1, channels])
    firsts = np.arange(count)[:, None] * longest * side + np.arange(side)
    crops = _weighted(narrow, tf.constant(firsts), lines * side, line_weights)  # the first pass's axis comes first
    return tf.where((chosen[:, 1] > 0)[:, None, None, None], crops, tf.transpose(crops, [0, 2, 1, 3]))
