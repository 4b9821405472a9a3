"""One worker's half of a step, from and to NumPy arrays."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.compat import Tensor, tf, v1
from cifar10_estimator.config.choices import Execution
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import Batch
from cifar10_estimator.jobs.history import History
from cifar10_estimator.models.contract import Values, trainable_shapes
from cifar10_estimator.towers.devices import choose_devices, session_config
from cifar10_estimator.towers.vectors import Vector
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.run import require_kind
from cifar10_estimator.training.state import create_variables
from cifar10_estimator.training.step.assembly import TrainingStep
from cifar10_estimator.training.step.feed import sources_of
from cifar10_estimator.training.step.measures import ORIGINAL, with_loss
from cifar10_estimator.training.strategy import Strategy
from cifar10_estimator.training.trainer import Trainer


class Computed(NamedTuple):
    gradient: np.ndarray  # of the worker's `vector`, ready for the sum over workers
    sums: np.ndarray  # the metrics and batch statistics, as towers/sums.py packs them
    scalars: dict[str, float]
    statistics: Values
    details: Values
    state: Values  # of the worker's transforms, anew; it is not yet written


class GradientWorker:
    def __init__(self, config: Config, index: int, batch_sizes: Sequence[int], history: History | None = None) -> None:
        strategy = Strategy(list(batch_sizes), index, synchronous=config.sync or len(batch_sizes) == 1)
        self._plan = plan = make_plan(config, choose_devices(config, warn=False), strategy, history=history)
        require_kind(plan.model, gan=False)
        trainer = Trainer(plan)
        self._inputs = trainer.inputs
        self.model, self.vector = plan.model, Vector(trainable_shapes(plan.model))
        self.own_state = plan.update.on_worker.names_on(index)
        self._session = None
        self._run = self._in_graph() if plan.devices.execution is Execution.GRAPH else self._eagerly()
        with contextlib.closing(trainer):
            self.write(trainer.starting_values())

    def _half_step(self, batch: Batch, number: Tensor) -> list[Any]:
        own, activations = self._step.contribution(sources_of(self._inputs, batch), number)
        (functions,) = self._step.functions
        metrics, statistics = functions.sums.unpack(own.sums)
        return [own._replace(scalars=with_loss(functions.objective, own.scalars | metrics)), statistics, activations]

    def _in_graph(self) -> Callable[[Batch, int], list[Any]]:
        plan = self._plan
        with tf.Graph().as_default(), tf.device(plan.devices.host):
            self._step = TrainingStep(self._inputs, create_variables(plan))
            fed = {name: v1.placeholder(each.dtype, each.shape) for name, each in self._inputs.batches.template.items()}
            fetches = self._half_step(fed, number := v1.placeholder(tf.int64, []))
            self._session = session = v1.Session(config=session_config(plan.devices))
        return lambda batch, step: session.run(fetches, {number: step} | {fed[name]: batch[name] for name in fed})

    def _eagerly(self) -> Callable[[Batch, int], list[Any]]:
        self._step, run = TrainingStep(self._inputs, create_variables(self._plan)), self._half_step
        if self._plan.devices.execution is Execution.FUNCTION:
            run = tf.function(run, autograph=False)
        return lambda batch, step: tf.nest.map_structure(
            np.asarray, run(tf.nest.map_structure(tf.constant, batch), tf.constant(step, tf.int64))
        )

    def read(self) -> Values:
        return self._step.variables.read(self._session)

    def write(self, values: Values) -> None:
        self._step.variables.write(values, self._session)

    def compute(self, step: int, batch: int, detailed: bool = False) -> Computed:
        """On batch number `batch`, at global step `step`."""
        (own, statistics, activations), by_name = self._run(self._inputs.batches(batch), step), self._step.by_name
        details = activations | {n + ORIGINAL: each for n, each in by_name(own.original).items()} if detailed else {}
        gradient = self.vector.join_arrays(by_name(own.gradients)).ravel()
        scalars = own.scalars.items()
        floats = {tag: float(value) for tag, value in scalars}
        return Computed(gradient, own.sums, floats, statistics, details, by_name(own.state))
