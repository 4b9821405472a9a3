"""RandAugment (Cubuk et al. 2019, arXiv 1909.13719) and TrivialAugment (Müller and Hutter 2021, arXiv 2103.10158).

Both choose among the same fourteen operations. Their strengths are those that torchvision gives each policy.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from cifar10_estimator.config.choices import AutoAugment
from cifar10_estimator.config.schema import RegulariserSettings
from cifar10_estimator.data import threads
from cifar10_estimator.data.batching.augment import Draws

MOST_MAGNITUDE = 30


class Operation(IntEnum):
    """In the order in which a draw picks them."""

    NONE, SHEAR_ACROSS, SHEAR_DOWN, SHIFT_ACROSS, SHIFT_DOWN, ROTATE = range(6)
    BRIGHTNESS, COLOUR, CONTRAST, SHARPNESS = range(6, 10)
    POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE = range(10, 14)


class _Limits(NamedTuple):
    """Each operation at full strength."""

    shear: float
    shift: float  # of the image's side
    degrees: float
    enhancement: float
    bits_dropped: int


class Round(NamedTuple):
    """One operation for each example."""

    operations: np.ndarray
    amounts: np.ndarray  # an enhancement's factor, the bits that are dropped, or the level from which it is inverted
    matrices: np.ndarray  # [examples, 6]: from a pixel's place to the one that it is taken from


_RANDAUGMENT, _TRIVIAL = _Limits(0.3, 150 / 331, 30, 0.9, 4), _Limits(0.99, 32 / 224, 135, 0.99, 6)
_RECOLOURINGS: dict[int, Callable[[Image.Image, float], Image.Image]] = {
    Operation.BRIGHTNESS: lambda image, factor: ImageEnhance.Brightness(image).enhance(factor),
    Operation.COLOUR: lambda image, factor: ImageEnhance.Color(image).enhance(factor),
    Operation.CONTRAST: lambda image, factor: ImageEnhance.Contrast(image).enhance(factor),
    Operation.SHARPNESS: lambda image, factor: ImageEnhance.Sharpness(image).enhance(factor),
    Operation.POSTERIZE: lambda image, dropped: ImageOps.posterize(image, 8 - int(dropped)),
    Operation.SOLARIZE: lambda image, level: ImageOps.solarize(image, int(level)),
    Operation.AUTOCONTRAST: lambda image, _: ImageOps.autocontrast(image),
    Operation.EQUALIZE: lambda image, _: ImageOps.equalize(image),
}


def _round(choices: np.ndarray, strengths: np.ndarray, limits: _Limits, sides: Sequence[int]) -> Round:
    """`choices` are uniform numbers, and `strengths` are between -1 and 1."""
    operations, (height, width) = (choices * len(Operation)).astype(int), sides

    def strength(operation: Operation) -> np.ndarray:
        return np.where(operations == operation, strengths, 0)

    angle = -np.radians(strength(Operation.ROTATE) * limits.degrees % 360)
    cosine = np.cos(angle).round(15)
    sine = np.sin(angle).round(15)
    x = width / 2
    y = height / 2
    matrices = [
        cosine,
        sine + strength(Operation.SHEAR_ACROSS) * limits.shear,
        cosine * -x + sine * -y + x + np.rint(strength(Operation.SHIFT_ACROSS) * limits.shift * width),
        strength(Operation.SHEAR_DOWN) * limits.shear - sine,
        cosine,
        sine * x + cosine * -y + y + np.rint(strength(Operation.SHIFT_DOWN) * limits.shift * height),
    ]
    amounts = np.select(
        [operations == Operation.POSTERIZE, operations == Operation.SOLARIZE],
        [np.rint(abs(strengths) * limits.bits_dropped), np.rint(256 * (1 - abs(strengths)))],
        1 + strengths * limits.enhancement,
    )
    return Round(operations, amounts, np.stack(matrices, 1))


def rounds(draws: Draws, sides: Sequence[int], settings: RegulariserSettings) -> list[Round]:
    if settings.auto_augment == AutoAugment.TRIVIALAUGMENT:
        choices, strengths = draws.uniform("trivialaugment", 2).T
        return [_round(choices, 2 * strengths - 1, _TRIVIAL, sides)]
    if settings.auto_augment == AutoAugment.RANDAUGMENT:
        drawn = draws.uniform("randaugment", 4).T
        strengths = np.where(drawn[2:] < 0.5, -1, 1) * settings.randaugment_magnitude / MOST_MAGNITUDE
        return [_round(*each, _RANDAUGMENT, sides) for each in zip(drawn[:2], strengths)]
    return []


def apply(pixels: np.ndarray, draws: Draws, settings: RegulariserSettings) -> None:
    """In place, with Pillow. The GPUs' way, in on_device/policies.py, would make a CPU's step a third longer."""
    chosen = [list(zip(*(part.tolist() for part in each))) for each in rounds(draws, pixels.shape[1:3], settings)]

    def change(row: int) -> None:
        image = Image.fromarray(pixels[row] if pixels.shape[3] == 3 else pixels[row, ..., 0])
        for operation, amount, matrix in (each[row] for each in chosen):
            if operation in _RECOLOURINGS:
                image = _RECOLOURINGS[operation](image, amount)
            elif operation != Operation.NONE:
                image = image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        pixels[row] = np.asarray(image).reshape(pixels.shape[1:])

    if chosen:
        threads.for_each(len(pixels), change)
