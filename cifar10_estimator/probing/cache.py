"""Features by their images' keys. Nothing depends on them being on disk."""

import uuid

import numpy as np

from cifar10_estimator.arrays.cache import Cache


class FeatureCache:
    def __init__(self, key: str | None) -> None:
        """`key` stands for all that the features depend on besides the image. Without one, they stay in memory."""
        self._cache = Cache("features", key) if key else None
        self.known: dict[int, np.ndarray] = {}
        if self._cache:
            for entry in self._cache.entries():
                if stored := self._cache.load(["keys", "features"], entry):
                    self.known |= zip(stored["keys"].tolist(), stored["features"])
        self._saved = self._loaded = len(self.known)

    @property
    def added(self) -> int:
        return len(self.known) - self._loaded

    def save(self) -> None:
        """Those that are new become an entry of their own, so that two runs can add to one cache."""
        keys, self._saved = list(self.known)[self._saved :], len(self.known)
        if self._cache and keys:
            features = np.stack([self.known[key] for key in keys])
            self._cache.save({"keys": np.array(keys, np.uint64), "features": features}, uuid.uuid4().hex)
