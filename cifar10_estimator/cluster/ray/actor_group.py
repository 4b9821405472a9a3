"""One set of actors, from a checkpoint until the end or until one of them dies.

The driver moves only references and small state; vectors go from actor to actor.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import ray

from cifar10_estimator.cluster.ray.actors import Order, Shard, ShardReport, Worker, WorkerReport
from cifar10_estimator.cluster.ray.sharding import Sharding
from cifar10_estimator.compat import tf
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.subsets.unseen import Seen
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.models.contract import Values, trainable_shapes
from cifar10_estimator.reporting.summaries import Summaries
from cifar10_estimator.towers.sums import Sums
from cifar10_estimator.towers.variables import GLOBAL_STEP
from cifar10_estimator.training.callbacks.standard import make_loop
from cifar10_estimator.training.contract import Callback, Run, StepReport
from cifar10_estimator.training.loop import Validate
from cifar10_estimator.training.state import counter_name
from cifar10_estimator.training.step.measures import GRADIENT_SECS, MODIFIED, STALENESS, WAITING_SECS, watched_weights
from cifar10_estimator.training.trainer import Trainer


class Workforce(NamedTuple):
    configs: list[Config]  # one for each worker
    gpus_each: int
    environment: dict[str, str]


class _Pending(NamedTuple):
    step: int  # at which the worker read the weights
    report: Any
    pieces: list[Any]


class _WorkerTimings(Callback):
    """Gives each worker a TensorBoard run of its own."""

    def __init__(self) -> None:
        self._latest: dict[int, dict[str, float]] = {}
        self._last_ended: dict[int, float] = {}
        self._boards: dict[int, Summaries] = {}

    def add(self, index: int, report: WorkerReport, staleness: int) -> None:
        began = report.ended_at - report.seconds
        waited, self._last_ended[index] = began - self._last_ended.get(index, began), report.ended_at
        self._latest[index] = {GRADIENT_SECS: report.seconds, WAITING_SECS: waited, STALENESS: staleness}

    def after_steps(self, run: Run, report: StepReport) -> None:
        if report.details is None:
            return
        for index, timings in self._latest.items():
            if index not in self._boards:
                self._boards[index] = Summaries(run.folder / f"worker-{index}")
            self._boards[index].values(run.step, timings)

    def on_end(self, run: Run) -> None:
        for board in self._boards.values():
            board.close()


class ActorGroup:
    def __init__(self, trainer: Trainer, sharding: Sharding, workforce: Workforce) -> None:
        self._trainer, plan = trainer, trainer.plan
        self._plan, self._sharding, self._timings = plan, sharding, _WorkerTimings()
        newest = checkpoints.newest_whole(plan.job_dir.path)
        values = trainer.starting_values(newest[1] if newest else None)
        self._state = sharding.on_driver(values)
        same_for_all = sharding.update, Sums(plan.model.objectives[0], plan.model.weights), plan.rates.factors
        shard = ray.remote(Shard).options(num_cpus=0)
        self._shards = [
            shard.remote(
                *same_for_all,
                pieces,
                sharding.on_shard(number, values),
                sharding.shared,
                plan.compiles_update,
                plan.seed,
            )
            for number, pieces in enumerate(sharding.pieces)
        ]
        history = dataclasses.replace(plan.history, data=plan.dataset.settled(), seen=Seen())  # they score nothing
        worker = ray.remote(Worker).options(num_cpus=1, num_gpus=workforce.gpus_each)
        self._workers = [
            worker.remote(config, index, plan.strategy.batch_sizes, sharding.cuts, workforce.environment, history)
            for index, config in enumerate(workforce.configs)
        ]
        self._weights = [shard.weights.remote() for shard in self._shards]
        self._pending: dict[int, _Pending] = {}  # by worker

    @property
    def _step(self) -> int:
        return int(self._state[GLOBAL_STEP])

    def _share_state(self) -> list[Any]:
        state = ray.put(self._state)
        return [worker.set_state.remote(state) for worker in self._workers]

    def _read(self) -> Values:
        return self._sharding.join(ray.get([shard.values.remote() for shard in self._shards])) | self._state

    def _dispatch(self, index: int, detailed: bool) -> None:
        batch = int(self._state.get(counter_name(index), self._step))
        shared = {
            name: self._state[name] for name in (*self._sharding.shared, *self._plan.update.on_worker.names_on(index))
        }
        work = self._workers[index].work.options(num_returns=1 + len(self._shards))
        report, *pieces = work.remote(self._step, batch, detailed, shared, *self._weights)
        self._pending[index] = _Pending(self._step, report, pieces)

    def _next_workers(self, detailed: bool) -> list[int]:
        """Sets the idle workers going. Returns those whose gradients make the next update."""
        config, idle = self._plan.config, [index for index in range(len(self._workers)) if index not in self._pending]
        detailed = detailed and bool(config.gradient_histograms or config.activation_summaries)
        for index in idle:
            self._dispatch(index, detailed and index == idle[0])
        if self._plan.strategy.synchronous:
            return idle
        if detailed:  # no other worker was asked for details
            return idle[:1]
        reports = {pending.report: index for index, pending in self._pending.items()}
        return [reports[ray.wait(list(reports))[0][0]]]

    def _apply(self, pending: Sequence[_Pending], order: Order) -> tuple[list[WorkerReport], list[ShardReport]]:
        sent = [each.report for each in pending]
        begun = [
            shard.begin.remote(order, *sent, *(each.pieces[number] for each in pending))
            for number, shard in enumerate(self._shards)
        ]
        try:
            reports = ray.get(sent)  # a worker's own error says most, and leaves every shard as it was
        except ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, UserError) else error) from None
        results = ray.get(begun)
        totals: list[float] = []
        while not isinstance(results[0], ShardReport):
            totals.append(sum(results))
            results = ray.get([shard.advance.remote(totals) for shard in self._shards])
        self._weights = [shard.weights.remote() for shard in self._shards]
        return reports, results

    def _run_periodic_extensions(self) -> None:
        """After the step has been counted."""
        plan, taken = self._plan, tf.constant(self._step, tf.int64)
        for extension in plan.update.periodic:
            if extension.is_due(taken):
                state = tf.nest.map_structure(tf.constant, self._read())
                weights = {name: state[name] for name in trainable_shapes(plan.model)}
                self._state |= tf.nest.map_structure(
                    np.array, extension.update(state, weights, plan.rates.step(taken - 1))
                )
                self._share_state()

    def _take_step(self, detailed: bool) -> tuple[dict[str, float], Values | None]:
        plan, config, indexes = self._plan, self._plan.config, self._next_workers(detailed)
        pending = [self._pending.pop(index) for index in indexes]
        sizes = np.array(plan.strategy.batch_sizes, np.float32)[indexes]
        shares, rate = sizes / sizes.sum(), float(plan.rates.step(self._step).learning_rate)
        reports, shards = self._apply(pending, Order(self._step, rate, shares, detailed and config.gradient_histograms))
        for index, each, report in zip(indexes, pending, reports):
            self._timings.add(index, report, self._step - each.step)
            if math.isfinite(shards[0].scalars["gradient_norm/MODIFIED"]):  # else the update was skipped
                self._state |= report.state
        counters = [name for name in (GLOBAL_STEP, *map(counter_name, indexes)) if name in self._state]
        self._state |= shards[0].state | {name: self._state[name] + 1 for name in counters}
        self._run_periodic_extensions()

        tags = [tag for tag in reports[0].scalars if all(tag in report.scalars for report in reports)]
        scalars = {tag: float(shares @ [report.scalars[tag] for report in reports]) for tag in tags}
        scalars |= {"learning_rate": rate} | shards[0].scalars
        scalars |= {t: float(v) for t, v in plan.update.scalars(self._state, tf.constant(self._step, tf.int64)).items()}
        if not detailed:
            return scalars, None
        modified = self._sharding.join([shard.modified for shard in shards])
        details = reports[0].details | {name + MODIFIED: gradient for name, gradient in modified.items()}
        if watched := watched_weights(config.param_histograms, plan.model.weights):
            details |= {name: value for name, value in self._read().items() if name in watched}
        return scalars, details

    def _wait_until_up(self) -> None:
        ready, timeout = [*self._share_state(), *self._weights], self._plan.config.cluster_timeout
        names = [f"worker-{i}" for i in range(len(self._workers))] + [f"ps-{i}" for i in range(len(self._shards))]
        if late := ray.wait(ready, num_returns=len(ready), timeout=timeout)[1]:
            raise UserError(
                f"Ray did not start {', '.join(names[ready.index(one)] for one in late)} within {timeout:g} seconds; "
                "give its cluster a CPU for each worker, or raise --cluster-timeout."
            )
        ray.get(ready)

    def train(self, validate: Validate) -> None:
        self._wait_until_up()
        with contextlib.closing(make_loop(self._trainer, self._step, self._read, validate, [self._timings])) as loop:
            loop.start()
            while loop.goes_on:
                detailed = loop.before_steps()
                with loop.saving_on_faults():
                    scalars, details = self._take_step(detailed)
                loop.after_steps(self._step, [scalars], details)
            loop.finish()

    def close(self) -> None:
        for actor in (*self._workers, *self._shards):
            ray.kill(actor)
