"""The pure tower step: (weights, batch) → gradients, metrics and statistics.

All that a tower returns is weighted by its share of the batch, so towers meet by plain sums.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.data.batching.batches import InputShard
from cifar10_estimator.data.contract import IMAGE, Batch
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.contract import Context, Model, Objective, PoolMoments, RandomContext
from cifar10_estimator.towers.sums import Sums
from cifar10_estimator.towers.vectors import Vector

# (weights, batch, its randomness) → a factor on each example's loss
ExampleFactors = Callable[[dict[str, Tensor], Batch, RandomContext], Tensor]


class TowerInput(NamedTuple):
    trained: list[Tensor]  # the vectors of weights to take gradients of
    frozen: dict[str, Tensor]
    step: Tensor
    loss_scale: Tensor | None
    penalty: Tensor  # what the weight decay adds to the loss


class TowerOutput(NamedTuple):
    gradients: list[Tensor]  # one for each vector
    sums: Tensor
    penalty: Tensor
    activations: dict[str, Tensor]


class Slice(NamedTuple):
    batch: Batch
    start: Tensor  # its first row in this worker's batch
    seed: Tensor

    @property
    def size(self) -> int:
        return self.batch[IMAGE].shape[0]


@dataclass(frozen=True)
class TowerStep:
    model: Model
    objective: Objective
    trained: Sequence[Vector]
    sums: Sums
    backend: Backend
    shard: InputShard
    examples: int  # of all the towers whose outputs are added to this one's
    example_factors: ExampleFactors | None = None

    def _forward(self, given: TowerInput, own: Slice, pool: PoolMoments | None) -> tuple[Tensor, TowerOutput]:
        """The tower's part of the loss, and all of its output but the gradients."""
        shard, weights, share = self.shard, dict(given.frozen), own.size / self.examples
        for vector, values in zip(self.trained, given.trained):
            weights |= vector.split(values)
        random = RandomContext(own.seed, given.step, shard.offset + own.start, shard.total)
        applied = self.model.apply(weights, own.batch, Context(self.backend, self.objective, random, pool))
        metrics = self.objective.measure(applied.outputs, own.batch)
        losses = metrics[0]
        if self.example_factors:
            losses *= tf.stop_gradient(self.example_factors(weights, own.batch, random))
        sums = tf.stop_gradient(self.sums.pack(metrics, applied.statistics)) * share
        loss = tf.reduce_sum(losses) * ((1 if given.loss_scale is None else given.loss_scale) / self.examples)
        return loss, TowerOutput([], sums, given.penalty * share, applied.activations)

    def __call__(self, given: TowerInput, own: Slice, pool: PoolMoments | None = None) -> TowerOutput:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(given.trained)
            loss, output = self._forward(given, own, pool)
        scaled = tape.gradient(loss, given.trained, unconnected_gradients="zero")
        return output._replace(gradients=scaled if given.loss_scale is None else [x / given.loss_scale for x in scaled])
