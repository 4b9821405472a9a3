"""What an image's folders say: its subset, and the names that may be its class."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cifar10_estimator.data.subsets.names import SUBSET_OF, split_word_in, subset_named, subsets_of_words, words_of
from cifar10_estimator.errors import UserError

Folders = tuple[str, ...]  # from the outermost on

_UNLABELLED = {"unlabeled", "unlabelled", "unsupervised"}
_NEGATIONS = "in", "un", "no", "non", "not"
_OF_IMAGES, _OF_FORMATS = {"image", "images", "img", "imgs"}, {"jpeg", "jpg", "png", "raw", "all"}


class Place(NamedTuple):
    subset: str | None
    folders: Folders  # without those that name the subset
    is_aside: bool  # it is beside a folder such as images/ or train/, as masks and thumbnails are


def holds_the_images(name: str) -> bool:
    words = set(words_of(name)) - _OF_FORMATS
    return bool(words) and words <= _OF_IMAGES


def _without_opposites(names: Sequence[str]) -> list[str]:
    """`valid` beside `invalid` or `not_valid` is a class, and so are those."""
    joined = {name: "".join(words_of(name)) for name in names}
    present, opposed = set(joined.values()), set[str]()
    for word in present.intersection(SUBSET_OF):
        if opposites := present.intersection(prefix + word for prefix in _NEGATIONS):
            opposed |= {word, *opposites}
    return [name for name in names if joined[name] not in opposed]


def _subset_folders(parent: Path, names: Sequence[str], is_within_one: bool) -> dict[str, str]:
    """Among siblings. `Final_Test` is one where the others show a split, and `freight_train` alone is not."""
    words = {name: word for name in _without_opposites(names) if (word := split_word_in(name) or subset_named(name))}
    subset_of = subsets_of_words(words.values())
    subsets = {name: subset_of[word] for name, word in words.items()}
    plain = {name: subset for name, subset in subsets.items() if subset_named(name)}
    if len(subsets) == len(names) and len(set(subsets.values())) > 1:
        found = plain | {name: subset for name, subset in subsets.items() if subset not in plain.values()}
    elif is_within_one:
        return {}
    else:
        rests = {name: tuple(each for each in words_of(name) if each != word) for name, word in words.items()}
        twins = Counter(rest for rest, _ in {(rests[name], subsets[name]) for name in words})
        found = plain or {name: subset for name, subset in subsets.items() if twins[rests[name]] > 1}
    firsts: dict[str, str] = {}
    for name, subset in found.items():
        if firsts.setdefault(subset, name) != name:
            raise UserError(
                f"{parent / firsts[subset]} and {parent / name} are both the {subset} subset; merge or rename them."
            )
    return found


def places_of(root: Path, holding: Collection[Folders], classes: Collection[Folders] = ()) -> dict[Folders, Place]:
    """Of the folders that hold images. One that is named as unlabelled gets none. `classes` are never subsets."""
    children: dict[Folders, dict[str, None]] = defaultdict(dict)
    for folders in holding:
        for depth, name in enumerate(folders):
            children[folders[:depth]][name] = None
    places, waiting = {}, list[tuple[Folders, Place]]([((), Place(None, (), False))])
    while waiting:
        path, place = waiting.pop()
        places[path] = place
        names = [name for name in children[path] if place.subset or name.lower() not in _UNLABELLED]
        subsets = _subset_folders(root.joinpath(*path), names, bool(place.subset))
        subsets = {name: subset for name, subset in subsets.items() if (*path, name) not in classes}
        # A train is also a vehicle. Beside other classes, with nothing else to show a split, it is one of them.
        if list(subsets.values()) == ["train"] and len(names) > 1 and not children[(*path, *subsets)]:
            subsets = {}
        main = subsets if "train" in subsets.values() else set(filter(holds_the_images, names))
        for name in names:
            is_aside = place.is_aside or bool(main and name not in main)
            own = Place(place.subset, (*place.folders, unicodedata.normalize("NFC", name)), is_aside)
            waiting.append(((*path, name), place._replace(subset=subsets[name]) if name in subsets else own))
    return places


def may_be_classes(
    places: Mapping[Folders, Place], holding: Collection[Folders], known: Collection[str]
) -> Iterator[Folders]:
    """Folders named like a held-out subset where nothing else shows a split: no `train`, and no classes within."""
    children = defaultdict(list)
    for path in filter(None, places):
        children[path[:-1]].append(path)
    for parent, paths in list(children.items()):
        subsets = [path for path in paths if places[path].subset != places[parent].subset]
        others = [path for path in paths if path not in subsets and not holds_the_images(path[-1])]
        if not others or any(places[path].subset == "train" for path in subsets):
            continue
        for path in subsets:
            is_like_others = path not in children and all(other in holding for other in others)
            is_competitions_test = split_word_in(path[-1]) in ("test", "testing") and len(others) + len(subsets) > 2
            if path[-1] in known or (is_like_others and not is_competitions_test):
                yield path


def _wrappers(paths: Collection[Folders], classes: Collection[str], keeps_last: bool) -> int:
    depth = 0
    while len(names := {path[depth] for path in paths if len(path) > depth}) == 1 and names.isdisjoint(classes):
        if keeps_last and max(map(len, paths)) == depth + 1:
            break
        depth += 1
    return depth


def wrapper_depths(by_subset: Mapping[str, Collection[Folders]], known: Collection[str]) -> dict[str, int]:
    """How many of each subset's outer folders only wrap the others, as in archive/images/ and val/images/."""
    train = by_subset.get("train", ())
    depth = _wrappers(train, set(known), keeps_last=True)
    classes = {*known, *(name for path in train for name in path[depth:] if not holds_the_images(name))}
    return {subset: _wrappers(paths, classes, keeps_last=False) for subset, paths in by_subset.items()} | {
        "train": depth
    }
