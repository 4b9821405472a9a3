"""Where a data set's groups come from: the user, an earlier index, or a search."""

import logging
import os
import re
from dataclasses import replace

import numpy as np

from cifar10_estimator.config.schema import LabelSettings
from cifar10_estimator.config.values import NO_GROUPS
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.grouping.finding import EMBEDDINGS, with_found_groups
from cifar10_estimator.data.grouping.hints import parts_of
from cifar10_estimator.data.grouping.looks import Embed, looks_of
from cifar10_estimator.data.index import NO_GROUP, Index, group_digest
from cifar10_estimator.data.sources.source import Source
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)

_MOST_SEARCHED = 200_000
_TINY, _LEAST_OF_A_BENCHMARK = 32, 10_000  # pixels, and images


def _group_in(name: str, part: str) -> str:
    if part.isdecimal():
        return "".join(parts_of(name)[int(part) - 1 : int(part)])
    match = re.search(part, os.path.basename(name))
    if not match:
        return ""
    return "\n".join(match.groups("")) if match.re.groups else match[0]


def with_given_groups(index: Index, settings: LabelSettings, must_exist: bool) -> Index:
    """Under the values of --group-column that no reader has to know."""
    if settings.group_column == NO_GROUPS:
        return replace(index, groups=np.zeros_like(index.groups), found_by=())
    if not (part := settings.group_in_name):
        return index
    groups = np.array([group_digest(_group_in(name, part)) for name in index.ids], np.uint64)
    if must_exist and not groups.any():
        raise UserError(
            f"--group-column={settings.group_column} gives no image a group, with names such as {index.ids[0]}; "
            "give a part's number, as in name:1, or a regular expression that matches it."
        )
    return replace(index, groups=groups, found_by=())


def _has_given_groups(index: Index, settings: LabelSettings) -> bool:
    return bool(settings.group_column or (index.groups.any() and not index.found_by))


def with_groups_of(earlier: Index | None, index: Index, settings: LabelSettings) -> Index:
    """An image keeps the group that was found for it."""
    if not (earlier and earlier.found_by) or _has_given_groups(index, settings):
        return index
    before = dict(zip(earlier.digests.tolist(), earlier.groups.tolist()))
    groups = np.array([before.get(digest, NO_GROUP) for digest in index.digests.tolist()], np.uint64)
    return replace(index, groups=groups, found_by=earlier.found_by)


def _is_benchmark(source: Source) -> bool:
    """CIFAR, MNIST and their like, in any format. Their scores are for setting against published ones."""
    is_tiny = source.stored_shapes[:, :2].max() <= _TINY
    return source.is_published or (is_tiny and source.has_own("eval") and len(source.index) >= _LEAST_OF_A_BENCHMARK)


def searched(
    source: Source, data: DataSpec, settings: LabelSettings, earlier: Index | None = None, embed: Embed | None = None
) -> Index:
    """The source's index, with groups of look-alikes unless the user gave any."""
    index = source.index
    if _has_given_groups(index, settings) or _is_benchmark(source):
        return index
    if earlier and earlier.found_by:
        index, is_known = with_groups_of(earlier, index, settings), np.isin(index.digests, earlier.digests)
    else:  # what `convert` found stands, unless a network can do better
        is_known = np.full(len(index), bool(index.found_by) and (not embed or EMBEDDINGS in index.found_by))
    if is_known.all():
        return index
    if len(index) > _MOST_SEARCHED:
        logger.info(
            f"Look-alikes are not looked for among over {_MOST_SEARCHED:,} images; --group-column keeps any together."
        )
        return index
    looks = looks_of(Examples(index, source.pixels(data)), data, embed)
    parts = np.where(np.isin(index.subsets, source.drawn_before), "train", index.subsets)
    return with_found_groups(index, looks, parts, is_known)


def joined_to(known: Examples, new: Examples, data: DataSpec, embed: Embed | None) -> Index:
    """The index of the `new` images, each in the group of any `known` ones that it looks like."""
    # A folder of the same name is another folder.
    both = known.index.joined(replace(new.index, ids="new/" + new.index.ids))
    is_known = np.arange(len(both)) < len(known)
    looks = looks_of(known, data, embed).joined(looks_of(new, data, embed))
    found = with_found_groups(both, looks, is_known, is_known)
    return replace(new.index, groups=found.groups[~is_known], found_by=found.found_by)
