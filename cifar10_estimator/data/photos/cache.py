"""A subset's photos as training crops them. Each is decoded once, if there is room to keep them."""

import contextlib
import functools
import logging
import math
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

from cifar10_estimator.console import ProgressBar
from cifar10_estimator.data import threads
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.examples import Examples, aligned_images
from cifar10_estimator.data.photos import images
from cifar10_estimator.files import cache_dir
from cifar10_estimator.machine import free_memory

logger = logging.getLogger(__name__)

_SAMPLED = 32
_BYTES_BETWEEN_LOOKS = 2**27


def _free_disk() -> int:
    return shutil.disk_usage(next(folder for folder in (cache_dir(), *cache_dir().parents) if folder.exists())).free


class Room(NamedTuple):
    """The bytes that decoded photos may take."""

    memory: float = 0
    disk: float = 0

    @classmethod
    def of_machine(cls, most: float = math.inf) -> "Room":
        memory = min(free_memory() / 3, most)
        return cls(memory, min(_free_disk() / 4, most - memory))


class _Store:
    """In memory and then in a file that has no name. Other processes may fill the room too, so it keeps looking."""

    def __init__(self, room: Room) -> None:
        self._floors = Room(free_memory() - room.memory, _free_disk() - room.disk)
        self._left, self._unseen, self._lock = room, 0, threading.Lock()
        self._in_memory: dict[int, np.ndarray] = {}
        self._on_disk: dict[int, tuple[int, tuple[int, ...]]] = {}

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        cache_dir().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_dir(), buffering=0)

    def has_room(self) -> bool:
        with self._lock:
            return max(self._left) > 0

    def get(self, position: int) -> np.ndarray | None:
        if position not in self._on_disk:
            return self._in_memory.get(position)
        offset, shape = self._on_disk[position]
        return np.frombuffer(os.pread(self._file.fileno(), math.prod(shape), offset), np.uint8).reshape(shape)

    def put(self, position: int, pixels: np.ndarray) -> None:
        with self._lock:
            (memory, disk), self._unseen = self._left, self._unseen + pixels.nbytes
            if self._unseen > _BYTES_BETWEEN_LOOKS:
                memory = min(memory, free_memory() - self._floors[0])
                disk = min(disk, _free_disk() - self._floors[1])
                self._unseen = 0
            if memory >= pixels.nbytes:
                self._in_memory[position], self._left = pixels, Room(memory - pixels.nbytes, disk)
                return
            self._left = Room()
            with contextlib.suppress(OSError):  # the photo can be decoded again
                if disk >= pixels.nbytes and self._file.write(pixels.data) == pixels.nbytes:
                    self._on_disk[position] = self._file.tell() - pixels.nbytes, pixels.shape
                    self._left = Room(0, disk - pixels.nbytes)


class Photos:
    """A crop has the same pixels wherever its photo was kept, or if it was not."""

    def __init__(self, examples: Examples, data: DataSpec, room: Room) -> None:
        self._examples, self._visit, self._data, self._room = examples, examples.visit, data, room
        self._sizes = np.zeros((len(examples), 2), np.int32)
        self._lock = threading.Lock()

    @functools.cached_property
    def _sample(self) -> np.ndarray:
        """Some photos' sides, as they are kept."""
        size_of = functools.partial(images.kept_size, data=self._data)
        return np.array([self._visit(position, size_of) for position in self._examples.spread(_SAMPLED).tolist()])

    @property
    def likely_bytes(self) -> float:
        return float(self._sample.prod(1).mean()) * self._data.shape[2] * len(self._examples)

    @functools.cached_property
    def _store(self) -> _Store | None:
        if not sum(self._room):
            return None
        if np.median(self._sample.min(1)) > 2 * images.shrunken_side(self._data):
            logger.info("The photos are far larger than the crops need; --shrink-photos reads them much faster.")
        return _Store(self._room) if self.likely_bytes <= sum(self._room) else None

    def _whole(self, position: int) -> np.ndarray:
        return self._visit(position, functools.partial(images.whole, data=self._data))

    def _kept(self, position: int, store: _Store) -> np.ndarray | None:
        """It is decoded now, if there is room for it."""
        kept = store.get(position)
        if kept is None and store.has_room():
            store.put(position, kept := self._whole(position))
        return kept

    def keep_all(self) -> None:
        """As many as there is room for. Otherwise each is decoded when a batch first takes it."""
        if not (store := self._store):
            return

        def keep(position: int) -> None:
            self._kept(position, store)
            progress.update()

        with ProgressBar("Decoding the photos", len(self._examples)) as progress:
            threads.for_each(len(self._examples), keep)

    def cut_out(self, positions: np.ndarray, boxes: Sequence[images.ChooseBox]) -> np.ndarray:
        data = self._data
        pixels = aligned_images(len(positions), self._data.shape)
        wanted = positions.tolist()
        with self._lock:
            store = self._store

        def fill(slot: int) -> None:
            position, choose_box, out = wanted[slot], boxes[slot], pixels[slot]
            kept = self._kept(position, store) if store else None
            if kept is None:
                self._visit(position, lambda source: images.crop(source, choose_box, out, data, self._sizes[position]))
            else:
                images.cut_out_pixels(kept, choose_box, out, data)

        threads.for_each(len(wanted), fill)
        return pixels

    def end_to_end(self, most_bytes: float, longest: int) -> tuple[np.ndarray, np.ndarray] | None:
        """All pixels as [pixels, channels], and each photo's first pixel, rows and columns.

        None if they are more than that, or if any photo is longer.
        """
        count, channels = len(self._examples), self._data.shape[2]
        places = np.zeros((count, 3), np.int64)

        def measure(position: int) -> None:
            places[position, :0:-1] = self._visit(position, functools.partial(images.kept_size, data=self._data))

        if self.likely_bytes > most_bytes:
            return None
        threads.for_each(count, measure)
        ends = np.cumsum(areas := places[:, 1] * places[:, 2])
        if ends[-1] * channels > most_bytes or places.max() > longest:
            return None
        logger.info(f"Decoding {count:,} photos, which take {ends[-1] * channels / 1e6:,.0f} MB on each device.")
        pixels, places[:, 0] = aligned_images(int(ends[-1]), (channels,)), ends - areas

        def fill(position: int) -> None:
            photo = self._whole(position)
            places[position, 1:] = photo.shape[:2]  # it may have been turned upright
            pixels[places[position, 0] : ends[position]] = photo.reshape(-1, channels)

        threads.for_each(count, fill)
        return pixels, places
