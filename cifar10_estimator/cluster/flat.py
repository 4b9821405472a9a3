"""A model as one float32 vector, for engines that move arrays and know nothing of TensorFlow."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from cifar10_estimator.cluster.worker import GradientWorker
from cifar10_estimator.config.schema import Config
from cifar10_estimator.errors import UserError
from cifar10_estimator.models.contract import Values, mask_name


class FlatWorker:
    """One worker's towers behind a vector of all trainable weights.

    The vector is padded with zeros to divide evenly among `shards`. Given every worker's
    `batch_sizes`, this is worker `index` of them, and takes its own share of the data.
    """

    def __init__(self, config: Config, shards: int = 1, index: int = 0, batch_sizes: Sequence[int] = ()) -> None:
        sizes = list(batch_sizes) or [config.train_batch_size]
        if shards < 1 or not 0 <= index < len(sizes) or min(sizes) < 1:
            raise UserError("FlatWorker needs a shard or more, and a positive one of batch_sizes at its index.")
        self._worker = GradientWorker(config, index, sizes)
        self._vector, self._batches_taken = self._worker.vector, 0
        self._padding = -self._vector.size % shards
        self.metrics: dict[str, float] = {}
        self.batch_statistics: Values = {}

    @property
    def size(self) -> int:
        """The vector's length, padding included."""
        return self._vector.size + self._padding

    def get_weights(self) -> np.ndarray:
        """The vector, as float32."""
        return np.pad(self._vector.join_arrays(self._worker.read()).ravel(), (0, self._padding))

    def set_weights(self, weights: ArrayLike) -> None:
        """Takes a vector of `size` numbers."""
        weights = np.asarray(weights, np.float32)
        if weights.shape != (self.size,):
            raise UserError(f"The weights have shape {weights.shape}; pass a vector of {self.size} numbers.")
        self._worker.write(self._vector.split_arrays(weights))

    def get_state(self) -> Values:
        """What travels beside the vector, by name: moving statistics, any masks, and its transforms' state."""
        specs = self._worker.model.weights
        beside = {name for name, spec in specs.items() if not spec.trainable} | {
            *map(mask_name, specs),
            *self._worker.own_state,
        }
        return {name: value for name, value in self._worker.read().items() if name in beside}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes any of `get_state`'s entries."""
        self._worker.write(dict(state))

    def compute_gradients(
        self, weights: ArrayLike | None = None, step: int | None = None, batch: int | None = None
    ) -> np.ndarray:
        """The loss's gradient on the next batch, or on batch number `batch`, at `weights` if they are given.

        `step` is the global step, for dropout and the weight decay's schedule; it is the batch number if
        unset. Afterwards `metrics` holds the loss and `batch_statistics` what batch norm measured.
        """
        if weights is not None:
            self.set_weights(weights)
        if batch is None:
            batch = self._batches_taken if step is None else step
        self._batches_taken = batch + 1
        computed = self._worker.compute(batch if step is None else step, batch)
        self.metrics, self.batch_statistics = computed.scalars, computed.statistics
        self._worker.write(computed.state)
        return np.pad(computed.gradient, (0, self._padding))
