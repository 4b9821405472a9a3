"""Random access to some rows' images, in memory or on disk."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cifar10_estimator.data import threads
from cifar10_estimator.data.contract import DataSpec, Shape
from cifar10_estimator.data.index import Index
from cifar10_estimator.data.photos import images

if TYPE_CHECKING:
    from cifar10_estimator.data.on_device.uploaded import Uploaded

_MOST_BATCHES_AHEAD = 16
_ALIGNMENT = 64

Read = Callable[[np.ndarray], np.ndarray]  # places → uint8 [n, rows, columns, channels]
# Calls a function with what is stored at a place, and returns its result. A fault is named as that image's.
Visit = Callable[[int, Callable[[images.Stored], Any]], Any]


class Pixels(NamedTuple):
    """A source's images by their places, as a model takes them."""

    read: Read
    visit: Visit
    are_resized: np.ndarray  # by place. The others are stored as the model takes them
    uploaded: "Uploaded | None" = None  # what `read` gives, where it lies on the towers already


def aligned_images(count: int, shape: Sequence[int]) -> np.ndarray:
    """Unfilled. TensorFlow would copy an array that starts anywhere else before it used it."""
    size = count * math.prod(shape)
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % _ALIGNMENT :][:size].reshape(count, *shape)


def pixels_of_array(array: np.ndarray) -> Pixels:
    return Pixels(array.__getitem__, lambda place, work: work(array[place]), np.zeros(len(array), bool))


def resized_pixels(visit: Visit, count: int, data: DataSpec) -> Pixels:
    """The middle of each of `count` images of any size, resampled."""
    sizes = np.zeros((count, 2), np.int32)
    middle = functools.partial(images.central_box, data)

    def read(places: np.ndarray) -> np.ndarray:
        pixels = aligned_images(len(places), data.shape)

        def fill(slot: int) -> None:
            place = places[slot]
            visit(place, lambda stored: images.cut_out(stored, middle, pixels[slot], data, sizes[place]))

        threads.for_each(len(places), fill)
        return pixels

    return Pixels(read, visit, np.ones(count, bool))


def remembering(pixels: Pixels) -> Pixels:
    """Each image is read once. What a visit finds is the image as the model takes it, and not its file."""
    kept: dict[int, np.ndarray] = {}

    def read(places: np.ndarray) -> np.ndarray:
        if missing := [place for place in places.tolist() if place not in kept]:
            kept.update(zip(missing, pixels.read(np.array(missing))))
        return np.stack([kept[place] for place in places.tolist()])

    return Pixels(read, lambda place, work: work(read(np.array([place]))[0]), pixels.are_resized)


def joined_pixels(parts: Sequence[Pixels], shape: Shape) -> Pixels:
    """Each part's places follow those of the one before."""
    starts = np.cumsum([0, *(len(part.are_resized) for part in parts)])

    def read(places: np.ndarray) -> np.ndarray:
        owners = np.searchsorted(starts, places, side="right") - 1
        if len(used := np.unique(owners)) == 1:  # as in most batches, which then need no copy
            return parts[used[0]].read(places - starts[used[0]])
        pixels = aligned_images(len(places), shape)
        for owner in used:
            pixels[owners == owner] = parts[owner].read(places[owners == owner] - starts[owner])
        return pixels

    def visit(place: int, work: Callable[[images.Stored], Any]) -> Any:
        owner = int(np.searchsorted(starts, place, side="right")) - 1
        return parts[owner].visit(place - starts[owner], work)

    return Pixels(read, visit, np.concatenate([part.are_resized for part in parts]))


@dataclass(frozen=True, eq=False)
class Examples:
    """Its methods take positions among its own rows."""

    index: Index
    pixels: Pixels

    def __len__(self) -> int:
        return len(self.index)

    @property
    def labels(self) -> np.ndarray:
        return self.index.labels

    @property
    def ids(self) -> np.ndarray:
        return self.index.ids

    @property
    def are_resized(self) -> bool:
        return bool(self.pixels.are_resized[self.index.places].all())

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self.pixels.read(self.index.places[positions])

    def visit(self, position: int, work: Callable[[images.Stored], Any]) -> Any:
        return self.pixels.visit(self.index.places[position], work)

    def select(self, positions: np.ndarray) -> "Examples":
        """Or by a boolean for each."""
        return Examples(self.index.select(positions), self.pixels)

    def spread(self, most: int) -> np.ndarray:
        """Up to that many positions, from the first to the last."""
        return np.unique(np.linspace(0, len(self) - 1, most).astype(int))

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """All images in order. The next few batches are read meanwhile."""
        ahead = min(threads.count_cores(), _MOST_BATCHES_AHEAD)
        with ThreadPoolExecutor(ahead) as pool:
            pending = deque[Future[np.ndarray]]()
            for start in range(0, len(self), size):
                pending.append(pool.submit(self.read, np.arange(start, min(start + size, len(self)))))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def in_memory(self, shape: Shape) -> "Examples":
        array = aligned_images(len(self), shape)
        for start in range(0, len(self), 256):
            array[start : start + 256] = self.read(np.arange(start, min(start + 256, len(self))))
        return Examples(replace(self.index, places=np.arange(len(self))), pixels_of_array(array))
