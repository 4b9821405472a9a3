"""Estimators and their input_fns, built from a plan."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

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
from cifar10_estimator.data.batching.input_fn import evaluation_input, training_input
from cifar10_estimator.data.contract import LABEL, Batch
from cifar10_estimator.files import plain_path, unaliased
from cifar10_estimator.towers.devices import session_config
from cifar10_estimator.training.callbacks.standard import make_loop
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.estimator.model_fn import inference_spec, training_spec
from cifar10_estimator.training.estimator.validation import Validation
from cifar10_estimator.training.loop import Loop
from cifar10_estimator.training.plan import Plan
from cifar10_estimator.training.step.calls import Calls


def model_fn_of(
    plan: Plan,
    callbacks: Sequence[Callback] = (),
    cleanup: contextlib.ExitStack | None = None,
    validation: Validation | None = None,
    feeds_itself: bool = False,
) -> Callable[..., EstimatorSpec]:
    """Estimator tells no hook of a step that fails. Closing `cleanup` ends the callbacks even then.

    One that `feeds_itself` ignores the input_fn in training, and may take many steps a call.
    """

    def model_fn(features: Batch, labels: Tensor, mode: str, config: Any) -> EstimatorSpec:
        if mode != ModeKeys.TRAIN:
            with tf.device(plan.predictor.devices.host):
                return inference_spec(plan.predictor, features, labels, mode)
        folder, graph = unaliased(Path(config.model_dir)), v1.get_default_graph()
        with tf.device(plan.devices.host):
            calls = Calls(plan, None if feeds_itself else {**features, LABEL: labels})
            if validation:
                validation.attach(calls.variables)

        def loop_of(step: int, read: Any, validate: Any) -> Loop:
            loop = make_loop(plan, step, read, validate, callbacks, folder, graph, writes_beside=feeds_itself)
            plan.strategy.watch(loop.flush)
            if cleanup:
                cleanup.callback(loop.close)
                cleanup.callback(calls.close)
            return loop

        return training_spec(plan, calls, folder, loop_of, validation)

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


def training_input_fn(plan: Plan) -> Callable[[], Any]:
    def input_fn() -> Any:
        step = v1.train.get_global_step()  # read when the iterator starts, which is after the checkpoint is restored
        return training_input(plan.batches, 0 if step is None else step.read_value())

    return input_fn


def evaluation_input_fn(plan: Plan, subset: str) -> Callable[[], Any]:
    def input_fn() -> Any:
        return evaluation_input(plan.to_score(subset), plan.config.eval_batch_size, plan.dataset.spec.shape)

    return input_fn
