"""Training without a session."""

import contextlib
from collections.abc import Callable, Sequence

from cifar10_estimator.compat import tf
from cifar10_estimator.config.choices import Execution
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.training.callbacks.standard import make_loop
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.loop import Metrics
from cifar10_estimator.training.plan import Plan
from cifar10_estimator.training.state import create_variables, starting_values
from cifar10_estimator.training.step import StepResult, TrainingStep


def train_eagerly(plan: Plan, validate: Callable[[int], Metrics | None], callbacks: Sequence[Callback] = ()) -> None:
    newest, variables = checkpoints.newest_whole(plan.job_dir), create_variables(plan)
    variables.write(starting_values(plan, newest[1] if newest else None))
    step: Callable[..., StepResult] = TrainingStep(plan, variables)
    if plan.devices.execution is Execution.FUNCTION:
        step = tf.function(step, autograph=False)
    with contextlib.closing(make_loop(plan, int(variables.step), variables.read, validate, callbacks)) as loop:
        loop.start()
        while loop.goes_on:
            with loop.saving_on_faults():
                batch = plan.batches(loop.step)
            detailed = loop.before_steps()
            result = step(tf.nest.map_structure(tf.constant, batch))
            details = {tag: value.numpy() for tag, value in result.details.items()} if detailed else None
            loop.after_steps(int(result.step), [{tag: float(v) for tag, v in result.scalars.items()}], details)
        loop.finish()
