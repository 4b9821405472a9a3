"""Augmentation of whole uint8 batches. config/tables.py gives each augmentation its --preprocessing name."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cifar10_estimator.data import threads
from cifar10_estimator.data.contract import IMAGE, Batch, DataSpec
from cifar10_estimator.data.photos.images import Box, central_box
from cifar10_estimator.kernels import photos

# The columns of `Draws.common`.
DRAWS = 8
TOP, LEFT, MIRROR, _SIZE, _ASPECT, _BRIGHTNESS, _CONTRAST, _SATURATION = range(DRAWS)
# A change of colour's column, and the ends of its range.
CONTRAST, SATURATION = (_CONTRAST, 0.2, 1.8), (_SATURATION, 0.5, 1.5)
BRIGHTNESS, STRONG_BRIGHTNESS = (_BRIGHTNESS, -32, 32), (_BRIGHTNESS, -63, 63)
MOST_TRIMMED = 0.1  # of each side, under --resize=pad or squash


@dataclass(frozen=True)
class Draws:
    """A batch's randomness, one row for each example. An example gets the same row on any worker."""

    common: np.ndarray  # DRAWS uniform numbers, which the built-in augmentations share out
    alternating: np.ndarray  # a boolean that changes each time the example comes round
    uniform: Callable[[str, int], np.ndarray]  # (a name, a count) → that many more numbers, independent by name
    beta: Callable[[str, float], np.ndarray]  # (a name, alpha) → one number from Beta(alpha, alpha)


@dataclass(frozen=True)
class Augmentation:
    """Decorates a function from a batch and its draws to a batch. The function may overwrite the arrays."""

    apply: Callable[[Batch, Draws], Batch]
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
    left, top = left + (right - left - across) * draws[LEFT], top + (bottom - top - down) * draws[TOP]
    return left, top, left + across, top + down


def _that_is(does: str, mirrors: bool = False) -> Callable[[Callable[[Batch, Draws], Batch]], Augmentation]:
    return lambda apply: Augmentation(apply, None, does, mirrors)


def _mirror(pixels: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    # One gather along flattened rows is several times faster than copying a reversed view.
    count, rows, columns, channels = pixels.shape
    backwards = np.arange(columns * channels).reshape(columns, channels)[::-1].ravel()
    lines = pixels.reshape(count, rows, columns * channels)
    lines[chosen] = np.take(lines[chosen], backwards, axis=2)
    return lines.reshape(pixels.shape)


def _shift(pixels: np.ndarray, draws: Draws, most: int, reflect: bool = False) -> np.ndarray:
    count, rows, columns, channels = pixels.shape
    padded = np.pad(pixels, ((0, 0), (most, most), (most, most), (0, 0)), "reflect" if reflect else "constant")
    windows = sliding_window_view(padded.reshape(count, rows + 2 * most, -1), (rows, columns * channels), (1, 2))
    top, left = (draws.common[:, [TOP, LEFT]] * (2 * most + 1)).astype(int).T
    return windows[np.arange(count), top, left * channels].reshape(pixels.shape)


def margin(pixels: np.ndarray) -> int:
    return max(1, min(pixels.shape[1:3]) // 8)


def half_margin(pixels: np.ndarray) -> int:
    return max(1, margin(pixels) // 2)


def _between(draws: Draws, column: int, low: float, high: float) -> np.ndarray:
    return (low + (high - low) * draws.common[:, column]).astype(np.float32).reshape(-1, 1, 1, 1)


def _to_pixels(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def _flip(batch: Batch, draws: Draws) -> Batch:
    return batch | {IMAGE: _mirror(batch[IMAGE], draws.common[:, MIRROR] < 0.5)}


@_that_is("")
def unchanged(batch: Batch, draws: Draws) -> Batch:
    return batch


@_that_is("shifted by up to an eighth")
def crop(batch: Batch, draws: Draws) -> Batch:
    return batch | {IMAGE: _shift(batch[IMAGE], draws, margin(batch[IMAGE]))}


@_that_is(crop.does, mirrors=True)
def crop_flip(batch: Batch, draws: Draws) -> Batch:
    return _flip(crop.apply(batch, draws), draws)


@_that_is("shifted by up to a sixteenth", mirrors=True)
def alternating_flip(batch: Batch, draws: Draws) -> Batch:
    """Jordan 2024: every two epochs show both sides of each image."""
    shifted = _shift(batch[IMAGE], draws, half_margin(batch[IMAGE]), reflect=True)
    return batch | {IMAGE: _mirror(shifted, draws.alternating)}


@_that_is("shifted, changed in brightness and contrast", mirrors=True)
def cifarnet(batch: Batch, draws: Draws) -> Batch:
    """The network keeps the centre, so the shift is a random crop with no padding."""
    pixels, edge = crop_flip.apply(batch, draws)[IMAGE], margin(batch[IMAGE])
    mean = pixels[:, edge:-edge, edge:-edge].mean((1, 2), np.float32, keepdims=True)
    contrast, brightness = _between(draws, *CONTRAST), _between(draws, *STRONG_BRIGHTNESS)
    return batch | {IMAGE: _to_pixels(pixels * contrast + (mean * (1 - contrast) + brightness))}


def _vgg_crop(width: int, height: int, draws: Sequence[float]) -> tuple[float, float]:
    """As if the short side were resized to between 256 and 512, and 224 cut out."""
    side = min(width, height) * 224 / (256 + 256 * draws[_SIZE])
    return side, side


def _crop_of_area(least: float) -> Callable[[int, int, Sequence[float]], tuple[float, float]]:
    """From that share of the image to all of it, and up to a third wider or higher than a square."""

    def size(width: int, height: int, draws: Sequence[float]) -> tuple[float, float]:
        area, aspect = width * height * (least + (1 - least) * draws[_SIZE]), (4 / 3) ** (2 * draws[_ASPECT] - 1)
        return min(width, math.sqrt(area * aspect)), min(height, math.sqrt(area / aspect))

    return size


def _flip_photos(batch: Batch, draws: Draws) -> Batch:
    pixels, flips = batch[IMAGE], (draws.common[:, MIRROR] < 0.5).tolist()

    def change(row: int) -> None:
        if flips[row] and not photos.flip_and_recolour(pixels[row], True, 1, 0):  # false without the kernel
            pixels[row] = pixels[row, :, ::-1]

    threads.for_each_image(pixels, change)
    return batch


def _flip_and_recolour(batch: Batch, draws: Draws) -> Batch:
    pixels, flips = batch[IMAGE], (draws.common[:, MIRROR] < 0.5).tolist()
    saturation, brightness = _between(draws, *SATURATION).ravel(), _between(draws, *BRIGHTNESS).ravel()

    def change(row: int) -> None:
        if not photos.flip_and_recolour(pixels[row], flips[row], saturation[row], brightness[row]):
            image = pixels[row, :, ::-1] if flips[row] else pixels[row]
            grey = image.mean(2, np.float32, keepdims=True)
            pixels[row] = _to_pixels(grey + (image - grey) * saturation[row] + brightness[row])

    threads.for_each_image(pixels, change)
    return batch


vgg = Augmentation(_flip_photos, _vgg_crop, "cropped to 44 to 88 % of their short side", mirrors=True)
inception = Augmentation(
    _flip_and_recolour, _crop_of_area(0.05), "cropped to 5 to 100 % of their area, recoloured", True
)
photo = Augmentation(_flip_photos, _crop_of_area(0.4), "cropped to 40 to 100 % of their area", mirrors=True)
