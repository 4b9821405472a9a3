"""RandAugment (Cubuk et al. 2019, arXiv 1909.13719) and TrivialAugment (Müller and Hutter 2021, arXiv 2103.10158).

Both choose among the same fourteen operations. Their strengths are those that torchvision gives each policy.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from cifar10_estimator.data import threads
from cifar10_estimator.data.batching.augment import Draws
from cifar10_estimator.data.contract import IMAGE, Batch

MOST_MAGNITUDE = 30
_RANDAUGMENT_OPERATIONS = 2


class _Limits(NamedTuple):
    """Each operation at full strength."""

    shear: float
    shift: float  # of the image's side
    degrees: float
    enhancement: float
    bits_dropped: int


_RANDAUGMENT, _TRIVIAL = _Limits(0.3, 150 / 331, 30, 0.9, 4), _Limits(0.99, 32 / 224, 135, 0.99, 6)
Operation = Callable[[Image.Image, float, _Limits], Image.Image]  # the strength is between -1 and 1


def _moved(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


def _enhanced(kind: type) -> Operation:
    return lambda image, strength, limits: kind(image).enhance(1 + strength * limits.enhancement)


_OPERATIONS: list[Operation] = [
    lambda image, strength, limits: image,
    lambda image, strength, limits: _moved(image, 1, strength * limits.shear, 0, 0, 1, 0),
    lambda image, strength, limits: _moved(image, 1, 0, 0, strength * limits.shear, 1, 0),
    lambda image, strength, limits: _moved(image, 1, 0, round(strength * limits.shift * image.width), 0, 1, 0),
    lambda image, strength, limits: _moved(image, 1, 0, 0, 0, 1, round(strength * limits.shift * image.height)),
    lambda image, strength, limits: image.rotate(strength * limits.degrees, Image.Resampling.BILINEAR),
    *map(_enhanced, (ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness)),
    lambda image, strength, limits: ImageOps.posterize(image, 8 - round(abs(strength) * limits.bits_dropped)),
    lambda image, strength, limits: ImageOps.solarize(image, round(256 * (1 - abs(strength)))),
    lambda image, strength, limits: ImageOps.autocontrast(image),
    lambda image, strength, limits: ImageOps.equalize(image),
]


def _applied(batch: Batch, choices: np.ndarray, strengths: np.ndarray, limits: _Limits) -> Batch:
    """`choices` are uniform numbers and, like `strengths`, [examples, operations]."""
    pixels = batch[IMAGE]

    def change(row: int) -> None:
        image = Image.fromarray(pixels[row] if pixels.shape[3] == 3 else pixels[row, ..., 0])
        for choice, strength in zip(choices[row].tolist(), strengths[row].tolist()):
            image = _OPERATIONS[int(choice * len(_OPERATIONS))](image, strength, limits)
        pixels[row] = np.asarray(image).reshape(pixels.shape[1:])

    threads.for_each(len(pixels), change)
    return batch


def randaugment(batch: Batch, draws: Draws, magnitude: float) -> Batch:
    choices, signs = np.split(draws.uniform("randaugment", 2 * _RANDAUGMENT_OPERATIONS), 2, axis=1)
    return _applied(batch, choices, np.where(signs < 0.5, -1, 1) * magnitude / MOST_MAGNITUDE, _RANDAUGMENT)


def trivialaugment(batch: Batch, draws: Draws) -> Batch:
    choices, strengths = np.split(draws.uniform("trivialaugment", 2), 2, axis=1)
    return _applied(batch, choices, 2 * strengths - 1, _TRIVIAL)
