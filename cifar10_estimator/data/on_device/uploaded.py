"""Images that are sent to each tower once, and that any later session of this process reads where they lie."""

from collections.abc import Sequence

import numpy as np

from cifar10_estimator.compat import Tensor, tf, traced


class Uploaded:
    """A session's variables end with it. These are eager tensors, which `py_function` hands over without a copy."""

    def __init__(self, places: np.ndarray, images: np.ndarray, towers: Sequence[str]) -> None:
        """`places` are those of the `images` in their source, in rising order."""
        self._places, self.shape = places, images.shape
        self._gather = traced(tf.gather, xla=True)  # only XLA gathers bytes on a GPU. One trace serves every tower.
        self._copies: list[Tensor] = []
        for device in towers:
            with tf.device(device):
                self._copies.append(tf.identity(images))

    def rows_of(self, places: np.ndarray) -> np.ndarray:
        assert np.isin(places, self._places).all()
        return np.searchsorted(self._places, places)

    def all_on(self, tower: int) -> Tensor:
        """For a graph, on that tower's device."""
        return tf.ensure_shape(tf.py_function(lambda: self._copies[tower], [], tf.uint8), self.shape)

    def some_on(self, tower: int, rows: Tensor) -> Tensor:
        return self._gather(self.all_on(tower), rows)

    def close(self) -> None:
        """Frees the memory now, though old graphs may still refer to it."""
        self._copies.clear()
