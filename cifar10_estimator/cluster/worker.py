"""One worker's half of a step, from and to NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.cluster.layout import FlatLayout
from cifar10_estimator.compat import Tensor, tf, v1
from cifar10_estimator.config.choices import Execution
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import Batch
from cifar10_estimator.jobs.history import History
from cifar10_estimator.models.contract import Values, trainable_shapes
from cifar10_estimator.optim.contract import State, Tensors
from cifar10_estimator.towers.devices import choose_devices, session_config
from cifar10_estimator.training.gradients import ORIGINAL, WorkerGradients, with_loss
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.run import require_kind
from cifar10_estimator.training.state import create_variables, starting_values
from cifar10_estimator.training.strategy import Strategy


class Computed(NamedTuple):
    gradients: Any  # by name, ready for the sum over workers
    sums: Any  # the metrics and batch statistics, as towers/sums.py packs them
    scalars: Any
    statistics: Any
    details: Any
    state: Any  # of the worker's transforms, anew; it is not yet written


class GradientWorker:
    def __init__(
        self, config: Config, index: int, batch_sizes: Sequence[int], shards: int = 1, history: History | None = None
    ) -> None:
        strategy = Strategy(list(batch_sizes), index, synchronous=config.sync or len(batch_sizes) == 1)
        self._plan = plan = make_plan(config, choose_devices(config, warn=False), strategy, history=history)
        require_kind(plan.model, gan=False)
        self.model, self.layout = plan.model, FlatLayout(trainable_shapes(plan.model), shards)
        self.own_state = plan.update.on_worker.names_on(index)
        self._session = None
        self._run = self._in_graph() if plan.devices.execution is Execution.GRAPH else self._eagerly()
        self.write(starting_values(plan))

    def _build(self) -> Callable[[Batch, Tensor], tuple[Computed, list[Tensor]]]:
        plan = self._plan
        self._variables = create_variables(plan)
        worker = WorkerGradients(plan, plan.model.objectives[0], self._variables.replicas)

        def compute(batch: Batch, number: Tensor) -> tuple[Computed, list[Tensor]]:
            """Also returns the other replicas' gradients: an all-reduce needs them all to be run."""
            own, step = worker(worker.towers.split(batch), number), plan.step(number)

            def prepare(state: State) -> tuple[Tensors, Tensors, Tensors, Tensors]:
                prepared = worker.prepare(state, own.gradients[0], step)
                return (
                    prepared.gradients,
                    prepared.scalars,
                    worker.histograms(prepared.original, ORIGINAL),
                    prepared.state,
                )

            gradients, scalars, histograms, state = self._variables.replicas[0].read(prepare, worker.compiles_update)
            metrics, statistics = worker.towers.sums.unpack(own.sums)
            scalars = with_loss(worker.objective, own.scalars | scalars | metrics)
            others = [flat for buckets in own.gradients[1:] for flat in buckets]
            return Computed(gradients, own.sums, scalars, statistics, own.details | histograms, state), others

        return compute

    def _in_graph(self) -> Callable[[Batch, int, bool], Computed]:
        with tf.Graph().as_default():
            fed = {name: v1.placeholder(each.dtype, each.shape) for name, each in self._plan.batches.template.items()}
            number = v1.placeholder(tf.int64, [])
            computed, others = self._build()(fed, number)
            all_replicas = tf.group(others)
            self._session = session = v1.Session(config=session_config(self._plan.devices))

        def run(batch: Batch, step: int, detailed: bool) -> Computed:
            fetches = computed if detailed else computed._replace(details={})
            return session.run([fetches, all_replicas], {number: step} | {fed[name]: batch[name] for name in fed})[0]

        return run

    def _eagerly(self) -> Callable[[Batch, int, bool], Computed]:
        compute = self._build()
        if self._plan.devices.execution is Execution.FUNCTION:
            compute = tf.function(compute, autograph=False)

        def run(batch: Batch, step: int, detailed: bool) -> Computed:
            computed, _ = compute(tf.nest.map_structure(tf.constant, batch), tf.constant(step, tf.int64))
            return tf.nest.map_structure(np.asarray, computed if detailed else computed._replace(details={}))

        return run

    def read(self) -> Values:
        return self._variables.read(self._session)

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        self._variables.write(values, self._session)

    def compute(self, step: int, batch: int, detailed: bool = False) -> Computed:
        """On batch number `batch`, at global step `step`."""
        return self._run(self._plan.batches(batch), step, detailed)
