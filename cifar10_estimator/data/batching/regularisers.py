"""Random erasing, and the mixing of two examples. NumPy chooses what to do, and TensorFlow changes the pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.data.batching.augment import Draws
from cifar10_estimator.data.batching.pixel_ops import per_image, to_pixels

_ERASED_AREA, _ERASED_ASPECT = (0.02, 1 / 3), 3.3
# A box takes a stretch of this from a drawn place on, so an example's noise is the same on any device.
NOISE = np.random.default_rng(0).integers(0, 256, 2**16, np.uint8)


def erased_boxes(draws: Draws, sides: Sequence[int], probability: float) -> tuple[np.ndarray, np.ndarray]:
    """Each example's top, left, bottom and right, which may enclose nothing, and where its part of NOISE begins."""
    chance, area, aspect, down, across, start = draws.uniform("erasing", 6).T
    lengths = np.array(sides)
    side = np.sqrt(np.interp(area, (0, 1), _ERASED_AREA) * lengths.prod())
    stretch = _ERASED_ASPECT ** (aspect - 0.5)
    sizes = np.clip(np.rint(np.c_[side * stretch, side / stretch]), 1, lengths).astype(int)
    corners = ((lengths - sizes + 1) * np.c_[down, across]).astype(int)
    sizes[chance >= probability] = 0
    return np.c_[corners, corners + sizes], (start * len(NOISE)).astype(int)


def _in_boxes(images: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each pixel is in its image's box, and which of the box's pixels it is."""
    top, left, bottom, right = (per_image(each, tf.int64) for each in tf.unstack(boxes, axis=1))
    rows = np.arange(images.shape[1])[:, None, None]
    columns = np.arange(images.shape[2])[:, None]
    is_inside = (top <= rows) & (bottom > rows) & (left <= columns) & (right > columns)
    return is_inside, (rows - top) * (right - left) + columns - left


def erase(images: Tensor, boxes: Tensor, starts: Tensor) -> Tensor:
    """Zhong et al. 2017 (arXiv 1708.04896): a rectangle of the image becomes noise."""
    channels = images.shape[3]
    is_inside, pixels = _in_boxes(images, boxes)
    places = per_image(starts, tf.int64) + pixels * channels + np.arange(channels)
    return tf.where(is_inside, tf.gather(NOISE, places % len(NOISE)), images)


class Mixture(NamedTuple):
    """How much each example takes of its partner: all over, or within a box."""

    blended: np.ndarray  # 0 where a box is pasted in
    boxes: np.ndarray  # top, left, bottom and right; all 0 where the two are blended
    shares: np.ndarray


def mixture(draws: Draws, sides: Sequence[int], mixup: float, cutmix: float) -> Mixture:
    """`mixup` and `cutmix` are their alphas. With both, each example gets one of the two."""
    drawn = draws.uniform("mixing", 3)
    if mixup and cutmix:
        blends = drawn[:, 0] < 0.5
        shares = np.where(blends, draws.beta("mixup", mixup), draws.beta("cutmix", cutmix))
    else:
        blends = np.full(len(drawn), bool(mixup))
        shares = draws.beta("mixing share", mixup or cutmix)
    centres, half_sides = drawn[:, 1:], np.sqrt(shares)[:, None] / 2
    edges = np.c_[centres - half_sides, centres + half_sides].clip(0, 1)
    boxes = np.rint(edges * [*sides, *sides]).astype(int)
    boxes[blends] = 0
    pasted = (boxes[:, 2:] - boxes[:, :2]).prod(1) / np.prod(sides)
    return Mixture(
        np.where(blends, shares, 0).astype(np.float32), boxes, np.where(blends, shares, pasted).astype(np.float32)
    )


def mix(images: Tensor, others: Tensor, blended: Tensor, boxes: Tensor) -> Tensor:
    """Blends each example with another (Zhang et al., arXiv 1710.09412), or pastes in a part of it (Yun et al.,
    arXiv 1905.04899).
    """
    own = tf.cast(images, tf.float32)
    mixed = to_pixels(own + per_image(blended, tf.float32) * (tf.cast(others, tf.float32) - own))
    is_pasted, _ = _in_boxes(images, boxes)
    return tf.where(is_pasted, others, mixed)
