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

COMPANION_WORD = re.compile(r"mask|thumb|segment|annot|ground.?truth|label|preview|(?<![a-z])(seg|gt)s?(?![a-z])")
_LEAST_PAIRS, _PAIRS_SEEN = 2, 12
_MOST_FOLDERS = 50  # that are compared for one name
_SIDE = 64
_MOST_SHADES, _FLAT_SHARE = 6, 0.9  # a mask has so few shades in so much of it
_ALIKE = 8  # the mean difference of two small copies of one picture, of 255

ByStem = dict[tuple[str, str], list[str]]  # images, by their folder and their stem in lower case
Kind = tuple[str, str]  # in what two paths differ (the extension, the stem or the folder), and how


class Pair(NamedTuple):
    photo: str
    companion: str


class Companions(NamedTuple):
    confirmed: dict[str, str]  # by id, the photo that it belongs to
    namesakes: list[Pair]  # that differ only in their extensions, and are too many to do so by chance


class _Glance(NamedTuple):
    size: list[int]  # the shorter side first, as a photo may be stored turned
    is_flat: bool
    small: np.ndarray


def _glance(path: Path) -> _Glance:
    grey = images.decode(path, 1, least=4 * _SIDE)
    counts = np.sort(grey.resize((_SIDE, _SIDE), Image.Resampling.NEAREST).histogram())
    small = np.asarray(grey.resize((8, 8), Image.Resampling.BOX), int)
    rows, columns, _ = images.peek(path)
    is_flat = counts[-_MOST_SHADES:].sum() >= _FLAT_SHARE * _SIDE**2
    return _Glance(sorted((rows, columns)), is_flat, small)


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
    if (word := COMPANION_WORD.match(stem)) and (number := re.search(r"[_\-. ]?\d.*", stem)):  # mask_7 beside image_7
        yield from ((name + number[0], f"{word[0]}#") for name in ("image", "img", "photo"))


def _in_one_folder(by_stem: ByStem) -> Iterator[tuple[Kind, Pair]]:
    for (folder, stem), own in by_stem.items():
        for photo, other in itertools.permutations(own, 2):
            yield ("extension", f"{Path(photo).suffix} {Path(other).suffix}".lower()), Pair(photo, other)
        for shorter, pattern in _shorter_stems(stem):
            if photos := by_stem.get((folder, shorter)):
                yield from ((("stem", pattern), Pair(photos[0], other)) for other in own)


def _in_their_own_folders(by_stem: ByStem) -> Iterator[tuple[Kind, Pair]]:
    """Such as masks/. The photo is the namesake whose path has the most folders in common with theirs."""
    marked = {folder: word[0] for folder, _ in by_stem if (word := COMPANION_WORD.search(folder.lower()))}
    of_photos = defaultdict(list)  # folders, by stem
    for folder, stem in by_stem:
        if folder not in marked:
            of_photos[stem].append(folder)
    for (folder, stem), own in by_stem.items():
        if folder not in marked:
            continue
        stems = stem, *(shorter for shorter, _ in _shorter_stems(stem))
        if name := next((each for each in stems if each in of_photos), None):
            parts = set(folder.split("/"))
            nearest = max(of_photos[name][:_MOST_FOLDERS], key=lambda other: len(parts & {*other.split("/")}))
            yield from ((("folder", marked[folder]), Pair(by_stem[nearest, name][0], other)) for other in own)


def _pairs_by_kind(ids: Sequence[str]) -> dict[Kind, list[Pair]]:
    by_stem: ByStem = defaultdict(list)
    for image in ids:
        folder, name = os.path.split(image)
        by_stem[folder, os.path.splitext(name)[0].lower()].append(image)
    kinds = defaultdict(list)
    for kind, pair in itertools.chain(_in_one_folder(by_stem), _in_their_own_folders(by_stem)):
        kinds[kind].append(pair)
    return kinds


def find_companions(root: Path, ids: Sequence[str]) -> Companions:
    """It opens a few files of each kind."""
    confirmed: dict[str, str] = {}
    namesakes: list[Pair] = []
    for (difference, pattern), pairs in _pairs_by_kind(ids).items():
        # In a folder such as with_mask, that word may be the class's.
        is_told = difference == "stem" and bool(COMPANION_WORD.search(pattern))
        is_told &= not any(COMPANION_WORD.search(os.path.dirname(pair.photo).lower()) for pair in pairs)
        if len(pairs) < _LEAST_PAIRS and not is_told:
            continue
        seen = pairs[:: len(pairs) // _PAIRS_SEEN + 1]
        if is_told or 2 * sum(_belongs(root, pair) for pair in seen) > len(seen):
            confirmed |= {pair.companion: pair.photo for pair in pairs}
        elif difference == "extension" and 5 * len(pairs) >= len(ids):
            namesakes += pairs
    return Companions(confirmed, [pair for pair in namesakes if confirmed.keys().isdisjoint(pair)])
