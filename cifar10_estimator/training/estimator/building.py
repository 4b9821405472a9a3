"""Estimators and their input_fns, built from a plan."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cifar10_estimator.compat import (
    Estimator,
    EstimatorSpec,
    ModeKeys,
    OneProcessConfig,
    Tensor,
    evaluate_on_host,
    set_default_device,
    tf,
    v1,
)
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.batching.input_fn import evaluation_input, training_input
from cifar10_estimator.data.contract import LABEL, Batch
from cifar10_estimator.files import plain_path, unaliased
from cifar10_estimator.towers.devices import session_config
from cifar10_estimator.training.callbacks.standard import make_loop
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.estimator.hooks import LoopHook
from cifar10_estimator.training.estimator.model_fn import inference_spec, training_spec
from cifar10_estimator.training.estimator.validation import Validation
from cifar10_estimator.training.loop import Loop
from cifar10_estimator.training.plan import Plan
from cifar10_estimator.training.step.calls import Calls
from cifar10_estimator.training.trainer import Trainer


class OwnFeed(NamedTuple):
    """For a model_fn that ignores the input_fn in training, and so may take many steps a call."""

    last_step: float
    cleanup: contextlib.ExitStack  # Estimator tells no hook of a step that fails. Closing this ends all even then
    writes_beside: bool = True
    validation: Validation | None = None


@dataclass(frozen=True)
class _OwnInput:
    input_fn: Callable[[], Any]
    config: Config

    def __call__(self) -> Any:
        return self.input_fn()


def model_fn_of(
    trainer: Trainer, callbacks: Sequence[Callback] = (), own: OwnFeed | None = None
) -> Callable[..., EstimatorSpec]:
    plan = trainer.plan
    last_step, cleanup, writes_beside, validation = own or (math.inf, None, False, None)

    def model_fn(features: Batch, labels: Tensor, mode: str, config: Any) -> EstimatorSpec:
        if mode != ModeKeys.TRAIN:
            with tf.device(trainer.predictor.devices.host):
                return inference_spec(trainer.predictor, features, labels, mode)
        folder, graph = unaliased(Path(config.model_dir)), v1.get_default_graph()
        with tf.device(plan.devices.host):
            calls = Calls(trainer.inputs, None if own else {**features, LABEL: labels})
            if validation:
                validation.attach(calls.variables)

        def loop_of(step: int, read: Any, validate: Any) -> Loop:
            loop = make_loop(trainer, step, read, validate, callbacks, folder, graph, writes_beside)
            plan.strategy.watch(loop.flush)
            if cleanup:
                cleanup.callback(loop.close)
                cleanup.callback(calls.close)
            return loop

        return training_spec(trainer, calls, LoopHook(folder, calls, loop_of, validation, last_step))

    return model_fn


def training_estimator(plan: Plan, model_fn: Callable[..., EstimatorSpec]) -> Estimator:
    """Workers other than the chief keep their summaries in a folder of their own."""
    strategy, proto = plan.strategy, session_config(plan.devices)
    strategy.configure(proto)
    folder = plain_path(plan.job_dir.path) / ("" if strategy.is_chief else strategy.name)
    estimator = Estimator(
        model_fn, config=OneProcessConfig(strategy.target, model_dir=str(folder), session_config=proto)
    )
    set_default_device(estimator, strategy.place if strategy.name else plan.devices.host)
    evaluate_on_host(estimator)
    return estimator


def users_estimator(trainer: Trainer) -> Estimator:
    """On our own input_fn and with no hooks, nothing can tell one step from the next, so GPUs take many in a call."""
    plan = trainer.plan
    estimator: Any = training_estimator(plan, model_fn_of(trainer))
    usual = estimator.train

    def train(
        input_fn: Any,
        hooks: Any = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Any = None,
    ) -> Estimator:
        is_own_input = isinstance(input_fn, _OwnInput) and input_fn.config == plan.config
        if hooks or plan.steps_per_call == 1 or not is_own_input:
            return usual(input_fn, hooks, steps, max_steps, saving_listeners)
        last_step = max_steps or max(plan.job_dir.saved_steps(), default=0) + (steps or math.inf)
        with contextlib.ExitStack() as cleanup:
            own = training_estimator(plan, model_fn_of(trainer, own=OwnFeed(last_step, cleanup, not saving_listeners)))
            own.train(no_input, None, steps, max_steps, saving_listeners)
        return estimator

    estimator.train = functools.wraps(usual)(train)  # a subclass may not override it
    return estimator


def no_input() -> Batch:
    """The input_fn of a model_fn that has its OwnFeed."""
    return {}


def training_input_fn(trainer: Trainer) -> Callable[[], Any]:
    def input_fn() -> Any:
        step = v1.train.get_global_step()  # read when the iterator starts, which is after the checkpoint is restored
        return training_input(trainer.inputs.batches, 0 if step is None else step.read_value())

    return _OwnInput(input_fn, trainer.plan.config)


def evaluation_input_fn(trainer: Trainer, subset: str) -> Callable[[], Any]:
    def input_fn() -> Any:
        plan = trainer.plan
        examples = trainer.validation if subset == Subset.VALIDATION else plan.unseen[subset].examples
        return evaluation_input(examples, plan.config.eval_batch_size, plan.dataset.spec.shape)

    return input_fn
