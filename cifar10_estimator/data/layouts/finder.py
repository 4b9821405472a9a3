"""From a cell of a table to the image that it names."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from cifar10_estimator.data.labels import plain, spelling
from cifar10_estimator.data.layouts.folders import Place
from cifar10_estimator.data.photos.images import EXTENSIONS


class _Image(NamedTuple):
    id: str
    folders: tuple[str, ...]  # in lower case, from the innermost on
    name: str
    stem: str


def _key(stem: str) -> str:
    return spelling(plain(stem))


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

    def has_stem(self, stem: str) -> bool:
        return _key(stem) in self._by_stem

    def candidates(self, cell: str, subset: str | None = None, home: str = "", row: Collection[str] = ()) -> list[str]:
        """The table's `subset`, its `home` folder and the rest of its `row` decide between images of one name."""
        *folders, name = plain(cell).replace("\\", "/").split("/")
        stem, dot, extension = name.rpartition(".")
        stem = stem if dot + extension.lower() in EXTENSIONS else name
        if not (found := self._by_stem.get(_key(stem))):
            return []
        folders = [each.casefold() for each in reversed(folders) if each not in ("", ".", "..")]
        for depth, folder in enumerate(folders):
            inside = [each for each in found if each.folders[depth : depth + 1] == (folder,)]
            # The outer folders may be another machine's, and all of them where the images stand alone.
            found = inside or [each for each in found if depth or not each.folders]
        if subset in self._subsets and not folders:
            found = [each for each in found if self._places[each.id].subset == subset]
        preferences: list[Callable[[_Image], bool]] = [
            lambda each: each.id.startswith(home),
            lambda each: not self._places[each.id].is_aside,
            lambda each: self._places[each.id].subset == (subset or "train"),
            lambda each: each.stem == stem,
            lambda each: each.name == name,
            lambda each: any(other.casefold() in each.folders[:1] for other in row),
        ]
        for fits in preferences:
            if len(found) > 1:
                found = list(filter(fits, found)) or found
        return [each.id for each in found]
