"""The two halves of a step on one replica. Each is traced once, and is one XLA call.

    [gather, augment, forward, backward] → all-reduce → [transforms, update, statistics]

The all-reduce carries one message: the gradients, the metrics and batch statistics, and each tower's squared norm.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.contract import Objective, trainable_shapes
from cifar10_estimator.optim.contract import State, Tensors
from cifar10_estimator.towers.packing import squared_norm
from cifar10_estimator.towers.step import Slice, TowerInput
from cifar10_estimator.towers.vectors import Vectors, VectorState
from cifar10_estimator.training.gradients import (
    MODIFIED,
    ORIGINAL,
    activation_details,
    frozen_inputs,
    make_tower_step,
    noise_terms,
    with_loss,
)
from cifar10_estimator.training.plan import Plan
from cifar10_estimator.training.replicated.feed import Feed, Source

Handles = Mapping[str, Tensor]  # of one replica's variables
_MOST_OWN_SCALARS = 12  # besides an objective's metrics


class Place(NamedTuple):
    """As tensors, so that one compiled program serves every tower."""

    tower: Tensor
    start: Tensor  # the slice's first row in the batch


class Updated(NamedTuple):
    changes: Tensors
    scalars: Tensors
    gradients: dict[str, Tensors]  # by their histograms' suffix, and then by vector


class StepFunctions:
    def __init__(self, plan: Plan, objective: Objective, vectors: Vectors, feed: Feed, sizes: list[int]) -> None:
        """`sizes` are the towers' numbers of examples."""
        self._plan, self._objective, self._vectors, self._feed, self._sizes = plan, objective, vectors, feed, sizes
        self._trained = [name for name in trainable_shapes(plan.model, objective.prefix) if name in vectors.merged]
        self._buckets = [vectors.buckets[first] for first in self._trained]
        self._tower = make_tower_step(plan, objective, self._buckets)
        self._parts = [sum(bucket.sizes) for bucket in self._buckets] + [self._tower.sums.size, len(sizes)]
        self.message_size, self.log_shape = sum(self._parts), (feed.steps, len(objective.metrics) + _MOST_OWN_SCALARS)
        self.tags: list[str] = []  # of the log's columns, once the update is traced

        def compiled(function: Any) -> Any:
            return tf.function(function, autograph=False, jit_compile=plan.devices.xla or None)

        self.tower, self.accumulate, self.update = map(compiled, (self._run_tower, self._accumulate, self._run_update))

    # Pure functions of the state.

    def _message(self, gradients: list[Tensor], sums: Tensor, tower: Tensor) -> Tensor:
        norm = squared_norm(gradients) if len(self._sizes) > 1 else 0.0
        return tf.concat([*gradients, sums, tf.one_hot(tower, len(self._sizes)) * norm], 0)

    def gradients(
        self, merged: State, named: State, source: Source, place: Place, number: Tensor
    ) -> tuple[Tensor, Tensors]:
        """One slice's message, and its activations' measures."""
        plan, update = self._plan, self._plan.update
        weights = [tf.reshape(vector, [-1]) for vector in update.tower_weights(merged, self._trained).values()]
        given = TowerInput(weights, frozen_inputs(plan, self._objective, named), number, update.loss_scale(merged))
        output = self._tower.pure_step(given, Slice(self._feed.batch(source, number), place.start))
        details = activation_details(plan.config.activation_summaries, output.activations)
        return self._message(output.gradients, output.sums, place.tower), details

    def updated(self, merged: State, message: Tensor, number: Tensor) -> Updated:
        """From the sum of all messages."""
        update, vectors, step = self._plan.update, self._vectors, self._plan.step(number)
        *flats, sums, norms = tf.split(message, self._parts)
        gradients = {first: tf.reshape(flat, vectors.layout[first][0]) for first, flat in zip(self._trained, flats)}
        metrics, named = self._tower.sums.unpack(sums)
        statistics = {first: vectors.join(first, named.__getitem__) for first in named if first in vectors.merged}
        prepared = update.prepare(merged, gradients, step)
        applied = update.apply(merged, prepared.gradients, statistics, step, prepared.state)
        scalars = metrics | prepared.scalars | applied.scalars
        scalars["weight_decay"] = update.decay.penalty(merged, self._trained, number)
        if len(self._sizes) > 1:
            scalars |= noise_terms(tf.unstack(norms), self._sizes, squared_norm(flats))
        scalars = with_loss(self._objective, scalars) | {"learning_rate": step.learning_rate}
        return Updated(applied.changes, scalars, {ORIGINAL: prepared.original, MODIFIED: applied.modified})

    # The same on a replica's variables.

    def _run_tower(self, handles: Handles, source: Source, place: Place, number: Tensor) -> tuple[Tensor, Tensors]:
        with tf.control_dependencies([number]):  # which the last update gave
            merged, named = (VectorState(self._vectors, handles, merged) for merged in (True, False))
            return self.gradients(merged, named, source, place, number)

    def _accumulate(self, earlier: Tensor, later: Tensor, place: Place) -> Tensor:
        *gradients, sums, _ = tf.split(earlier + later, self._parts)
        return self._message(gradients, sums, place.tower)

    def _run_update(
        self, handles: Handles, log: Tensor, message: Tensor, number: Tensor
    ) -> tuple[Tensor, dict[str, Tensors]]:
        """Writes the new state, and the scalars to a row of `log`. Returns the next step's number, and gradients."""
        with tf.control_dependencies([message]):
            state = VectorState(self._vectors, handles, merged=True)
            updated = self.updated(state, message, number)
            self.tags, (steps, width) = list(updated.scalars), self.log_shape
            row = tf.pad(tf.stack(list(updated.scalars.values())), [(0, width - len(self.tags))])
            is_current = tf.equal(tf.range(steps, dtype=tf.int64), number % steps)[:, None]
            rows = tf.where(is_current, row, tf.raw_ops.ReadVariableOp(resource=log, dtype=tf.float32))
        with tf.control_dependencies(list(updated.scalars.values())):
            writes = [*state.write(updated.changes), tf.raw_ops.AssignVariableOp(resource=log, value=rows)]
        with tf.control_dependencies(writes):
            following = number + int(self._objective == self._plan.model.objectives[-1])
        return following, updated.gradients if self._plan.config.gradient_histograms else {}
