"""Augmentation of whole uint8 batches. Each example's randomness is its own row of `draws`."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cifar10_estimator.data import images
from cifar10_estimator.data.manifest import Shape

DRAWS = 8  # uniform numbers for each example
_TOP, _LEFT, _MIRROR, _SIZE, _ASPECT, _BRIGHTNESS, _CONTRAST, _SATURATION = range(DRAWS)


def _mirror(batch: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    # One gather along flattened rows is several times faster than copying a reversed view.
    count, rows, columns, channels = batch.shape
    backwards = np.arange(columns * channels).reshape(columns, channels)[::-1].ravel()
    lines = batch.reshape(count, rows, columns * channels)
    lines[chosen] = np.take(lines[chosen], backwards, axis=2)
    return lines.reshape(batch.shape)


def _shift(batch: np.ndarray, draws: np.ndarray, most: int, reflect: bool = False) -> np.ndarray:
    count, rows, columns, channels = batch.shape
    padded = np.pad(batch, ((0, 0), (most, most), (most, most), (0, 0)), "reflect" if reflect else "constant")
    windows = sliding_window_view(padded.reshape(count, rows + 2 * most, -1), (rows, columns * channels), (1, 2))
    top, left = (draws[:, [_TOP, _LEFT]] * (2 * most + 1)).astype(int).T
    return windows[np.arange(count), top, left * channels].reshape(batch.shape)


def _between(draws: np.ndarray, low: float, high: float) -> np.ndarray:
    return (low + (high - low) * draws).astype(np.float32).reshape(-1, 1, 1, 1)


def _to_pixels(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def augment(kind: str, batch: np.ndarray, draws: np.ndarray, parity: np.ndarray) -> np.ndarray:
    """`parity` changes with every epoch of an example. The batch may be overwritten."""
    if kind == "none":
        return batch
    margin = max(1, min(batch.shape[1:3]) // 8)
    if kind == "crop":
        return _shift(batch, draws, margin)
    if kind == "alternating_flip":  # Jordan 2024: every two epochs show both sides of each image
        return _mirror(_shift(batch, draws, max(1, margin // 2), reflect=True), parity)
    if kind in ("crop_flip", "cifarnet"):
        batch = _shift(batch, draws, margin)
    batch = _mirror(batch, draws[:, _MIRROR] < 0.5)
    if kind == "cifarnet":  # the network keeps the centre, so the shift is a random crop with no padding
        mean = batch[:, margin:-margin, margin:-margin].mean((1, 2), np.float32, keepdims=True)
        contrast, brightness = _between(draws[:, _CONTRAST], 0.2, 1.8), _between(draws[:, _BRIGHTNESS], -63, 63)
        return _to_pixels(batch * contrast + (mean * (1 - contrast) + brightness))
    if kind == "inception":
        grey = batch.mean(3, np.float32, keepdims=True)
        saturated = grey + (batch - grey) * _between(draws[:, _SATURATION], 0.5, 1.5)
        return _to_pixels(saturated + _between(draws[:, _BRIGHTNESS], -32, 32))
    return batch


def random_crop(kind: str, image: images.Image.Image, shape: Shape, draws: np.ndarray) -> np.ndarray:
    """The `vgg` or `inception` training crop of one full-size image."""
    if kind == "vgg":  # as if the short side were resized to between 256 and 512, and 224 cut out
        width = height = min(image.size) * 224 / (256 + 256 * draws[_SIZE])
    else:
        area = image.width * image.height * (0.05 + 0.95 * draws[_SIZE])
        aspect = (4 / 3) ** (2 * draws[_ASPECT] - 1)
        width, height = min(image.width, math.sqrt(area * aspect)), min(image.height, math.sqrt(area / aspect))
    left, top = (image.width - width) * draws[_LEFT], (image.height - height) * draws[_TOP]
    return images.resample(image, shape, (left, top, min(left + width, image.width), min(top + height, image.height)))
