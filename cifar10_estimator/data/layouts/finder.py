"""From a cell of a table to the image that it names. Each look-up takes the same time, however many share a name."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from cifar10_estimator.data.labels import plain, spelling
from cifar10_estimator.data.layouts.folders import Folders, Place, holds_the_images
from cifar10_estimator.data.layouts.lines import MOST_COLUMNS, Line, Origin
from cifar10_estimator.data.photos.images import EXTENSIONS
from cifar10_estimator.data.subsets.names import subset_named


class Finder(Protocol):
    def candidates(self, cell: str, subset: str | None = None, home: str = "", row: Collection[str] = ()) -> list[str]:
        """Two at most. The table's `subset`, its `home` folder and the rest of its `row` decide among namesakes."""


def images_named(finder: Finder, origin: Origin, lines: Sequence[Line]) -> list[int]:
    """By each column of these lines."""
    found: dict[int, set[tuple[str, ...]]] = defaultdict(set)
    for line in lines:
        for column, cell in enumerate(line.cells[:MOST_COLUMNS]):
            found[column].add(tuple(finder.candidates(cell, origin.subset, origin.home, line.cells)))
    return [len(found[column] - {()}) for column in range(len(found))]


class _Image(NamedTuple):
    id: str
    inwards: Folders  # in lower case, from the innermost on
    name: str
    stem: str


class _Named(NamedTuple):
    """What a cell says of its image, as far as the folders here go with it."""

    stem: str
    name: str
    inwards: Folders
    has_path: bool
    outer: str | None  # None if all its folders agree. Else the subset that the first other one names, or nothing


def _key(stem: str) -> str:
    return spelling(plain(stem))


def _telling_depths(holding: Collection[Folders]) -> dict[Folders, int]:
    """How many of a path's inner folders tell its images from others. Those outside only wrap them, or are subsets."""
    children = defaultdict[Folders, set[str]](set)
    for folders in holding:
        for depth, name in enumerate(folders):
            children[folders[:depth]].add(name)
    depths = {}
    for folders in holding:
        outer = 0
        for name in folders:
            if len(children[folders[:outer]]) > 1 and not (subset_named(name) or holds_the_images(name)):
                break
            outer += 1
        depths[folders] = len(folders) - outer
    return depths


class ImageFinder:
    """Finds an image by its path, its file's name, or that name without its extension."""

    def __init__(self, places: Mapping[str, Place]) -> None:
        self._places, self._subsets = places, {place.subset for place in places.values()} - {None}
        self._by_stem: dict[str, list[_Image]] = defaultdict(list)
        for image in places:
            *folders, name = map(plain, image.split("/"))
            inwards = tuple(each.casefold() for each in reversed(folders))
            stem = plain(name.rpartition(".")[0])
            self._by_stem[_key(stem)].append(_Image(image, inwards, name, stem))
        self._are_names_distinct = len(self._by_stem) == len(places)
        self._depths = _telling_depths({each.inwards[::-1] for own in self._by_stem.values() for each in own})
        self._by_next_folder = functools.lru_cache(None)(self._divide)
        self._chosen: dict[tuple[_Named, str | None, str], tuple[list[str], dict[str, list[str]]]] = {}

    def has_stem(self, stem: str) -> bool:
        return _key(stem) in self._by_stem

    def _within(self, key: str, inwards: Folders) -> list[_Image]:
        """The images of that name whose innermost folders are these."""
        return self._by_next_folder(key, inwards[:-1])[inwards[-1]] if inwards else self._by_stem[key]

    def _divide(self, key: str, inwards: Folders) -> dict[str, list[_Image]]:
        """Those, by the next folder outwards."""
        divided = defaultdict(list)
        for each in self._within(key, inwards):
            divided["".join(each.inwards[len(inwards) : len(inwards) + 1])].append(each)
        return divided

    def _named_by(self, cell: str) -> _Named | None:
        *folders, name = plain(cell).replace("\\", "/").split("/")
        stem, dot, extension = name.rpartition(".")
        stem = stem if dot + extension.lower() in EXTENSIONS else name
        if (key := _key(stem)) not in self._by_stem:
            return None
        inwards = tuple(plain(each).casefold() for each in reversed(folders) if each not in ("", ".", ".."))
        for depth, folder in enumerate(inwards):
            if folder not in self._by_next_folder(key, inwards[:depth]):
                return _Named(stem, name, inwards[:depth], has_path=True, outer=subset_named(folder) or "")
        return _Named(stem, name, inwards, has_path=bool(inwards), outer=None)

    def _may_differ_outside(self, named: _Named, image: _Image) -> bool:
        """A path's outer folders may be another machine's. One of another patient or subset names another image."""
        agreeing = len(named.inwards)
        if len(image.inwards) == agreeing:
            return True
        if not agreeing:
            return False
        if self._are_names_distinct:
            return True
        is_of_other_subset = named.outer and self._places[image.id].subset not in (None, named.outer)
        return agreeing >= self._depths[image.inwards[::-1]] and not is_of_other_subset

    def _choose(self, named: _Named, subset: str | None, home: str) -> list[_Image]:
        found = self._within(_key(named.stem), named.inwards)
        if named.outer is not None:
            found = [each for each in found if self._may_differ_outside(named, each)]
        if subset in self._subsets and not named.has_path:
            found = [each for each in found if self._places[each.id].subset == subset]
        preferences: list[Callable[[_Image], bool]] = [
            lambda each: each.id.startswith(home),
            lambda each: not self._places[each.id].is_aside,
            lambda each: self._places[each.id].subset == (subset or "train"),
            lambda each: each.stem == named.stem,
            lambda each: each.name == named.name,
        ]
        for fits in preferences:
            if len(found) > 1:
                found = list(filter(fits, found)) or found
        return found

    def candidates(self, cell: str, subset: str | None = None, home: str = "", row: Collection[str] = ()) -> list[str]:
        if not (named := self._named_by(cell)):
            return []
        if len(self._within(_key(named.stem), named.inwards)) == 1:
            return [each.id for each in self._choose(named, subset, home)]
        if (named, subset, home) not in self._chosen:
            found, by_folder = self._choose(named, subset, home), defaultdict[str, list[str]](list)
            for each in found:
                by_folder["".join(each.inwards[:1])].append(each.id)
            self._chosen[named, subset, home] = [each.id for each in found[:2]], by_folder
        first_two, in_folder = self._chosen[named, subset, home]
        hinted = [image for other in dict.fromkeys(row) if other for image in in_folder.get(other.casefold(), ())[:2]]
        return hinted[:2] or first_two
