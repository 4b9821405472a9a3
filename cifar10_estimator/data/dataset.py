"""A data set: its examples, and their subsets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cifar10_estimator.config.choices import Subset, TaskKind
from cifar10_estimator.data import labels
from cifar10_estimator.data.batching.augment import Augmentation
from cifar10_estimator.data.contract import SUBSETS, DataSpec
from cifar10_estimator.data.examples import Examples, joined
from cifar10_estimator.data.subsets.copies import Listing
from cifar10_estimator.data.subsets.splits import HELD_OUT, Division, Draw, divide
from cifar10_estimator.errors import UserError


@dataclass
class DataSet:
    spec: DataSpec
    augmentation: Augmentation
    given: dict[str, Examples]  # the subsets that the user made
    cache_bytes: int = 0
    folder: Path | None = None  # if it is one of image files
    unreadable: Sequence[str] = ()  # the ids of those in `given` that no subset gets
    mirrors: bool = True  # whether the augmentation may
    kept_by_crops: np.ndarray = field(default_factory=lambda: np.ones(1))  # the share of some training images' areas
    is_as_released: bool = False  # as in Precedent
    # These are set by `drawn`.
    draw: Draw = Draw.BY_CONTENT
    division: Division | None = None  # of the given training examples
    subsets: dict[str, Examples] = field(default_factory=dict)  # on disk; `load` brings a small one into memory
    _loaded: dict[str, Examples] = field(default_factory=dict, init=False)

    def in_memory(self, examples: Examples, room_for_photos: float = 0) -> Examples:
        """If they are few enough."""
        room = max(self.cache_bytes, room_for_photos if examples.visit else 0)
        is_small = len(examples) * math.prod(self.spec.shape) <= room
        return examples.cached(self.spec.shape) if is_small else examples

    def load(self, subset: str, room_for_photos: float = 0) -> Examples:
        if subset not in self._loaded:
            self._loaded[subset] = self.in_memory(self.subsets[subset], room_for_photos)
        return self._loaded[subset]

    @property
    def to_hold_out(self) -> list[str]:
        """Records without a test set are tested on their validation set."""
        return [name for name in HELD_OUT if name not in self.given and (self.folder or name == Subset.VALIDATION)]

    def readable(self, examples: Examples) -> Examples:
        return examples.select(np.flatnonzero(~np.isin(examples.ids, self.unreadable))) if self.unreadable else examples

    def drawn(self, draw: Draw) -> "DataSet":
        """With every subset. It reads no image."""
        if Subset.TRAIN not in self.given:
            raise UserError(f"{self.folder} has no training images; choose another --subset.")
        subsets, pool, division = dict(self.given), self.given[Subset.TRAIN], None
        if wanted := self.to_hold_out:
            division = divide(pool.labels, pool.digests, wanted, draw, pool.groups)
            subsets |= {name: pool.select(np.flatnonzero(division.subsets == name)) for name in ("train", *wanted)}
        subsets = {name: self.readable(examples) for name, examples in subsets.items()}
        for name in (name for name, examples in subsets.items() if not len(examples)):
            raise UserError(f"No {name} image could be read; replace the files named above.")
        subsets.setdefault("eval", subsets["validation"])
        subsets[Subset.TRAIN_AND_VALIDATION] = joined(subsets["train"], subsets["validation"])
        spec = replace(self.spec, scales=labels.scales_of(subsets["train"].labels))
        return replace(self, spec=spec, draw=draw, division=division, subsets=subsets)

    def relabelled(self, names: tuple[str, ...]) -> "DataSet":
        """Undrawn, with labels that count in `names`, and without the examples of any other class."""
        numbers = class_numbers(self.spec.class_names, names)
        if self.spec.task == TaskKind.REGRESSION and len(numbers) == len(names) and numbers.max() < 0:
            numbers = np.arange(len(names))  # the columns only have other headers
        if numbers.tolist() == list(range(len(names))):
            return replace(self, spec=replace(self.spec, class_names=names))
        renumbered = {
            name: replace(own, labels=labels.renumbered(own.labels, numbers, len(names)))
            for name, own in self.given.items()
        }
        given = {name: own.select(np.flatnonzero(labels.strata(own.labels) >= 0)) for name, own in renumbered.items()}
        return replace(self, spec=replace(self.spec, class_names=names), given=given, subsets={})

    def listing(self, subsets: Mapping[str, Examples]) -> Listing | None:
        """None for random images."""
        own = {name: subsets[name] for name in SUBSETS if name in subsets}
        if own.get("eval") is own.get("validation"):
            own.pop("eval", None)
        columns = {
            name: (each.all_ids, each.labels, each.digests) for name, each in own.items() if each.digests is not None
        }
        return Listing.of(columns, self.spec.class_names) if columns else None


def class_numbers(own: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Where each class is among `others`, or -1. Classes that are only numbered agree with as many named ones."""
    is_numbered, are_others = (all(name.isdecimal() for name in names) for names in (own, others))
    agree = len(own) == len(others) and is_numbered != are_others and not set(own) & set(others)
    if agree or tuple(own) == tuple(others):  # ImageNet has two classes of one name
        return np.arange(len(own), dtype=np.int32)
    numbers = {name: number for number, name in enumerate(others)}
    return np.array([numbers.get(name, -1) for name in own], np.int32)
