"""What the user is told of subsets that overlap, or that lack a class."""

import logging

import numpy as np

from cifar10_estimator.data.contract import SUBSETS
from cifar10_estimator.data.index import NO_GROUP, Index
from cifar10_estimator.errors import counted, listed, plural

logger = logging.getLogger(__name__)

_MOST_LISTED = 20


def _warn_of_lacking_classes(index: Index) -> None:
    kind = index.kind
    for subset in filter(index.has, SUBSETS):
        occurring = kind.occurring(index.labels[index.rows_of(subset)], len(index.names))
        if lacking := [index.names[number] for number in np.flatnonzero(~occurring)]:
            noun = plural(len(lacking), kind.noun, kind.nouns)
            logger.warning(f"the {subset} subset has no example of the {noun} {listed(lacking)}.")


def _warn_of_copies(given: Index) -> None:
    originals, labels = given.originals(), given.label_texts()

    def warn(heading: str, copies: np.ndarray) -> None:
        lines = [
            f"{given.name_of(copy)} ({labels[copy]}) is {given.name_of(first)} ({labels[first]})"
            for copy, first in zip(copies[:_MOST_LISTED], originals[copies])
        ]
        if len(copies) > _MOST_LISTED:
            lines.append(f"and {len(copies) - _MOST_LISTED:,} more, which a job lists in its examples-used.csv")
        logger.warning("\n  ".join([f"{heading}:", *lines]))

    for subset in SUBSETS:
        rows = given.rows_of(subset)
        if len(shared := rows[given.subsets[originals[rows]] != subset]):
            others = " or ".join(dict.fromkeys(given.subsets[originals[shared]]))
            warn(f"{len(shared):,} of the {len(rows):,} {subset} images are also {others} images", shared)
    if len(differing := np.flatnonzero(labels != labels[originals])):
        warn(f"{counted(len(differing), 'image has', 'images have')} a copy in another class", differing)


def _warn_of_shared_groups(given: Index) -> None:
    trained = given.groups[given.rows_of("train")]
    for subset in ("validation", "eval"):
        own = given.groups[given.rows_of(subset)]
        if shared := np.isin(own[own != NO_GROUP], trained).sum():
            logger.warning(f"{shared:,} of the {len(own):,} {subset} images are of a group that is trained on.")


def warn_of_subsets(index: Index) -> None:
    _warn_of_lacking_classes(index)
    given = index.as_given()
    _warn_of_copies(given)
    if not index.found_by:
        _warn_of_shared_groups(given)
