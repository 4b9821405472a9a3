"""Gives an index its groups of look-alikes. A found group is named by the least digest that it began with."""

import logging
from dataclasses import replace

import numpy as np

from cifar10_estimator.data.grouping import likeness, linking
from cifar10_estimator.data.grouping.linking import Images, Links
from cifar10_estimator.data.grouping.looks import Looks
from cifar10_estimator.data.index import NO_GROUP, Index
from cifar10_estimator.errors import counted, in_a_row, listed

logger = logging.getLogger(__name__)

EMBEDDINGS, THUMBNAILS = "embeddings", "thumbnails"
_LEAST_IMAGES = 4
_FORCED_APART = 0.3  # a group that was parted even at links of this slack may well be one subject


def _warn_of_parted(index: Index, was_forced_apart: np.ndarray) -> None:
    classes = index.kind.strata(index.labels)
    if len(parted := np.unique(classes[was_forced_apart])):
        whose = f" of {listed([index.names[number] for number in parted])}" if classes.any() else ""
        logger.warning(
            f"most images{whose} look alike, too many to hold out together. If they show one subject, the score is "
            "too high; add other subjects."
        )


def _joining(links: Links, firsts: np.ndarray, is_known: np.ndarray) -> dict[int, int]:
    """By the first row of a group of new images, the known image that it is most surely linked to."""
    across = links.select(is_known[links.one] != is_known[links.other])
    new = np.where(is_known[across.one], across.other, across.one)
    known = np.where(is_known[across.one], across.one, across.other)
    surest_last = np.argsort(-across.slack, kind="stable")
    return dict(zip(firsts[new[surest_last]].tolist(), known[surest_last].tolist()))


def _keys_of_distinct(
    index: Index, looks: Looks, parts: np.ndarray, is_known: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """An image that is alone gets its own digest. Also names the evidence."""
    classes = np.unique(index.kind.strata(index.labels), return_inverse=True)[1]
    likenesses = {} if looks.embeddings is None else {EMBEDDINGS: likeness.by_embeddings(looks.embeddings, classes)}
    likenesses[THUMBNAILS] = likeness.by_thumbnails(looks.thumbnails, classes)
    links, hints = linking.links_among(Images(index.ids, looks.times, classes, parts), list(likenesses.values()))

    firsts, allowed = linking.grouped(links.select(~is_known[links.one] & ~is_known[links.other]), classes)
    _warn_of_parted(index, allowed < _FORCED_APART)
    keys, least = index.group_keys(), index.digests.copy()
    np.minimum.at(least, firsts, index.digests)
    for first, known in _joining(links, firsts, is_known).items():
        least[first] = keys[known]
    return np.where(is_known, keys, least[firsts]), [*likenesses, *hints]


def with_found_groups(index: Index, looks: Looks, parts: np.ndarray, is_known: np.ndarray) -> Index:
    """`parts` name the subsets that the user made. The rows that are known keep their groups, and others may join."""
    distinct, copies = np.unique(index.originals(), return_inverse=True)
    if len(distinct) < _LEAST_IMAGES:
        return index
    if len(distinct) < len(index):
        looks = looks.select(distinct)
    part_numbers = np.unique(parts, return_inverse=True)[1]
    keys, evidence = _keys_of_distinct(index.select(distinct), looks, part_numbers[distinct], is_known[distinct])
    _, numbers, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    is_alone = (sizes[numbers] == 1) & (keys == index.digests[distinct])
    groups = np.where(is_alone, np.uint64(NO_GROUP), keys)[copies]
    return replace(index, groups=groups, found_by=tuple(dict.fromkeys((*evidence, *index.found_by))))


def describe_groups(index: Index) -> None:
    if not index.found_by:
        return
    grouped = index.groups[index.groups != NO_GROUP]
    if not len(grouped):
        logger.info("No images look like repeats of one subject.")
        return
    sizes = np.unique(grouped, return_counts=True)[1]
    logger.info(
        f"By their {in_a_row(index.found_by)}, {len(grouped):,} of the {len(index):,} images are look-alikes, in "
        f"{counted(len(sizes), 'group')} of up to {sizes.max():,}. Each counts as one subject (--group-column)."
    )
