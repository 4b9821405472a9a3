"""The two kinds of Ray actor. They are plain classes; driver.py makes them remote."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.cluster.ray.sharding import Piece
from cifar10_estimator.cluster.worker import GradientWorker
from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.schema import Config
from cifar10_estimator.jobs.history import History
from cifar10_estimator.models.contract import Values
from cifar10_estimator.optim.contract import Step
from cifar10_estimator.optim.update import Update, Updated
from cifar10_estimator.towers.sums import Sums


class WorkerReport(NamedTuple):
    scalars: dict[str, float]
    sums: np.ndarray
    details: Values
    state: Values  # of its transforms; the driver keeps it
    ended_at: float  # on the worker's own clock
    seconds: float


class Worker:
    def __init__(
        self,
        config: Config,
        index: int,
        batch_sizes: list[int],
        cuts: list[int],
        environment: dict[str, str],
        history: History,
    ) -> None:
        os.environ.update(environment)
        self._worker = GradientWorker(config, index, batch_sizes, history=history)
        self._inner_cuts = cuts[1:-1]

    def set_state(self, state: Values) -> None:
        self._worker.write(state)

    def work(self, step: int, batch: int, detailed: bool, state: Values, *weight_shards: np.ndarray) -> list[Any]:
        """Returns a report, then one piece of the gradient for each shard, which goes straight there."""
        began, worker = time.monotonic(), self._worker
        worker.write(state | worker.vector.split_arrays(np.concatenate(weight_shards)))
        computed = worker.compute(step, batch, detailed)
        pieces, now = np.split(computed.gradient, self._inner_cuts), time.monotonic()
        report = WorkerReport(computed.scalars, computed.sums, computed.details, computed.state, now, now - began)
        return [report, *pieces]


class Order(NamedTuple):
    """One update, as the driver asks a shard for it."""

    step: int
    rate: float
    shares: np.ndarray  # each worker's, of the examples
    keeps_modified: bool


class ShardReport(NamedTuple):
    scalars: dict[str, float]
    state: Values  # the entries that belong to no weight, which the workers need too
    modified: Values  # its pieces of <variable>_MODIFIED, if they were asked for


class Shard:
    """A part of the weights with their slots, and its own copy of the update's other state.

    Where the update needs a sum over all shards, as a global norm does, the shard writes nothing and returns its
    own term. The driver adds the terms up and calls again. The update is pure, so it can simply start over.
    """

    def __init__(
        self,
        update: Update,
        sums: Sums,
        rate_factors: Mapping[str, float],
        pieces: Mapping[str, Piece],
        values: Values,
        shared: Sequence[str],
        xla: bool,
        seed: int,
    ) -> None:
        tf.config.set_visible_devices([], "GPU")
        self._pieces, self._shared = pieces, shared
        self._variables = {name: tf.Variable(value) for name, value in values.items()}

        # Not a method: Ray changes the signatures of an actor's methods.
        def advance(
            flat: Tensor, packed: Tensor, number: Tensor, rate: Tensor, keep: bool, totals: list[Tensor]
        ) -> Any:
            terms: list[Tensor] = []

            def sum_over_shards(own: Tensor) -> Tensor:
                terms.append(own)
                return totals[len(terms) - 1] if len(terms) <= len(totals) else own

            state = {name: variable.read_value() for name, variable in self._variables.items()}
            gradients = {name: tf.reshape(flat[piece.in_shard], piece.shape) for name, piece in pieces.items()}
            step = Step(number, rate, rate_factors, sum_over_shards, seed)
            updated = update.apply(state, gradients, sums.unpack(packed)[1], step)
            if len(terms) > len(totals):  # what follows that term is never computed
                return terms[len(totals)]
            for name, value in updated.changes.items():
                self._variables[name].assign(value)
            return Updated({}, updated.modified if keep else {}, updated.scalars)

        self._advance = tf.function(advance, autograph=False, jit_compile=xla or None)
        self._arguments: list[Tensor] = []

    def weights(self) -> np.ndarray:
        return np.concatenate([self._variables[name].numpy().ravel() for name in self._pieces])

    def begin(self, order: Order, *received: Any) -> "float | ShardReport":
        """`received` is the workers' reports, then their pieces of the gradient. Returns what `advance` does."""
        reports, pieces = received[: len(order.shares)], received[len(order.shares) :]
        flat = order.shares @ np.stack(pieces)
        packed = order.shares @ np.stack([report.sums for report in reports])
        numbers = tf.constant(order.step, tf.int64), tf.constant(order.rate)
        self._arguments = [tf.constant(flat), tf.constant(packed), *numbers, order.keeps_modified]
        return self.advance([])

    def advance(self, totals: list[float]) -> "float | ShardReport":
        """Given the sums over all shards so far, returns its term of the next, or makes the update."""
        result = self._advance(*self._arguments, [tf.constant(total) for total in totals])
        if not isinstance(result, Updated):
            return float(result)
        return ShardReport(
            {tag: float(value) for tag, value in result.scalars.items()},
            {name: self._variables[name].numpy() for name in self._shared},
            {name: value.numpy() for name, value in result.modified.items()},
        )

    def values(self) -> Values:
        return {name: variable.numpy() for name, variable in self._variables.items()}
