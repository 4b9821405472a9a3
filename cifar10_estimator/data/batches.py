"""A training batch is a function of the seed and the step, so any run can be replayed from any step."""

import functools
from dataclasses import dataclass

import numpy as np

from cifar10_estimator.data.augment import DRAWS, augment, random_crop
from cifar10_estimator.data.dataset import RESIZING, DataSet
from cifar10_estimator.errors import UserError

_ORDER, _AUGMENTATION, _PARITY = range(3)


@dataclass(frozen=True)
class Share:
    """One worker's part of the data: rows [offset, offset + size) of each batch of `total`.

    Asynchronous workers take whole batches, each from its own one of `shards` disjoint shards.
    """

    size: int
    offset: int
    total: int
    shard: int = 0
    shards: int = 1

    @classmethod
    def of_worker(cls, index: int, batch_sizes: list[int], synchronous: bool) -> "Share":
        size = batch_sizes[index]
        if synchronous:
            return cls(size, sum(batch_sizes[:index]), sum(batch_sizes))
        return cls(size, 0, size, index, len(batch_sizes))


class Batches:
    def __init__(self, dataset: DataSet, subset: str, share: Share, seed: int, distort: bool) -> None:
        self.share, self.shape = share, dataset.spec.shape
        self._preprocessing = dataset.preprocessing if distort else "none"
        resizes = self._preprocessing in RESIZING
        self._examples = dataset.subsets[subset] if resizes else dataset.load(subset)
        self._seed = seed
        self._shard = np.arange(share.shard, len(self._examples), share.shards)
        if not len(self._shard):
            raise UserError(f"{len(self._examples)} examples cannot feed {share.shards} workers; use fewer.")
        self._parity = self._rng(_PARITY, 0).integers(0, 2, len(self._examples), np.int8)
        self._order = functools.lru_cache(2)(lambda epoch: self._rng(_ORDER, epoch).permutation(self._shard))

    def _rng(self, purpose: int, count: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, self.share.shard, purpose, count])

    def positions(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Which examples the step takes, and in which epoch. A batch may straddle two epochs."""
        first = step * self.share.total + self.share.offset
        epochs, places = np.divmod(np.arange(first, first + self.share.size), len(self._shard))
        parts = [self._order(epoch)[places[epochs == epoch]] for epoch in range(epochs[0], epochs[-1] + 1)]
        return np.concatenate(parts), epochs

    def __call__(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        share, kind, decode = self.share, self._preprocessing, self._examples.decode
        positions, epochs = self.positions(int(step))
        draws = self._rng(_AUGMENTATION, int(step)).random((share.offset + share.size, DRAWS))[share.offset :]
        if kind in RESIZING and decode:
            images = np.stack([random_crop(kind, decode(p), self.shape, row) for p, row in zip(positions, draws)])
        else:
            images = self._examples.read(positions)
        parity = (self._parity[positions] + epochs) % 2 == 1
        return augment(kind, images, draws, parity), self._examples.labels[positions]
