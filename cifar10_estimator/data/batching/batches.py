"""A training batch is a function of the seed and the step, so any run can be replayed from any step."""

import functools
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cifar10_estimator.config.choices import AutoAugment, Resize
from cifar10_estimator.config.schema import RegulariserSettings
from cifar10_estimator.data.batching.augment import DRAWS, MIRROR, MOST_TRIMMED, Draws, box_of_nearly_all, unchanged
from cifar10_estimator.data.batching.regularisers import for_each_example, mix
from cifar10_estimator.data.contract import IMAGE, LABEL, Batch
from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.errors import UserError

_ORDER, _AUGMENTATION, _PARITY, _NAMED_DRAWS = range(4)
POSITION, COMMON, ALTERNATING = "position", "common", "alternating"  # entries of `Batches.choices`


@dataclass(frozen=True)
class InputShard:
    """One worker's part of the data: rows [offset, offset + size) of each batch of `total`.

    Asynchronous workers take whole batches, each from its own one of `parts` disjoint parts of the examples.
    """

    size: int
    offset: int
    total: int
    part: int = 0
    parts: int = 1
    skipped: int = 0  # how far on in the data it is, beyond steps × `total`, as earlier steps had another batch size

    @classmethod
    def of_worker(cls, index: int, batch_sizes: list[int], synchronous: bool, skipped: int = 0) -> "InputShard":
        size = batch_sizes[index]
        if synchronous:
            return cls(size, sum(batch_sizes[:index]), sum(batch_sizes), skipped=skipped)
        return cls(size, 0, size, index, len(batch_sizes))


class Batches:
    def __init__(
        self,
        dataset: DataSet,
        subset: str,
        shard: InputShard,
        seed: int,
        distort: bool,
        regularisers: RegulariserSettings | None = None,
    ) -> None:
        self._settings = regularisers = regularisers or RegulariserSettings()
        self._regularisers, self._mixes = (
            for_each_example(regularisers),
            bool(regularisers.mixup or regularisers.cutmix),
        )
        self.shard, self.shape = shard, dataset.spec.shape
        self.augmentation = dataset.augmentation if distort else unchanged
        self._examples = dataset.subsets[subset] if self.augmentation.crop_size else dataset.load(subset)
        self._seed, self._mirrors, spec = seed, dataset.mirrors, dataset.spec
        self._trims = bool(self.augmentation.crop_size and spec.resize != Resize.CROP)
        self._box = functools.partial(box_of_nearly_all, spec) if self._trims else self.augmentation.box
        self._own = np.arange(shard.part, len(self._examples), shard.parts)
        if not len(self._own):
            raise UserError(f"{len(self._examples)} examples cannot feed {shard.parts} workers; use fewer.")
        self._parity = self._rng(_PARITY, 0).integers(0, 2, len(self._examples), np.int8)
        self._order = functools.lru_cache(2)(lambda epoch: self._rng(_ORDER, epoch).permutation(self._own))

    def _rng(self, purpose: int, *counts: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, self.shard.part, purpose, *counts])

    @property
    def is_regularised(self) -> bool:
        """Whether anything follows `augmentation`."""
        return bool(self._regularisers or self._mixes)

    @property
    def description(self) -> str:
        settings, augmentation = self._settings, self.augmentation
        trimmed = f"trimmed by up to {MOST_TRIMMED:.0%} of each side"
        changes = {
            re.sub(r"^cropped[^,]*", trimmed, augmentation.does) if self._trims else augmentation.does: True,
            f"changed by {settings.auto_augment}": settings.auto_augment != AutoAugment.NONE,
            "partly erased": bool(settings.random_erasing),
            "mixed in pairs": self._mixes,
            "mirrored (add --nomirror if left and right differ)": augmentation.mirrors and self._mirrors,
        }
        *others, last = [words for words, is_done in changes.items() if words and is_done] or ["left as they are"]
        return f"Training images are {', '.join(others)}{' and ' * bool(others)}{last}."

    @property
    def _own_rows(self) -> range:
        return range(self.shard.offset, self.shard.offset + self.shard.size)

    def positions(self, step: int, rows: range | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Which examples the step takes, and in which epoch. A batch may straddle two epochs."""
        first = max(0, step * self.shard.total + self.shard.skipped)
        epochs, places = np.divmod(first + np.array(rows or self._own_rows), len(self._own))
        parts = [self._order(epoch)[places[epochs == epoch]] for epoch in range(epochs[0], epochs[-1] + 1)]
        return np.concatenate(parts), epochs

    def _draws(self, step: int, rows: range) -> tuple[np.ndarray, Draws]:
        """The positions of these rows of the whole batch, and their randomness."""
        positions, epochs = self.positions(step, rows)

        def own_rows(rng: np.random.Generator, count: int) -> np.ndarray:
            return rng.random((rows.stop, count))[rows.start :]

        common = own_rows(self._rng(_AUGMENTATION, step), DRAWS)
        if not self._mirrors:
            common[:, MIRROR] = 0.5
        return positions, Draws(
            common,
            ((self._parity[positions] + epochs) % 2 == 1) & self._mirrors,
            lambda name, count: own_rows(self._rng(_NAMED_DRAWS, step, zlib.crc32(name.encode())), count),
        )

    def _read(self, positions: np.ndarray, draws: Draws) -> np.ndarray:
        augmentation, cut_out = self.augmentation, self._examples.cut_out
        if augmentation.crop_size and cut_out:
            return cut_out(positions, [functools.partial(self._box, row) for row in draws.common.tolist()])
        return self._examples.read(positions)

    def _make(self, step: int, read: Callable[[np.ndarray, Draws], np.ndarray]) -> Batch:
        def augmented(rows: range) -> tuple[Batch, Draws]:
            positions, draws = self._draws(step, rows)
            batch = {IMAGE: read(positions, draws), LABEL: self._examples.labels[positions]}
            for change in (self.augmentation.apply, *self._regularisers):
                batch = change(batch, draws)
            return batch, draws

        rows, total = self._own_rows, self.shard.total
        batch, draws = augmented(rows)
        if not self._mixes:
            return batch
        # An example's partner is its mirror image in the whole batch's order, which may be another worker's.
        mirrored = range(total - rows.stop, total - rows.start)
        others = batch if mirrored == rows else augmented(mirrored)[0]
        others = {name: entry[::-1].copy() for name, entry in others.items()}
        return mix(batch, others, draws, self._settings.mixup, self._settings.cutmix)

    def __call__(self, step: int) -> Batch:
        return self._make(int(step), self._read)

    def choices(self, step: int) -> Batch:
        """All of a batch but its pixels: which examples it takes, their labels and their draws."""
        positions, draws = self._draws(step, self._own_rows)
        labels = self._examples.labels[positions]
        return {POSITION: positions, LABEL: labels, COMMON: draws.common, ALTERNATING: draws.alternating}

    @property
    def example_count(self) -> int:
        return len(self._examples)

    def all_images(self) -> np.ndarray:
        """By position, before augmentation."""
        return self._examples.read(np.arange(len(self._examples)))

    @functools.cached_property
    def template(self) -> Batch:
        """A batch of blank images, which shows every entry's shape and dtype without reading any."""
        return self._make(0, lambda positions, _: np.zeros((len(positions), *self.shape), np.uint8))
