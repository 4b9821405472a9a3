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
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.data.contract import LABEL, Batch
from cifar10_estimator.data.input_fn import evaluation_input, training_input
from cifar10_estimator.files import plain_path, unaliased
from cifar10_estimator.models.contract import Values
from cifar10_estimator.towers.devices import session_config
from cifar10_estimator.towers.inference import Classifier
from cifar10_estimator.training.callbacks.standard import make_loop
from cifar10_estimator.training.calls import SingleSteps
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.estimator.model_fn import inference_spec, training_spec
from cifar10_estimator.training.loop import Loop
from cifar10_estimator.training.plan import Plan
from cifar10_estimator.training.replicated.steps import ReplicatedSteps
from cifar10_estimator.training.state import counter_name


def model_fn_of(
    plan: Plan,
    callbacks: Sequence[Callback] = (),
    cleanup: contextlib.ExitStack | None = None,
    feeds_itself: bool = False,
) -> Callable[..., EstimatorSpec]:
    """Estimator tells no hook of a step that fails. Closing `cleanup` ends the callbacks even then.

    One that `feeds_itself` ignores the input_fn in training, and takes many steps a call.
    """

    def model_fn(features: Batch, labels: Tensor, mode: str, config: Any) -> EstimatorSpec:
        if mode != ModeKeys.TRAIN:
            return inference_spec(plan.classifier, features, labels, mode)
        folder, graph = unaliased(Path(config.model_dir)), v1.get_default_graph()
        with tf.device(plan.devices.host):
            calls = ReplicatedSteps(plan) if feeds_itself else SingleSteps(plan, {**features, LABEL: labels})

        def loop_of(step: int, read: Any, validate: Any) -> Loop:
            loop = make_loop(plan, step, read, validate, callbacks, folder, graph)
            plan.strategy.watch(loop.flush)
            if cleanup:
                cleanup.callback(loop.close)
                cleanup.callback(calls.close)
            return loop

        return training_spec(plan, calls, folder, loop_of)

    return model_fn


def training_estimator(plan: Plan, model_fn: Callable[..., EstimatorSpec]) -> Estimator:
    """Workers other than the chief keep their summaries in a folder of their own."""
    strategy, proto = plan.strategy, session_config(plan.devices)
    strategy.configure(proto)
    folder = plain_path(plan.job_dir) / ("" if strategy.is_chief else strategy.name)
    estimator = Estimator(
        model_fn, config=OneProcessConfig(strategy.target, model_dir=str(folder), session_config=proto)
    )
    set_default_device(estimator, strategy.place if strategy.name else plan.devices.host)
    evaluate_on_host(estimator)
    return estimator


def inference_estimator(classifier: Classifier, folder: Path, stored: Values) -> Estimator:
    """It uses `stored` whichever checkpoint it is given, as a running job may remove that file at any time."""

    def model_fn(features: Batch, labels: Tensor, mode: str) -> EstimatorSpec:
        return inference_spec(classifier, features, labels, mode, lambda _: stored)

    proto = session_config(classifier.devices)
    estimator = Estimator(
        model_fn, config=OneProcessConfig("", model_dir=str(plain_path(folder)), session_config=proto)
    )
    evaluate_on_host(estimator)
    return estimator


def training_input_fn(plan: Plan, ends_at_fault: bool = False) -> Callable[[], Any]:
    def input_fn() -> Any:
        # Read when the iterator starts, which is after the checkpoint is restored.
        if plan.strategy.synchronous:
            step = v1.train.get_global_step()
            return training_input(plan.batches, 0 if step is None else step.read_value(), ends_at_fault)
        with tf.device(plan.devices.servers[0]):
            counter = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=counter_name(plan.strategy.index))
            first = tf.raw_ops.ReadVariableOp(resource=counter, dtype=tf.int64)
        return training_input(plan.batches, first, ends_at_fault)

    return input_fn


def evaluation_input_fn(plan: Plan, subset: str) -> Callable[[], Any]:
    def input_fn() -> Any:
        examples = plan.validation if subset == Subset.VALIDATION else plan.unseen[subset].examples
        return evaluation_input(examples, plan.config.eval_batch_size, plan.dataset.spec.shape)

    return input_fn
