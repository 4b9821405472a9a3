"""From likenesses and hints to links between images, and from those to groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cifar10_estimator.data.grouping.hints import Hints, Holds, agreeing
from cifar10_estimator.data.grouping.likeness import Likeness

# Limits on a Likeness's ratio. Strangers often come within the looser two, so each needs a further reason.
_ALWAYS, _AMONG_REPEATS, _WITH_A_HINT = 0.2, 0.5, 0.7
# Images are taken to repeat where this share of a set, or of a class, has a neighbour within that ratio.
_CLOSE, _SHARE_OF_A_SET, _SHARE_OF_A_CLASS, _LEAST_CLOSE = 0.3, 0.15, 0.3, 6
_SLACK_OF_A_NAME = 0.3
_FIRM, _LEAST_OF_A_WHOLE = 0.5, 8  # a slack, and images
_MOST_OF_A_CLASS, _NEVER_OVERSIZED = 0.5, 8  # a share, and images
_TIGHTENING, _TIGHTEST = 0.8, 0.01


class Images(NamedTuple):
    """What is known of distinct images, besides their looks."""

    ids: np.ndarray
    times: np.ndarray  # in seconds, or NaN
    classes: np.ndarray  # from 0 on
    parts: np.ndarray  # a number for each subset that the user made


class Links(NamedTuple):
    one: np.ndarray
    other: np.ndarray
    slack: np.ndarray  # from 0 for a sure link, to 1 for one that was only just made

    def select(self, chosen: np.ndarray) -> "Links":
        return Links(self.one[chosen], self.other[chosen], self.slack[chosen])

    @classmethod
    def joined(cls, several: Sequence["Links"]) -> "Links":
        return cls(*map(np.concatenate, zip(*several)))


def _are_common(is_close: np.ndarray, kinds: np.ndarray, share: float) -> np.ndarray:
    """For each image, whether that share of those of its kind is close."""
    counts = np.bincount(kinds, is_close)
    return (counts >= np.maximum(_LEAST_CLOSE, share * np.bincount(kinds)))[kinds]


class _Repeats(NamedTuple):
    """For each image, whether it is among repeats. The user's subsets may each have some, and yet share none."""

    within: np.ndarray
    across: np.ndarray


def _is_across(likeness: Likeness, images: Images) -> np.ndarray:
    return images.parts[:, None] != images.parts[likeness.rows]


def _repeats(likenesses: Sequence[Likeness], images: Images) -> _Repeats:
    """What one likeness shows holds for all."""
    within, across = np.zeros((2, len(images.ids)), bool)
    for likeness in likenesses:
        is_close, is_across = likeness.ratios < _CLOSE, _is_across(likeness, images)
        has_twin = (is_close & ~is_across).any(1)
        within |= _are_common(has_twin, images.parts, _SHARE_OF_A_SET)
        within |= _are_common(has_twin, images.classes, _SHARE_OF_A_CLASS)
        across |= _are_common((is_close & is_across).any(1), images.parts, _SHARE_OF_A_SET)
    return _Repeats(within, across)


def _limits(likeness: Likeness, images: Images, repeats: _Repeats, hints: Sequence[Holds]) -> np.ndarray:
    """For each image and neighbour."""
    is_across, rows = _is_across(likeness, images), np.arange(len(images.ids))[:, None]
    limits = np.where(np.where(is_across, repeats.across[rows], repeats.within[rows]), _AMONG_REPEATS, _ALWAYS)
    for holds in hints:
        limits = np.where(holds(rows, likeness.rows), np.where(is_across, _AMONG_REPEATS, _WITH_A_HINT), limits)
    return limits


def links_among(images: Images, likenesses: Sequence[Likeness]) -> tuple[Links, list[str]]:
    """The first of the `likenesses` is the one that hints must agree with. Also names the hints that did."""
    judge, several = Hints(likenesses[0], images.classes), []
    hints = judge.of_sequences(images.ids, images.times)
    if subjects := judge.subjects(images.ids):
        hints["names"] = agreeing(subjects.anywhere)
        named = np.flatnonzero(subjects.sure != np.arange(len(images.ids)))
        several.append(Links(named, subjects.sure[named], np.full(len(named), _SLACK_OF_A_NAME)))
    repeats = _repeats(likenesses, images)
    for likeness in likenesses:
        slack = likeness.ratios / _limits(likeness, images, repeats, list(hints.values()))
        rows, ranks = np.nonzero(slack < 1)
        several.append(Links(rows, likeness.rows[rows, ranks], slack[rows, ranks]))
    return Links.joined(several), list(hints)


def _connected(count: int, links: Links) -> np.ndarray:
    """For each row, the first of those that links lead to."""
    firsts = np.arange(count)
    while (firsts[links.one] != firsts[links.other]).any():
        one, other = firsts[links.one], firsts[links.other]
        np.minimum.at(firsts, np.maximum(one, other), np.minimum(one, other))
        while (firsts != firsts[firsts]).any():
            firsts = firsts[firsts]
    return firsts


def _without_strays(links: Links, count: int) -> Links:
    """Two large groups that firm links hold together are whole, as two videos are. A loose link does not join them."""
    is_firm = links.slack < _FIRM
    firsts = _connected(count, links.select(is_firm))
    is_whole = np.bincount(firsts)[firsts] >= _LEAST_OF_A_WHOLE
    return links.select(is_firm | ~(is_whole[links.one] & is_whole[links.other]))


def _in_oversized(firsts: np.ndarray, classes: np.ndarray) -> np.ndarray:
    _, cells, counts = np.unique(firsts * (classes.max() + 1) + classes, return_inverse=True, return_counts=True)
    holds_most = counts[cells] > np.maximum(_NEVER_OVERSIZED, _MOST_OF_A_CLASS * np.bincount(classes)[classes])
    return np.isin(firsts, firsts[holds_most])


def grouped(links: Links, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the first of its group, and the slack that its links were held to.

    A group with most of a class could be neither held out nor trained without, so it is parted at its weakest links.
    """
    links, allowed = _without_strays(links, len(classes)), np.ones(len(classes))
    while True:
        firsts = _connected(len(classes), links.select(links.slack < allowed[links.one]))
        if not (is_oversized := _in_oversized(firsts, classes)).any():
            return firsts, allowed
        allowed[is_oversized] *= _TIGHTENING
        allowed[allowed < _TIGHTEST] = 0
