"""Random access to a subset's examples, in memory or on disk."""

import functools
import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cifar10_estimator.data import threads
from cifar10_estimator.data.contract import DataSpec, Shape
from cifar10_estimator.data.photos import images

_MOST_BATCHES_AHEAD = 16
_ALIGNMENT = 64

Read = Callable[[np.ndarray], np.ndarray]  # positions → uint8 [n, rows, columns, channels]
# Calls a function with what is stored at a position, and returns its result. A fault is named as that image's.
Visit = Callable[[int, Callable[[images.Stored], Any]], Any]


@dataclass(frozen=True)
class Examples:
    labels: np.ndarray
    ids: np.ndarray  # empty text stands for the example's position
    read: Read
    visit: Visit | None = None  # only for images that are resized
    checksums: np.ndarray | None = None  # of each stored image
    digests: np.ndarray | None = None  # by which an image is known wherever it turns up
    groups: np.ndarray | None = None  # the digests of their names; 0 for an image that has none

    def __len__(self) -> int:
        return len(self.labels)

    def id_of(self, position: int) -> str:
        return str(self.ids[position] or position)

    @property
    def all_ids(self) -> np.ndarray:
        return np.where(self.ids == "", np.arange(len(self)).astype(f"U{len(str(len(self)))}"), self.ids)

    def among(self, digests: np.ndarray) -> np.ndarray:
        """Which have one of these digests, or are of a group that has."""
        found = (np.isin(own, digests) for own in (self.digests, self.groups) if own is not None)
        return functools.reduce(np.logical_or, found, np.zeros(len(self), bool))

    def spread(self, most: int) -> np.ndarray:
        """Up to that many positions, from the first to the last."""
        return np.unique(np.linspace(0, len(self) - 1, most).astype(int))

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """All images in order. The next few batches are read meanwhile."""
        ahead = min(threads.count_cores(), _MOST_BATCHES_AHEAD)
        with ThreadPoolExecutor(ahead) as pool:
            pending = deque[Future[np.ndarray]]()
            for start in range(0, len(self), size):
                pending.append(pool.submit(self.read, np.arange(start, min(start + size, len(self)))))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def fingerprint(self) -> str:
        """The same for the same examples in the same order, however their files are named, packed or sharded."""
        labels = self.labels.view(np.uint32) if self.labels.dtype == np.float32 else self.labels
        parts = (labels, () if self.checksums is None else self.checksums)
        return hashlib.sha256(b"".join(np.asarray(part, "<u4").tobytes() for part in parts)).hexdigest()[:16]

    def select(self, positions: np.ndarray) -> "Examples":
        visit = self.visit
        return Examples(
            self.labels[positions],
            self.all_ids[positions],
            lambda wanted: self.read(positions[wanted]),
            None if visit is None else lambda wanted, work: visit(positions[wanted], work),
            *(None if each is None else each[positions] for each in (self.checksums, self.digests, self.groups)),
        )

    def cached(self, shape: Shape) -> "Examples":
        pixels = aligned_images(len(self), shape)
        for start in range(0, len(self), 256):
            pixels[start : start + 256] = self.read(np.arange(start, min(start + 256, len(self))))
        return replace(self, read=pixels.__getitem__)


def aligned_images(count: int, shape: Sequence[int]) -> np.ndarray:
    """Unfilled. TensorFlow would copy an array that starts anywhere else before it used it."""
    size = count * math.prod(shape)
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % _ALIGNMENT :][:size].reshape(count, *shape)


def of_any_size(visit: Visit, count: int, data: DataSpec) -> Read:
    """The middle of each of `count` images, resampled."""
    sizes, middle = np.zeros((count, 2), np.int32), functools.partial(images.central_box, data)

    def read(positions: np.ndarray) -> np.ndarray:
        pixels = aligned_images(len(positions), data.shape)

        def fill(slot: int) -> None:
            position = positions[slot]
            visit(position, lambda stored: images.cut_out(stored, middle, pixels[slot], data, sizes[position]))

        threads.for_each(len(positions), fill)
        return pixels

    return read


def from_arrays(pixels: np.ndarray, labels: np.ndarray) -> Examples:
    return Examples(
        labels.astype(np.int32) if labels.ndim == 1 else labels, np.full(len(labels), ""), pixels.__getitem__
    )


def joined(first: Examples, second: Examples) -> Examples:
    def read(positions: np.ndarray) -> np.ndarray:
        early = positions < len(first)
        halves = ((first, positions[early]), (second, positions[~early] - len(first)))
        parts = [half.read(wanted) for half, wanted in halves if len(wanted)]
        return np.concatenate(parts)[np.argsort(np.argsort(~early, kind="stable"))]

    def visit(position: int, work: Callable[[images.Stored], Any]) -> Any:
        assert first.visit and second.visit
        return first.visit(position, work) if position < len(first) else second.visit(position - len(first), work)

    labels, ids = np.concatenate([first.labels, second.labels]), np.concatenate([first.ids, second.ids])
    digests = None if first.digests is None or second.digests is None else np.r_[first.digests, second.digests]
    return Examples(labels, ids, read, visit if first.visit and second.visit else None, None, digests)
