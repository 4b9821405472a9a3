"""First values of weights. They are drawn in NumPy, so a seed gives the same ones on any device."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


@dataclass(frozen=True)
class Draw:
    shape: tuple[int, ...]
    rng: np.random.Generator
    training_images: Callable[[], Iterable[np.ndarray]]  # uint8 batches, for values taken from the data


Initializer = Callable[[Draw], np.ndarray]


def constant(value: float) -> Initializer:
    return lambda draw: np.full(draw.shape, value)


def normal(deviation: float) -> Initializer:
    return lambda draw: draw.rng.standard_normal(draw.shape, np.float32) * deviation


def fan_in(gain: float) -> Initializer:
    """Variance `gain` over the number of inputs: 2 keeps the scale through a ReLU (He et al. 2015)."""
    return lambda draw: normal(math.sqrt(gain / math.prod(draw.shape[:-1])))(draw)


def identity_first(draw: Draw) -> np.ndarray:
    """A convolution whose first filters copy their input."""
    kernel, centre = fan_in(1 / 3)(draw), draw.shape[0] // 2
    copied = np.arange(min(draw.shape[2:]))
    kernel[..., copied] = 0
    kernel[centre, centre, copied, copied] = 1
    return kernel


def paired_outputs(draw: Draw) -> np.ndarray:
    """Filters in opposite pairs, so that a ReLU passes exactly half of the second moment."""
    half = fan_in(2)(replace(draw, shape=(*draw.shape[:3], draw.shape[3] // 2)))
    return np.concatenate([half, -half], 3)


def looks_linear(quarter_turn: bool) -> Initializer:
    """Undoes the ReLU on paired channels (Balduzzi et al. 2017, arXiv 1702.08591), and pairs its own.

    At equal widths it is nearly the identity or, with `quarter_turn`, takes every vector to a
    perpendicular one of the same length.
    """

    def initializer(draw: Draw) -> np.ndarray:
        size, _, inputs, outputs = draw.shape
        half = fan_in(1)(replace(draw, shape=(size, size, inputs // 2, outputs // 2)))
        if inputs == outputs:
            basis = np.linalg.qr(draw.rng.standard_normal(half.shape[2:]))[0]
            turn = basis @ np.kron(np.eye(inputs // 4), [[0, 1], [-1, 0]]) @ basis.T
            half *= 0.1
            half[size // 2, size // 2] += turn if quarter_turn else np.eye(inputs // 2)
        return np.block([[half, -half], [-half, half]])

    return initializer


def mean_image(draw: Draw) -> np.ndarray:
    sums = [(batch.sum(0, np.float64), len(batch)) for batch in draw.training_images()]
    return np.sum([total for total, _ in sums], 0) / sum(count for _, count in sums)


def channel_variance(draw: Draw) -> np.ndarray:
    """Each channel's second moment about the mean image."""
    mean = mean_image(draw).astype(np.float32)
    sums = [(np.square(batch - mean).mean((1, 2)).sum(0), len(batch)) for batch in draw.training_images()]
    return np.sum([total for total, _ in sums], 0) / sum(count for _, count in sums)


def whitening(preprocess: Callable[[np.ndarray], np.ndarray]) -> Initializer:
    """Filters that decorrelate the data's patches, each with its negative so that ReLU loses nothing."""

    def initializer(draw: Draw) -> np.ndarray:
        images = preprocess(next(iter(draw.training_images())).astype(np.float32))
        patches = sliding_window_view(images, draw.shape[:3], (1, 2, 3)).reshape(-1, math.prod(draw.shape[:3]))
        patches = patches.astype(np.float64)
        values, vectors = np.linalg.eigh(patches.T @ patches / len(patches))
        filters = vectors / np.sqrt(values + 5e-4)
        return np.concatenate([filters, -filters], 1).reshape(draw.shape)

    return initializer
