"""One training step, the same in an Estimator's graph and in eager mode."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.data.contract import LABEL, Batch
from cifar10_estimator.models.contract import trainable_shapes
from cifar10_estimator.optim.contract import State, Step, StepExtension, Tensors
from cifar10_estimator.optim.update import Prepared
from cifar10_estimator.towers.packing import Bucket, on_device_of, unpack_all
from cifar10_estimator.towers.prefetch import DevicePrefetch
from cifar10_estimator.towers.replica import Replica
from cifar10_estimator.towers.variables import Variables
from cifar10_estimator.training.gradients import MODIFIED, ORIGINAL, Averaged, WorkerGradients, with_loss
from cifar10_estimator.training.plan import Plan
from cifar10_estimator.training.state import counter_name

GRADIENT_SECS, WAITING_SECS, STALENESS = "time/gradient_secs", "time/waiting_secs", "time/staleness_steps"


class StepResult(NamedTuple):
    step: Tensor  # steps taken, this one included; computing it makes the update
    scalars: Tensors  # cheap enough for every step
    details: Tensors  # for summary steps only: scalars, and arrays for histograms


class _Measured(NamedTuple):
    scalars: Tensors
    details: Tensors

    def merged(self, other: "_Measured") -> "_Measured":
        return _Measured(self.scalars | other.scalars, self.details | other.details)


def _after(*needed: Any) -> Any:
    return tf.control_dependencies([op for op in tf.nest.flatten(needed) if op is not None])


def watched_weights(pattern: str, names: Iterable[str]) -> list[str]:
    """Those of --param-histograms."""
    return [name for name in names if pattern and re.search(pattern, name)]


class TrainingStep:
    def __init__(self, plan: Plan, variables: Variables) -> None:
        self._plan, self._variables, self._strategy, self._update = plan, variables, plan.strategy, plan.update
        self._workers = [WorkerGradients(plan, objective, variables.replicas) for objective in plan.model.objectives]

    def _clock(self, after: Tensor) -> Tensor:
        with on_device_of(after):
            glimpse = tf.reshape(after, [-1])[:1]
        # A copy to the host, unlike a control edge, waits for a GPU to finish.
        with tf.device(self._plan.devices.host), _after(tf.identity(glimpse)):
            return tf.timestamp()

    def _prepare(
        self, worker: WorkerGradients, state: State, own: list[Tensor], step: Step
    ) -> tuple[Prepared, _Measured]:
        prepared = worker.prepare(state, own, step)
        return prepared, _Measured(prepared.scalars, worker.histograms(prepared.original, ORIGINAL))

    def _apply(
        self, worker: WorkerGradients, state: State, gradients: Tensors, sums: Tensor, step: Step, of_workers: Tensors
    ) -> tuple[Tensors, _Measured]:
        updated = self._update.apply(state, gradients, worker.towers.sums.unpack(sums)[1], step, of_workers)
        return updated.changes, _Measured(updated.scalars, worker.histograms(updated.modified, MODIFIED))

    def _update_alone(self, worker: WorkerGradients, own: Averaged, step: Step) -> tuple[Tensor, _Measured, list[Any]]:
        """Each replica makes the whole update. Returns the sums, what the first one measured, and the writes."""

        def update(buckets: list[Tensor], state: State) -> tuple[Tensors, _Measured]:
            prepared, before = self._prepare(worker, state, buckets, step)
            changes, after = self._apply(worker, state, prepared.gradients, own.sums, step, prepared.state)
            return changes, before.merged(after)

        contended = not self._strategy.synchronous
        results = [
            replica.run(functools.partial(update, buckets), buckets, worker.compiles_update, contended)
            for replica, buckets in zip(self._variables.replicas, own.gradients)
        ]
        return own.sums, results[0][0], [writes for _, writes in results]

    def _update_together(
        self, worker: WorkerGradients, own: Averaged, step: Step
    ) -> tuple[Tensor, _Measured, list[Any]]:
        """The same, with the sum over synchronous workers between the update's two halves."""
        (replica,), host, shard = self._variables.replicas, self._plan.devices.host, self._plan.shard
        share = shard.size / shard.total

        # The workers' own state travels with their gradients, so that a checkpoint has all of it from one step.
        on_worker, variables = self._update.on_worker, replica.variables
        names = [name for index in range(on_worker.workers) for name in on_worker.names_on(index)]
        carried = [Bucket({name: tuple(variables[name].shape) for name in names})] if names else []

        def prepare(state: State) -> tuple[list[Tensor], _Measured]:
            prepared, measured = self._prepare(worker, state, own.gradients[0], step)
            parts = [bucket.pack(prepared.gradients.__getitem__) * share for bucket in worker.buckets]
            entries = {name: tf.zeros(variables[name].shape) for name in names} | prepared.state
            return parts + [bucket.pack(entries.__getitem__) for bucket in carried], measured

        parts, measured = replica.read(prepare, worker.compiles_update)
        with tf.device(host):
            own_sums = own.sums * share
        devices = [*worker.bucket_devices(), *[host] * len(carried), host]
        *buckets, sums = self._strategy.reduce_sum([*parts, own_sums], devices)
        of_workers = unpack_all(carried, buckets[len(worker.buckets) :])
        if not self._strategy.makes_updates:
            measured.details.update(worker.histograms(unpack_all(worker.buckets, buckets), MODIFIED))
            return own.sums, measured, [buckets, sums]
        measured.scalars[WAITING_SECS] = self._clock(buckets[0]) - self._clock(parts[0])
        applied, writes = replica.run(
            lambda state: self._apply(worker, state, unpack_all(worker.buckets, buckets), sums, step, of_workers),
            buckets,
            worker.compiles_update,
        )
        return sums, measured.merged(applied), writes

    def _run_if_due(self, extension: StepExtension, replica: Replica, step: Step) -> Tensor:
        def update(state: State) -> tuple[Tensors, None]:
            return extension.update(state, {n: state[n] for n in trainable_shapes(self._plan.model)}, step), None

        def run() -> Tensor:
            with _after(replica.run(update)[1]):
                return tf.identity(step.number)

        return tf.cond(extension.is_due(step.number + 1), run, lambda: tf.identity(step.number))

    def _count(self, step: Step) -> Tensor:
        """Counts the step, and runs the periodic extensions that are then due. Returns the steps taken."""
        replicas, taken = self._variables.replicas, tf.identity(self._variables.step.assign_add(1))
        step, done = dataclasses.replace(step, number=taken - 1), [taken]  # other workers may have stepped meanwhile
        for extension in self._update.periodic:
            with _after(done):
                done = [self._run_if_due(extension, replica, step) for replica in replicas]
        if not self._strategy.synchronous:
            with _after(taken):
                done.append(replicas[0].variables[counter_name(self._strategy.index)].assign_add(1, read_value=False))
        with _after(done):
            return tf.identity(taken)

    def __call__(self, batch: Batch, prefetch: DevicePrefetch | None = None) -> StepResult:
        plan, strategy, first = self._plan, self._strategy, self._variables.replicas[0]
        rounds = self._workers[0].towers.split(batch, prefetch)
        step, began = plan.step(tf.identity(self._variables.step)), self._clock(rounds[0][0].batch[LABEL])
        update = self._update_alone if plan.shard.size == plan.shard.total else self._update_together
        scalars: Tensors = {"learning_rate": step.learning_rate}
        details: Tensors = {}
        writes: list[Any] = []
        for worker in self._workers:
            with _after(writes):  # a GAN's second update sees its first
                own = worker(rounds, step.number)
            computed = self._clock(own.gradients[0][0])
            with tf.name_scope("update"):
                sums, measured, written = update(worker, own, step)
            writes.append(written)
            scalars |= with_loss(worker.objective, own.scalars | measured.scalars | worker.towers.sums.unpack(sums)[0])
            details |= own.details | measured.details
        scalars[GRADIENT_SECS] = computed - began
        if "loss" not in scalars:
            scalars["loss"] = tf.add_n([scalars[worker.objective.prefix + "loss"] for worker in self._workers])

        # Scalars are measured first, so that none of them sees the next step's variables.
        with _after(writes, scalars, prefetch.puts if prefetch else []):
            taken = self._count(step) if strategy.makes_updates else step.number + 1
            taken = strategy.release(taken)
        with _after(taken):
            if strategy.name:
                scalars[STALENESS] = taken - step.number - 1
                scalars.setdefault(WAITING_SECS, self._clock(taken) - computed)
            scalars |= first.read(lambda state: self._update.scalars(state, taken))
            watched = watched_weights(plan.config.param_histograms, plan.model.weights)
            details |= first.read(lambda state: {name: state[name] for name in watched})
            return StepResult(tf.identity(taken), scalars, details)
