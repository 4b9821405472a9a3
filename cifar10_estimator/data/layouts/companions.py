"""Files that belong to another image, as a mask or a thumbnail does. Names suggest them, and pixels confirm them."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cifar10_estimator.data.photos import images

_TELLING_WORD = re.compile(r"mask|thumb|segment|annot|ground.?truth|label|preview|(?<![a-z])(seg|gt)s?(?![a-z])")
_LEAST_PAIRS, _PAIRS_SEEN = 2, 12
_MOST_FOLDERS = 50  # that are compared for one name
_SIDE = 64
_MOST_SHADES, _FLAT_SHARE = 6, 0.9  # a mask has so few shades in so much of it
_ALIKE = 8  # the mean difference of two small copies of one picture, of 255


class Pair(NamedTuple):
    photo: str
    companion: str


class Companions(NamedTuple):
    confirmed: dict[str, str]  # by id, the photo that it belongs to
    namesakes: list[Pair]  # that differ only in their extensions, and are too many to do so by chance


class _Glance(NamedTuple):
    size: tuple[int, int]
    is_flat: bool
    small: np.ndarray


def _glance(path: Path) -> _Glance:
    grey = images.decode(path, 1, least=4 * _SIDE)
    counts = np.sort(grey.resize((_SIDE, _SIDE), Image.Resampling.NEAREST).histogram())
    small = np.asarray(grey.resize((8, 8), Image.Resampling.BOX), int)
    rows, columns, _ = images.peek(path)
    return _Glance(
        (min(rows, columns), max(rows, columns)), counts[-_MOST_SHADES:].sum() >= _FLAT_SHARE * _SIDE**2, small
    )


def _belongs(root: Path, pair: Pair) -> bool:
    try:
        photo, other = _glance(root / pair.photo), _glance(root / pair.companion)
    except images.UnreadableImage:
        return False
    is_mask = other.is_flat and not photo.is_flat and other.size == photo.size
    is_thumbnail = other.size < photo.size and np.abs(photo.small - other.small).mean() < _ALIKE
    return is_mask or bool(is_thumbnail)


def _shorter_stems(stem: str) -> Iterator[tuple[str, str]]:
    """Each is the stem without words at one end, and comes with a pattern of what was taken off."""
    for gap in re.finditer(r"[_\-. ]", stem):
        before, after = stem[: gap.start()], stem[gap.end() :]
        if re.search(r"[a-z]", after):
            yield before, "*" + re.sub(r"\d+", "#", stem[gap.start() :])
        if re.search(r"[a-z]", before):
            yield after, re.sub(r"\d+", "#", stem[: gap.end()]) + "*"
    if (word := _TELLING_WORD.match(stem)) and (number := re.search(r"[_\-. ]?\d.*", stem)):  # mask_7 beside image_7
        yield from ((name + number[0], f"{word[0]}#") for name in ("image", "img", "photo"))


def _pairs_by_kind(ids: Sequence[str]) -> dict[tuple[str, str], list[Pair]]:
    """A kind is the way in which the two names differ: in the extension, the stem or the folder, and how."""
    by_stem: dict[tuple[str, str], list[str]] = defaultdict(list)
    for image in ids:
        folder, name = os.path.split(image)
        by_stem[folder, os.path.splitext(name)[0].lower()].append(image)
    telling = {folder for folder, _ in by_stem if _TELLING_WORD.search(folder.lower())}
    plain_folders = defaultdict(list)  # by stem
    if telling:
        for folder, stem in by_stem:
            if folder not in telling:
                plain_folders[stem].append(folder)

    kinds = defaultdict(list)
    for (folder, stem), own in by_stem.items():
        for photo, other in itertools.permutations(own, 2):
            kinds["extension", f"{Path(photo).suffix} {Path(other).suffix}".lower()].append(Pair(photo, other))
        for shorter, pattern in _shorter_stems(stem):
            for photo in by_stem.get((folder, shorter), ())[:1]:
                kinds["stem", pattern] += [Pair(photo, other) for other in own]
        if folder in telling:
            for name in dict.fromkeys([stem, *(shorter for shorter, _ in _shorter_stems(stem))]):
                if near := _nearest(folder, plain_folders.get(name, [])):
                    marked = next(part for part in folder.lower().split("/") if _TELLING_WORD.search(part))
                    kinds["folder", marked] += [Pair(by_stem[near[0], name][0], other) for other in own]
                    break
    return kinds


def _nearest(folder: str, others: Sequence[str]) -> list[str]:
    """The one, if any, whose path shares the most names with this folder's."""
    names = set(folder.split("/"))
    return sorted(others[:_MOST_FOLDERS], key=lambda other: -len(names.intersection(other.split("/"))))[:1]


def find_companions(root: Path, ids: Sequence[str]) -> Companions:
    """It opens a few files of each kind."""
    confirmed: dict[str, str] = {}
    namesakes: list[Pair] = []
    for (difference, pattern), pairs in _pairs_by_kind(ids).items():
        is_told = difference == "stem" and bool(_TELLING_WORD.search(pattern))
        if len(pairs) < _LEAST_PAIRS and not is_told:
            continue
        seen = pairs[:: len(pairs) // _PAIRS_SEEN + 1]
        if is_told or 2 * sum(_belongs(root, pair) for pair in seen) > len(seen):
            confirmed |= {pair.companion: pair.photo for pair in pairs}
        elif difference == "extension" and 5 * len(pairs) >= len(ids):
            namesakes += pairs
    return Companions(confirmed, [pair for pair in namesakes if confirmed.keys().isdisjoint(pair)])
