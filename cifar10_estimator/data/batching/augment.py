"""Augmentation of whole uint8 batches, in TensorFlow, so that the host and a GPU run the same code.

config/tables.py gives each augmentation its --preprocessing name.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import Turns
from cifar10_estimator.data.batching.pixel_ops import mirror, per_image, shift, to_pixels, turn
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.photos.images import Box, central_box

# The columns of `Draws.common`. All are uniform between 0 and 1, but ALTERNATING, which is 0 and 1 by turns.
DRAWS = 10
TOP, LEFT, MIRROR, _SIZE, _ASPECT, _BRIGHTNESS, _CONTRAST, _SATURATION, ALTERNATING, _TURN = range(DRAWS)
MOST_TRIMMED = 0.1  # of each side, under --resize=pad or squash


@dataclass(frozen=True)
class Draws:
    """A batch's randomness, one row for each example. An example gets the same row on any worker."""

    common: np.ndarray  # DRAWS numbers, for --preprocessing
    uniform: Callable[[str, int], np.ndarray]  # (a name, a count) → that many more numbers, independent by name
    beta: Callable[[str, float], np.ndarray]  # (a name, alpha) → one number from Beta(alpha, alpha)


@dataclass(frozen=True)
class Augmentation:
    """Decorates a function from a batch's images and their common draws to new images. All are tensors."""

    apply: Callable[[Tensor, Tensor], Tensor]
    # For PNG and JPEG records, which have any size: (width, height, common draws) → those of the part to keep.
    crop_size: Callable[[int, int, Sequence[float]], tuple[float, float]] | None = None
    does: str = "changed by --preprocessing"  # to an image, in words, but for mirroring it
    mirrors: bool = False

    def box(self, draws: Sequence[float], width: int, height: int) -> Box:
        assert self.crop_size
        across, down = self.crop_size(width, height, draws)
        left, top = (width - across) * draws[LEFT], (height - down) * draws[TOP]
        return left, top, min(left + across, width), min(top + down, height)


def box_of_nearly_all(data: DataSpec, draws: Sequence[float], width: int, height: int) -> Box:
    """In place of a crop, where the user wants the whole image to be seen."""
    left, top, right, bottom = central_box(data, width, height)
    across, down = (
        side * (1 - MOST_TRIMMED * draws[n]) for side, n in ((right - left, _SIZE), (bottom - top, _ASPECT))
    )
    left = left + (right - left - across) * draws[LEFT]
    top = top + (bottom - top - down) * draws[TOP]
    return left, top, left + across, top + down


@functools.cache  # so that each is compiled once
def with_turns(augmentation: Augmentation, turns: str) -> Augmentation:
    if turns == Turns.NONE:
        return augmentation

    def apply(images: Tensor, draws: Tensor) -> Tensor:
        by_quarter = draws[:, _TURN] % 0.5 < 0.25 if turns == Turns.QUARTER else None
        return turn(augmentation.apply(images, draws), draws[:, _TURN] < 0.5, by_quarter)

    return replace(augmentation, apply=apply)


def _that_is(does: str, mirrors: bool = False) -> Callable[[Callable[[Tensor, Tensor], Tensor]], Augmentation]:
    return lambda apply: Augmentation(apply, None, does, mirrors)


def _margin(images: Tensor) -> int:
    return max(1, min(images.shape[1:3]) // 8)


def _shift_by_up_to(most: int, images: Tensor, draws: Tensor, reflect: bool = False) -> Tensor:
    down = tf.cast(draws[:, TOP] * (2 * most + 1), tf.int64) - most
    across = tf.cast(draws[:, LEFT] * (2 * most + 1), tf.int64) - most
    return shift(images, down, across, reflect)


def _between(low: float, high: float, uniform: Tensor) -> Tensor:
    return per_image(low + (high - low) * uniform, tf.float32)


def _flip(images: Tensor, draws: Tensor) -> Tensor:
    return mirror(images, draws[:, MIRROR] < 0.5)


@_that_is("")
def unchanged(images: Tensor, draws: Tensor) -> Tensor:
    return images


@_that_is("shifted by up to an eighth")
def crop(images: Tensor, draws: Tensor) -> Tensor:
    return _shift_by_up_to(_margin(images), images, draws)


@_that_is(crop.does, mirrors=True)
def crop_flip(images: Tensor, draws: Tensor) -> Tensor:
    return _flip(crop.apply(images, draws), draws)


@_that_is("shifted by up to a sixteenth", mirrors=True)
def alternating_flip(images: Tensor, draws: Tensor) -> Tensor:
    """Jordan 2024: every two epochs show both sides of each image."""
    shifted = _shift_by_up_to(max(1, _margin(images) // 2), images, draws, reflect=True)
    return mirror(shifted, draws[:, ALTERNATING] > 0)


@_that_is("shifted, changed in brightness and contrast", mirrors=True)
def cifarnet(images: Tensor, draws: Tensor) -> Tensor:
    """The network keeps the centre, so the shift is a random crop with no padding."""
    pixels = tf.cast(crop_flip.apply(images, draws), tf.float32)
    edge = _margin(images)
    mean = tf.reduce_mean(pixels[:, edge:-edge, edge:-edge], [1, 2], keepdims=True)
    contrast = _between(0.2, 1.8, draws[:, _CONTRAST])
    brightness = _between(-63, 63, draws[:, _BRIGHTNESS])
    return to_pixels(pixels * contrast + (mean * (1 - contrast) + brightness))


def _vgg_crop(width: int, height: int, draws: Sequence[float]) -> tuple[float, float]:
    """As if the short side were resized to between 256 and 512, and 224 cut out."""
    side = min(width, height) * 224 / (256 + 256 * draws[_SIZE])
    return side, side


def _crop_of_area(least: float) -> Callable[[int, int, Sequence[float]], tuple[float, float]]:
    """From that share of the image to all of it, and up to a third wider or higher than a square."""

    def size(width: int, height: int, draws: Sequence[float]) -> tuple[float, float]:
        area = width * height * (least + (1 - least) * draws[_SIZE])
        aspect = (4 / 3) ** (2 * draws[_ASPECT] - 1)
        return min(width, math.sqrt(area * aspect)), min(height, math.sqrt(area / aspect))

    return size


def _flip_and_recolour(images: Tensor, draws: Tensor) -> Tensor:
    pixels = tf.cast(_flip(images, draws), tf.float32)
    channels = pixels.shape[3]
    grey = tf.add_n(tf.split(pixels, channels, axis=3)) / channels
    saturation = _between(0.5, 1.5, draws[:, _SATURATION])
    brightness = _between(-32, 32, draws[:, _BRIGHTNESS])
    return to_pixels(grey + (pixels - grey) * saturation + brightness)


vgg = Augmentation(_flip, _vgg_crop, "cropped to 44 to 88 % of their short side", mirrors=True)
inception = Augmentation(
    _flip_and_recolour, _crop_of_area(0.05), "cropped to 5 to 100 % of their area, recoloured", True
)
photo = Augmentation(_flip, _crop_of_area(0.4), "cropped to 40 to 100 % of their area", mirrors=True)
