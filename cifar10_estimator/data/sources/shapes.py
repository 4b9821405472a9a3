"""A small data set of drawn shapes, for trying the pipeline with no download."""

import numpy as np

from cifar10_estimator.data.sources.arrays import Part, published
from cifar10_estimator.data.sources.source import Source

_NAMES = ("disc", "ring", "square", "frame", "diamond", "triangle", "plus", "cross", "bar", "post")


def _draw(count: int, rng: np.random.Generator) -> Part:
    labels = rng.permutation(np.arange(count) % len(_NAMES))
    radius = rng.uniform(7, 11, (count, 1, 1))
    y = np.broadcast_to((np.arange(32)[:, None] - rng.uniform(12, 20, (count, 1, 1))) / radius, (count, 32, 32))
    x = np.broadcast_to((np.arange(32) - rng.uniform(12, 20, (count, 1, 1))) / radius, (count, 32, 32))
    round_, boxy = np.hypot(x, y), np.maximum(abs(x), abs(y))
    figures = [
        round_ < 1,
        (round_ < 1) & (round_ > 0.6),
        boxy < 0.9,
        (boxy < 0.9) & (boxy > 0.55),
        abs(x) + abs(y) < 1,
        (y < 1) & (2 * abs(x) < y + 1),
        (boxy < 1) & (np.minimum(abs(x), abs(y)) < 0.25),
        (boxy < 0.9) & (abs(abs(x) - abs(y)) < 0.3),
        (boxy < 1) & (abs(y) < 0.3),
        (boxy < 1) & (abs(x) < 0.3),
    ]
    inside = np.stack(figures)[labels, np.arange(count)][..., None]
    colours = np.where(inside, rng.uniform(130, 255, (count, 1, 1, 3)), rng.uniform(0, 110, (count, 1, 1, 3)))
    return Part(np.clip(colours + rng.normal(0, 12, colours.shape), 0, 255).astype(np.uint8), labels)


def draw_shapes() -> Source:
    rng = np.random.default_rng(0)
    counts = {"train": 4000, "validation": 500, "eval": 500}
    return published(_NAMES, {subset: _draw(count, rng) for subset, count in counts.items()})
