"""Results that can be computed again. An entry that is missing or damaged is a miss, and a failed write is no fault."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Mapping

import numpy as np

from cifar10_estimator.arrays import npz
from cifar10_estimator.files import cache_dir, trim_cache

_MOST_BYTES = 2 * 10**9  # of each kind


class Cache:
    def __init__(self, kind: str, *key: object) -> None:
        """`key` stands for all that the entries depend on."""
        self._folder = cache_dir() / kind / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]

    def entries(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("[!.]*.npz"))

    def load(self, required: Iterable[str], entry: str = "all") -> npz.Arrays | None:
        path = self._folder / f"{entry}.npz"
        try:
            arrays = npz.read(path, required)
        except (npz.Damaged, OSError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # the entries that were used longest ago go first
        return arrays

    def save(self, arrays: Mapping[str, np.ndarray], entry: str = "all") -> None:
        with contextlib.suppress(OSError):
            npz.write(self._folder / f"{entry}.npz", arrays)
            trim_cache(self._folder.parent.rglob("*.npz"), _MOST_BYTES, spared=self._folder)
