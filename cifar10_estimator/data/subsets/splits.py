"""The subsets: what people call them, and how examples are held out for one that is missing."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.data.labels import occurring, strata
from cifar10_estimator.errors import UserError, listed

logger = logging.getLogger(__name__)

SUBSET_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "eval"),
}
_FILLERS = {"set", "data", "dataset", "split", "seg", "images", "image", "imgs", "img"}
_MOST_HELD = 10_000
HELD_OUT = "eval", "validation"  # in the order of their drawing
_LEAST_KEPT = 2  # of a class's images, for training


class Draw(Enum):
    """How examples are held out. Jobs and records keep the draw that they began with."""

    SPREAD = auto()  # by position, in the first release
    STRATIFIED = auto()  # by position, class by class
    BY_CONTENT = auto()

    def to_json(self) -> dict[str, bool]:
        return {"stratified": self is not Draw.SPREAD, "by_content": self is Draw.BY_CONTENT}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Draw":
        return (
            cls.BY_CONTENT if stored.get("by_content") else cls.STRATIFIED if stored.get("stratified") else cls.SPREAD
        )


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)]


def split_word_in(name: str) -> str | None:
    """Of a file's name, such as `mnist_train` or `trainLabels`: the last word that names a subset."""
    return next((word for word in reversed(words_of(name)) if word in SUBSET_OF), None)


def subset_named(name: str) -> str | None:
    """The subset that a whole name stands for: `Training_set` and `val2017` do, but `freight_train` does not."""
    words = [word for word in words_of(name) if word not in _FILLERS]
    return SUBSET_OF.get(words[0].removesuffix("set")) if len(words) == 1 else None


def subsets_of_words(words: Iterable[str | None]) -> dict[str, str]:
    """SUBSET_OF for a data set that uses these words. Beside a test set, `eval` may be its validation."""
    used = {word for word in words if word}
    is_validation = {"eval", "test"} <= used and "validation" not in map(SUBSET_OF.get, used)
    return SUBSET_OF | ({"eval": "validation"} if is_validation else {})


def check_shards(subset: str, paths: list[Path]) -> None:
    families = defaultdict(list)
    for path in paths:
        if match := re.match(r"(.*?)\d+-of-(\d+)", path.name):
            families[match[1], int(match[2])].append(path)
    for (_, total), shards in families.items():
        if total != len(shards):
            fix = "copy the rest" if len(shards) < total else "remove the copies"
            raise UserError(f"{shards[0].parent} has {len(shards)} of {total} {subset} shards; {fix}.")


def _held_size(count: int) -> int:
    return min(max(1, count // 10), _MOST_HELD)


def _spread(count: int) -> np.ndarray:
    """One from each stretch, at a drawn place: a fixed stride would miss classes that take turns."""
    edges = np.arange(_held_size(count) + 1) * count // _held_size(count)
    return np.random.RandomState(0).randint(edges[:-1], edges[1:])  # this generator's stream is frozen


def _stratified(labels: np.ndarray) -> np.ndarray:
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    rng, size = np.random.RandomState(0), _held_size(len(labels))
    quotas, remainders = np.divmod(counts * size, len(labels))
    quotas[np.lexsort((rng.random(len(counts)), -remainders))[: size - quotas.sum()]] += 1
    if len(counts) <= _MOST_HELD:
        quotas = np.maximum(quotas, counts >= 3)
    quotas = np.minimum(quotas, counts - 1)
    order = np.lexsort((rng.random(len(labels)), classes))
    ranks = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.sort(order[ranks < np.repeat(quotas, counts)])


def hold_out(labels: np.ndarray, stratified: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Positions to keep, and a tenth to hold out, drawn by position."""
    held = np.arange(0) if len(labels) < 2 else _stratified(labels) if stratified else _spread(len(labels))
    if not len(held):
        raise UserError("There are too few examples to hold any out for validation and testing; add more.")
    return np.setdiff1d(np.arange(len(labels)), held), held


class Division(NamedTuple):
    subsets: np.ndarray  # each example's
    moved: np.ndarray  # the positions of those that are not where their content alone would put them

    def announce(self, ids: Sequence[str] | np.ndarray) -> None:
        if len(self.moved):
            moves = listed([f"{ids[position]} to {self.subsets[position]}" for position in self.moved])
            logger.info(
                f"Some classes are too rare for the draw to reach every subset, so {len(self.moved):,} "
                f"image{'s were' if len(self.moved) > 1 else ' was'} moved, and may move again later: {moves}."
            )


def _spare_rare_classes(subsets: np.ndarray, wanted: Sequence[str]) -> np.ndarray:
    """One class's distinct images, in their digests' order. Each move takes another end of that order."""
    subsets = subsets.copy()
    held = np.flatnonzero(subsets != "train")[::-1]
    subsets[held[: max(0, _LEAST_KEPT - len(subsets) + len(held))]] = "train"
    for subset in wanted:
        kept = np.flatnonzero(subsets == "train")
        if subset not in subsets and len(kept) > _LEAST_KEPT:
            subsets[kept[-HELD_OUT.index(subset)]] = subset
    return subsets


def _by_content(labels: np.ndarray, digests: np.ndarray, wanted: Sequence[str]) -> Division:
    """The lowest tenth of all possible digests is the test's, and the next the validation's."""
    distinct, copies = np.unique(digests, return_inverse=True)
    drawn, classes = np.full(len(distinct), "train", "U10"), np.full(len(distinct), labels.max())
    np.minimum.at(classes, copies, labels)
    for subset in wanted:
        drawn[distinct // np.uint64(2**64 // 10) == HELD_OUT.index(subset)] = subset
    subsets, order = drawn.copy(), np.argsort(classes, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        subsets[own] = _spare_rare_classes(drawn[own], wanted)
    return Division(subsets[copies], np.flatnonzero((subsets != drawn)[copies]))


def _by_group(labels: np.ndarray, keys: np.ndarray, wanted: Sequence[str]) -> Division:
    """Where the groups of no class are enough to spare one, all are taken together."""
    for classes in (labels, np.zeros_like(labels)):
        if np.isin(wanted, (division := _by_content(classes, keys, wanted)).subsets).all():
            return division
    raise UserError(
        f"{len(np.unique(keys))} groups are too few to hold any out for validation and testing; add more, or train "
        "without --group-column."
    )


def divide(
    labels: np.ndarray, digests: np.ndarray | None, wanted: Sequence[str], draw: Draw, groups: np.ndarray | None = None
) -> Division:
    """Holds out a tenth of the examples, or of their groups, for each `wanted` subset."""
    labels = strata(labels)
    if groups is not None and digests is not None:
        return _by_group(labels, np.where(groups, groups, digests), wanted)
    if draw is Draw.BY_CONTENT and digests is not None:
        division = _by_content(labels, digests, wanted)
        if np.isin(wanted, division.subsets).all():  # else no class has enough distinct images to spare one
            return division
    subsets, kept = np.full(len(labels), "train", "U10"), np.arange(len(labels))
    for subset in wanted:
        others, held = hold_out(labels[kept], draw is not Draw.SPREAD)
        subsets[kept[held]], kept = subset, kept[others]
    return Division(subsets, np.arange(0))


def name_lacking_classes(labels: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
    """`labels` are each subset's."""
    for subset, own in labels.items():
        if lacking := [names[number] for number in np.flatnonzero(~occurring(own, len(names))).tolist()]:
            kind = ("class", "classes", "tag", "tags")[2 * (own.ndim > 1) + (len(lacking) > 1)]
            logger.warning(f"the {subset} subset has no example of the {kind} {listed(lacking)}.")
