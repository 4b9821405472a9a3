"""How examples are held out for a subset that the user did not make."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cifar10_estimator.data.index import NO_GROUP, Index, text_column
from cifar10_estimator.data.subsets.by_groups import held_out_by_group
from cifar10_estimator.errors import UserError, counted, listed, plural

logger = logging.getLogger(__name__)

HELD_OUT = "eval", "validation"  # in the order of their drawing
_MOST_HELD = 10_000  # by position
_LEAST_KEPT = 2  # of a class's images, for training


class Division(NamedTuple):
    subsets: np.ndarray  # each example's
    is_moved: np.ndarray  # whether it is elsewhere than its content alone would put it


def held_size(count: int) -> int:
    return min(max(1, count // 10), _MOST_HELD)


def tenth_of_each_class(classes: np.ndarray) -> np.ndarray:
    """Their positions."""
    _, numbers, counts = np.unique(classes, return_inverse=True, return_counts=True)
    rng, size = np.random.RandomState(0), held_size(len(classes))  # this generator's stream is frozen
    quotas, remainders = np.divmod(counts * size, len(classes))
    quotas[np.lexsort((rng.random(len(counts)), -remainders))[: size - quotas.sum()]] += 1
    if len(counts) <= _MOST_HELD:
        quotas = np.maximum(quotas, counts >= 3)
    quotas = np.minimum(quotas, counts - 1)
    order = np.lexsort((rng.random(len(classes)), numbers))
    ranks = np.arange(len(classes)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.sort(order[ranks < np.repeat(quotas, counts)])


def by_position(
    classes: np.ndarray, wanted: Sequence[str], choose: Callable[[np.ndarray], np.ndarray] = tenth_of_each_class
) -> np.ndarray:
    """Each example's subset. `choose` gives the positions to hold out, from the classes of those that are left."""
    subsets = text_column(["train"] * len(classes))
    for subset in wanted:
        left = np.flatnonzero(subsets == "train")
        if len(left) < 2 or not len(held := choose(classes[left])):
            raise UserError("There are too few examples to hold any out for validation and testing; add more.")
        subsets[left[held]] = subset
    return subsets


def _spare_rare_classes(subsets: np.ndarray, wanted: Sequence[str]) -> np.ndarray:
    """One class's distinct images, in their digests' order. Each move takes another end of that order."""
    subsets = subsets.copy()
    held = np.flatnonzero(subsets != "train")[::-1]
    lacking = _LEAST_KEPT - (len(subsets) - len(held))
    subsets[held[: max(0, lacking)]] = "train"
    for subset in wanted:
        kept = np.flatnonzero(subsets == "train")
        if subset not in subsets and len(kept) > _LEAST_KEPT:
            subsets[kept[0] if subset == "eval" else kept[-1]] = subset
    return subsets


def by_content(classes: np.ndarray, digests: np.ndarray, wanted: Sequence[str]) -> Division:
    """The lowest tenth of all possible digests is the test's, and the next the validation's."""
    distinct, copies = np.unique(digests, return_inverse=True)
    least_classes = np.full(len(distinct), classes.max())  # copies may disagree
    np.minimum.at(least_classes, copies, classes)
    drawn = text_column(["train"] * len(distinct))
    for subset in wanted:
        drawn[distinct // np.uint64(2**64 // 10) == HELD_OUT.index(subset)] = subset
    subsets, order = drawn.copy(), np.argsort(least_classes, kind="stable")
    for of_one_class in np.split(order, np.flatnonzero(np.diff(least_classes[order])) + 1):
        subsets[of_one_class] = _spare_rare_classes(drawn[of_one_class], wanted)
    return Division(subsets[copies], (subsets != drawn)[copies])


def _parts_a_group(pool: Index, subsets: np.ndarray) -> bool:
    is_counted = (pool.groups != NO_GROUP) & (subsets != "")
    groups = pool.groups[is_counted].tolist()
    return len(set(zip(groups, subsets[is_counted]))) > len(set(groups))


def _subsets_before(pool: Index, earlier: Index | None, wanted: Sequence[str]) -> np.ndarray:
    """Empty for a new image, and for all if `earlier` was divided into other subsets or by other given groups."""
    nothing, needed = text_column([""] * len(pool)), {"train", *wanted}
    if not earlier:
        return nothing
    earlier = earlier.of_subset("+".join(sorted(needed)))
    by_digest = dict(zip(earlier.digests.tolist(), earlier.subsets))
    by_both = dict(zip(zip(earlier.ids, earlier.digests.tolist()), earlier.subsets))  # copies may have been parted
    before = text_column(
        [by_both.get((name, key)) or by_digest.get(key, "") for name, key in zip(pool.ids, pool.digests.tolist())]
    )
    is_usable = set(before) - {""} == needed and (pool.found_by or not _parts_a_group(pool, before))
    return before if is_usable else nothing


def _without_groups(classes: np.ndarray, digests: np.ndarray, wanted: Sequence[str], is_published: bool) -> Division:
    if not is_published:
        division = by_content(classes, digests, wanted)
        if set(wanted) <= set(division.subsets):  # else no class has enough distinct images to spare one
            return division
    return Division(by_position(classes, wanted), np.zeros(len(classes), bool))


def _divide(pool: Index, wanted: Sequence[str], is_published: bool, before: np.ndarray) -> Division:
    classes = pool.kind.strata(pool.labels)
    if pool.groups.any():
        subsets = held_out_by_group(classes, pool.group_keys(), wanted, before)
        if set(wanted) <= set(subsets):
            return Division(subsets, np.zeros(len(pool), bool))
        if not pool.found_by:
            raise UserError(
                f"{len(np.unique(pool.group_keys()))} groups are too few to hold any out for validation and testing; "
                "add more, or train without --group-column."
            )
    subsets, is_moved = _without_groups(classes, pool.digests, wanted, is_published)
    return Division(np.where(before == "", subsets, before), is_moved & (before == ""))


@dataclass(frozen=True)
class Drawn:
    index: Index
    moved: Sequence[str] = ()  # for the sake of rare classes, in words

    def announce(self) -> None:
        if count := len(self.moved):
            logger.info(
                f"Some classes are too rare for the draw to reach every subset, so {counted(count, 'image')} "
                f"{plural(count, 'was', 'were')} moved: {listed(self.moved)}."
            )


def draw(given: Index, held_out: Sequence[str], is_published: bool = False, earlier: Index | None = None) -> Drawn:
    """Holds out a tenth of the training examples, in whole groups, for each of those subsets that it lacks."""
    if not (wanted := tuple(subset for subset in held_out if not given.has(subset))):
        return Drawn(given)
    rows = given.rows_of("train")
    pool = given.select(rows)
    division = _divide(pool, wanted, is_published, _subsets_before(pool, earlier, wanted))
    subsets = given.subsets.copy()
    subsets[rows] = division.subsets
    moved = [f"{pool.ids[row]} to {division.subsets[row]}" for row in np.flatnonzero(division.is_moved)]
    return Drawn(replace(given, subsets=subsets, drawn=wanted), moved)
