"""Random access to a subset's examples, in memory or on disk."""

import functools
import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from cifar10_estimator.data import threads
from cifar10_estimator.data.contract import DataSpec, Shape
from cifar10_estimator.data.photos import images

_MOST_BATCHES_AHEAD = 16

Read = Callable[[np.ndarray], np.ndarray]  # positions → uint8 [n, rows, columns, channels]
CutOut = Callable[[np.ndarray, Sequence[images.ChooseBox]], np.ndarray]  # the same, from a chosen part of each image


@dataclass(frozen=True)
class Examples:
    labels: np.ndarray
    ids: np.ndarray  # empty text stands for the example's position
    read: Read
    cut_out: CutOut | None = None  # only for images that are resized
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
        cut_out = self.cut_out
        return Examples(
            self.labels[positions],
            self.all_ids[positions],
            lambda wanted: self.read(positions[wanted]),
            None if cut_out is None else lambda wanted, boxes: cut_out(positions[wanted], boxes),
            *(None if each is None else each[positions] for each in (self.checksums, self.digests, self.groups)),
        )

    def cached(self, shape: Shape) -> "Examples":
        pixels = np.empty((len(self), *shape), np.uint8)
        for start in range(0, len(self), 256):
            pixels[start : start + 256] = self.read(np.arange(start, min(start + 256, len(self))))
        return replace(self, read=pixels.__getitem__)


def of_any_size(fill: Callable[[int, images.ChooseBox, np.ndarray], None], data: DataSpec) -> tuple[Read, CutOut]:
    """`fill` resamples a part of the image at a position into an array."""

    def cut_out(positions: np.ndarray, boxes: Sequence[images.ChooseBox]) -> np.ndarray:
        pixels = np.empty((len(positions), *data.shape), np.uint8)
        threads.for_each(len(positions), lambda slot: fill(positions[slot], boxes[slot], pixels[slot]))
        return pixels

    def read(positions: np.ndarray) -> np.ndarray:
        return cut_out(positions, [functools.partial(images.central_box, data)] * len(positions))

    return read, cut_out


def from_arrays(pixels: np.ndarray, labels: np.ndarray) -> Examples:
    return Examples(
        labels.astype(np.int32) if labels.ndim == 1 else labels, np.full(len(labels), ""), pixels.__getitem__
    )


def joined(first: Examples, second: Examples) -> Examples:
    def from_both(positions: np.ndarray, take: Callable[[Examples, np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """`take` gets a half, the positions within it, and which slots of the batch those are."""
        early = positions < len(first)
        halves = ((first, 0, np.flatnonzero(early)), (second, len(first), np.flatnonzero(~early)))
        parts = [take(half, positions[slots] - start, slots) for half, start, slots in halves if len(slots)]
        return np.concatenate(parts)[np.argsort(np.argsort(~early, kind="stable"))]

    def read(positions: np.ndarray) -> np.ndarray:
        return from_both(positions, lambda half, wanted, _: half.read(wanted))

    def cut_out(positions: np.ndarray, boxes: Sequence[images.ChooseBox]) -> np.ndarray:
        def take(half: Examples, wanted: np.ndarray, slots: np.ndarray) -> np.ndarray:
            assert half.cut_out
            return half.cut_out(wanted, [boxes[slot] for slot in slots])

        return from_both(positions, take)

    labels, ids = np.concatenate([first.labels, second.labels]), np.concatenate([first.ids, second.ids])
    digests = None if first.digests is None or second.digests is None else np.r_[first.digests, second.digests]
    return Examples(labels, ids, read, cut_out if first.cut_out and second.cut_out else None, None, digests)
