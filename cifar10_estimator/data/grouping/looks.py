"""What grouping knows of each image: a thumbnail, when it was taken, and perhaps a network's embedding."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cifar10_estimator.arrays.cache import Cache
from cifar10_estimator.config.choices import Interpolation, Resize
from cifar10_estimator.console import ProgressBar
from cifar10_estimator.data import threads
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.photos import images

_SHAPE = 12, 12, 3
_LEAST_REMEMBERED = 100  # images; fewer take no time

Embed = Callable[[Examples], np.ndarray]


class Looks(NamedTuple):
    thumbnails: np.ndarray
    times: np.ndarray  # in seconds, or NaN
    embeddings: np.ndarray | None = None

    def select(self, rows: np.ndarray) -> "Looks":
        return Looks(
            self.thumbnails[rows], self.times[rows], None if self.embeddings is None else self.embeddings[rows]
        )

    def joined(self, other: "Looks") -> "Looks":
        embeddings = None if self.embeddings is None else np.r_[self.embeddings, other.embeddings]
        return Looks(np.r_[self.thumbnails, other.thumbnails], np.r_[self.times, other.times], embeddings)


def _read(examples: Examples, small: DataSpec) -> dict[str, np.ndarray]:
    thumbnails, times = np.zeros((len(examples), *_SHAPE), np.uint8), np.full(len(examples), np.nan)
    whole = functools.partial(images.central_box, small)

    def read(position: int) -> None:
        def from_stored(stored: images.Stored) -> None:
            images.cut_out(stored, whole, thumbnails[position], small)
            if isinstance(stored, bytes):
                times[position] = images.taken_at(stored)

        examples.visit(position, from_stored)
        progress.update()

    with ProgressBar("Looking for repeats", len(examples)) as progress:
        threads.for_each(len(examples), read)
    return {"thumbnails": thumbnails, "times": times}


def looks_of(examples: Examples, data: DataSpec, embed: Embed | None = None) -> Looks:
    """Of `data`, only the colours count."""
    small = DataSpec(_SHAPE, (), interpolation=Interpolation.BILINEAR.value, resize=Resize.SQUASH.value, shrinks=True)
    small = replace(small.coloured_like(data), to_srgb=False)
    cache = Cache("thumbnails", small, examples.index.checksums.tobytes())
    if not (found := cache.load(["thumbnails", "times"])):
        found = _read(examples, small)
        if len(examples) >= _LEAST_REMEMBERED:
            cache.save(found)
    return Looks(found["thumbnails"], found["times"], embed(examples) if embed else None)
