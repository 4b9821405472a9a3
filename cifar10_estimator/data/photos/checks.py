"""Decodes each image file of a folder once, and remembers what it found until the file changes."""

import contextlib
import hashlib
import logging
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cifar10_estimator import console
from cifar10_estimator.data import threads
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.subsets.copies import digest_of
from cifar10_estimator.files import cache_dir, replacing, stamp

logger = logging.getLogger(__name__)

# The shape is zeros if it cannot be read, and the extent NaN if it has 8 bits.
CHECK = np.dtype([("stamp", "i8", 3), ("checksum", "u4"), ("digest", "u8"), ("shape", "i4", 3), ("extent", "f8", 3)])
_LEAST_REMEMBERED = 100  # files; fewer take no time


class Checks:
    def __init__(self, root: Path, reads_heic: bool) -> None:
        self._root, self._reads_heic, self.last_fault = os.path.join(root, ""), reads_heic, ""
        self._path = cache_dir() / "checks" / f"{hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]}.npz"

    def _remembered(self) -> tuple[dict[str, int], np.ndarray]:
        failures = OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile
        with contextlib.suppress(*failures), np.load(self._path) as stored:
            if stored["checks"].dtype == CHECK:
                ids = os.fsdecode(stored["ids"].tobytes()).split("\0")
                return dict(zip(ids, range(len(stored["checks"])), strict=True)), stored["checks"]
        return {}, np.zeros(0, CHECK)

    def _decode(self, name: str, check: np.void) -> None:
        check["shape"], check["extent"] = 0, np.nan
        try:
            content = Path(self._root + name).read_bytes()
            check["checksum"], check["digest"] = zlib.crc32(content), digest_of(content)
            if self._passes_over(name):
                raise images.UnreadableImage("this job began without its HEIC files")
            images.cut_out(content, lambda width, height: (0, 0, width, height), np.empty((8, 8, 3), np.uint8))
            check["extent"] = images.extent(content) or np.nan
            check["shape"] = images.peek(content)
        except (images.UnreadableImage, OSError) as error:
            logger.warning(f"cannot read {self._root + name}, so it is passed over: {error}")
            self.last_fault = str(error)

    def _passes_over(self, name: str) -> bool:
        return not self._reads_heic and name.lower().endswith(images.HEIC)

    def of(self, ids: Sequence[str]) -> np.ndarray:
        """A file that could not be read is tried again."""
        checks, (places, earlier) = np.zeros(len(ids), CHECK), self._remembered()
        for number, name in enumerate(ids):
            with contextlib.suppress(OSError):
                checks["stamp"][number] = stamp(os.stat(self._root + name))
        found = np.array([-1 if self._passes_over(name) else places.get(name, -1) for name in ids])
        earlier = np.append(earlier, np.zeros(1, CHECK))[found]
        is_known = (earlier["stamp"] == checks["stamp"]).all(1) & earlier["shape"].all(1)
        checks[is_known] = earlier[is_known]
        new, status_line = np.flatnonzero(~is_known).tolist(), console.StatusLine(quiet_at_first=True)

        def check(number: int) -> None:
            self._decode(ids[new[number]], checks[new[number]])
            status_line.show(f"Checking the images: {number:,} of {len(new):,}")

        threads.for_each(len(new), check)
        if len(ids) >= _LEAST_REMEMBERED and checks["shape"][new].any():
            with contextlib.suppress(OSError), replacing(self._path) as scratch:  # a read-only home only costs time
                np.savez(scratch, ids=np.frombuffer(os.fsencode("\0".join(ids)), np.uint8), checks=checks)
        return checks
