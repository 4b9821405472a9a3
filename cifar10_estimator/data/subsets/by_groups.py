"""Shares whole groups out, so that each part has about its share of every class."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cifar10_estimator.data.index import text_column

_SHARE = 0.1
_LEAST_KEPT = 2  # of a class's images, for training
_LEAST_TO_COVER = 3  # groups of a class: one for each subset

Counts = dict[int, int]  # of a group's images, by class


def _counted(classes: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, list[Counts]]:
    """Each example's group, numbered in the order of the keys, and what each group holds."""
    distinct, numbers = np.unique(keys, return_inverse=True)
    groups: list[Counts] = [{} for _ in distinct]
    for number, own in zip(numbers.tolist(), classes.tolist()):
        groups[number][own] = groups[number].get(own, 0) + 1
    return numbers, groups


class _Shares:
    """A group is for training until it is held out."""

    def __init__(self, groups: list[Counts], totals: list[int]) -> None:
        self._groups, self._totals, self._kept = groups, totals, list(totals)
        self._held: dict[str, list[int]] = defaultdict(lambda: [0] * len(totals))
        self.subsets = [""] * len(groups)  # empty while it is free
        self._groups_of: dict[int, list[int]] = defaultdict(list)
        for number, counts in enumerate(groups):
            for own in counts:
                self._groups_of[own].append(number)

    def put(self, number: int, subset: str) -> None:
        self.subsets[number] = subset
        if subset != "train":
            for own, count in self._groups[number].items():
                self._held[subset][own] += count
                self._kept[own] -= count

    def _can_spare(self, number: int) -> bool:
        leaves_enough = (self._kept[own] - count >= _LEAST_KEPT for own, count in self._groups[number].items())
        return not self.subsets[number] and all(leaves_enough)

    def _cost(self, number: int, subset: str) -> float:
        """How much further from its share of each class the subset would be with that group. Below 0 it is nearer."""
        cost = 0.0
        for own, count in self._groups[number].items():
            gap = self._held[subset][own] - _SHARE * self._totals[own]
            cost += ((gap + count) ** 2 - gap**2) / self._totals[own]
        return cost

    def _put_best(self, candidates: Sequence[int], subset: str) -> None:
        if candidates:
            self.put(min(candidates, key=lambda number: self._cost(number, subset)), subset)

    def fill(self, subset: str, step: int) -> None:
        """First a group of each class, and then any that fit. It goes forwards or backwards, as `step` is 1 or -1."""
        order = range(len(self._groups))[::step]
        for own, numbers in sorted(self._groups_of.items(), key=lambda item: len(item[1])):
            if not self._held[subset][own] and len(numbers) >= _LEAST_TO_COVER:
                self._put_best(list(filter(self._can_spare, numbers[::step])), subset)
        for number in order:
            if self._can_spare(number) and self._cost(number, subset) < 0:
                self.put(number, subset)
        free = [number for number in order if not self.subsets[number]]
        if subset not in self.subsets and len(free) + self.subsets.count("train") > 1:
            self._put_best(free, subset)


def held_out_by_group(classes: np.ndarray, keys: np.ndarray, wanted: Sequence[str], before: np.ndarray) -> np.ndarray:
    """Each example's subset. One that had any `before` keeps it, and new ones of its group join it.

    A wanted subset stays empty if there are too few groups.
    """
    numbers, groups = _counted(classes, keys)
    shares = _Shares(groups, np.bincount(classes).tolist())
    for subset in ("train", *wanted):  # a group that was parted counts as trained on
        for number in np.unique(numbers[before == subset]).tolist():
            if not shares.subsets[number]:
                shares.put(number, subset)
    for subset in wanted:
        shares.fill(subset, step=1 if subset == "eval" else -1)
    return np.where(before == "", text_column([subset or "train" for subset in shares.subsets])[numbers], before)


def folds_by_group(classes: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """Each example's fold. From the largest on, each group goes where its classes are scarcest."""
    numbers, groups = _counted(classes, keys)
    totals, sizes = np.bincount(classes), np.bincount(numbers)
    held, folds = np.zeros((count, len(totals))), np.zeros(len(groups), int)
    fold_sizes = np.zeros(count)
    for number in np.argsort(-sizes, kind="stable"):
        own, counts = list(groups[number]), list(groups[number].values())
        crowding = held[:, own] @ (counts / totals[own])
        folds[number] = fold = np.lexsort((fold_sizes, crowding))[0]
        held[fold, own] += counts
        fold_sizes[fold] += sizes[number]
    return folds[numbers]
