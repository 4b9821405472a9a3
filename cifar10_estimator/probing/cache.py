"""Features on disk, by the images' digests. Nothing depends on them being there."""

import contextlib
import os
import uuid
import zipfile

import numpy as np

from cifar10_estimator.files import cache_dir, replacing, trim_cache

_MOST_BYTES = 2 * 10**9


class FeatureCache:
    def __init__(self, key: str | None) -> None:
        """`key` stands for all that the features depend on besides the image. Without one, they stay in memory."""
        self._folder = cache_dir() / "features" / key if key else None
        self.known: dict[int, np.ndarray] = {}
        for path in sorted(self._folder.glob("[!.]*.npz")) if self._folder else ():
            with contextlib.suppress(OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile):
                with np.load(path) as stored:
                    self.known |= zip(stored["digests"].tolist(), stored["features"], strict=True)
                os.utime(path)
        self._saved = len(self.known)

    def save(self) -> None:
        digests, self._saved = list(self.known)[self._saved :], len(self.known)
        if self._folder and digests:
            with contextlib.suppress(OSError):
                with replacing(self._folder / f"{uuid.uuid4().hex}.npz") as scratch:
                    np.savez(scratch, digests=np.array(digests, np.uint64), features=[self.known[n] for n in digests])
                trim_cache(self._folder.parent.glob("*/*.npz"), _MOST_BYTES, spared=self._folder)
