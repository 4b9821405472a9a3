"""Identical images: how they are recognised, and what the user is told of them."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cifar10_estimator.data.labels import texts

logger = logging.getLogger(__name__)

_MOST_LISTED = 20


def digest_of(content: bytes) -> int:
    """The first 64 bits of its SHA-256."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def group_digests(names: Sequence[str]) -> np.ndarray:
    """0 stands for no group."""
    return np.array([digest_of(name.encode(errors="backslashreplace")) if name else 0 for name in names], np.uint64)


class Listing(NamedTuple):
    """Each is by example."""

    subsets: np.ndarray
    ids: np.ndarray
    labels: np.ndarray  # in words
    digests: np.ndarray

    @classmethod
    def of(cls, subsets: Mapping[str, tuple[ArrayLike, np.ndarray, np.ndarray]], names: Sequence[str]) -> "Listing":
        """From each subset's ids, labels and digests."""
        ids, labels, digests = (np.concatenate(column) for column in zip(*subsets.values()))
        return cls(
            np.repeat(list(subsets), [len(own[1]) for own in subsets.values()]),
            ids,
            texts(labels, names),
            digests,
        )

    def originals(self) -> np.ndarray:
        """For each example, the position of the first that has the same image."""
        _, firsts, groups = np.unique(self.digests, return_index=True, return_inverse=True)
        return firsts[groups]

    def name_of(self, position: int) -> str:
        name = str(self.ids[position])
        return f"{self.subsets[position]} record {name}" if name.isdecimal() else name


def _warn(listing: Listing, heading: str, copies: np.ndarray, originals: np.ndarray) -> None:
    def shown(position: int) -> str:
        return f"{listing.name_of(position)} ({listing.labels[position]})"

    lines = [f"{shown(copy)} is {shown(originals[copy])}" for copy in copies[:_MOST_LISTED]]
    rest = [f"and {len(copies) - _MOST_LISTED:,} more, which a job lists in its examples-used.csv"]
    logger.warning("\n  ".join([f"{heading}:", *lines, *rest * (len(copies) > _MOST_LISTED)]))


def warn_of_shared_groups(groups: Mapping[str, np.ndarray | None]) -> None:
    """`groups` are those of each subset that the user made."""
    if (trained := groups.get("train")) is None:
        return
    for subset, own in groups.items():
        if subset != "train" and own is not None and (shared := np.isin(own[own > 0], trained).sum()):
            logger.warning(f"{shared:,} of the {len(own):,} {subset} images are of a group that is trained on.")


def warn_of_copies(listing: Listing) -> None:
    """`listing` has the subsets that the user made, with the training one first."""
    originals = listing.originals()
    for subset in dict.fromkeys(listing.subsets.tolist()):
        is_own = listing.subsets == subset
        if len(shared := np.flatnonzero(is_own & (listing.subsets[originals] != subset))):
            others = " or ".join(dict.fromkeys(listing.subsets[originals[shared]].tolist()))
            heading = f"{len(shared):,} of the {is_own.sum():,} {subset} images are also {others} images"
            _warn(listing, heading, shared, originals)
    if len(differing := np.flatnonzero(listing.labels != listing.labels[originals])):
        count = f"{len(differing):,} images have" if len(differing) > 1 else "1 image has"
        _warn(listing, f"{count} a copy in another class", differing, originals)
