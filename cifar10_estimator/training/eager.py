"""Training without a session."""

import contextlib
import time
from collections.abc import Sequence

import numpy as np

from cifar10_estimator.compat import tf
from cifar10_estimator.config.choices import Execution
from cifar10_estimator.data.contract import Batch
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.training.callbacks.standard import make_loop
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.loop import Validate
from cifar10_estimator.training.state import create_variables
from cifar10_estimator.training.step.assembly import Outputs, TrainingStep
from cifar10_estimator.training.step.feed import sources_of
from cifar10_estimator.training.trainer import Trainer


def train_eagerly(trainer: Trainer, validate: Validate, callbacks: Sequence[Callback] = ()) -> None:
    plan, inputs = trainer.plan, trainer.inputs
    newest, variables = checkpoints.newest_whole(plan.job_dir.path), create_variables(plan)
    variables.write(trainer.starting_values(newest[1] if newest else None))
    step = TrainingStep(inputs, variables)

    def step_on(batch: Batch) -> Outputs:
        return step(sources_of(inputs, batch))

    run = tf.function(step_on, autograph=False) if plan.devices.execution is Execution.FUNCTION else step_on
    with contextlib.closing(make_loop(trainer, int(variables.step), variables.read, validate, callbacks)) as loop:
        loop.start()
        while loop.goes_on:
            with loop.saving_on_faults():
                asked, batch = time.perf_counter(), inputs.batches(loop.step)
            detailed, began = loop.before_steps(), time.perf_counter()
            outputs = tf.nest.map_structure(np.asarray, run(tf.nest.map_structure(tf.constant, batch)).wanted(detailed))
            loop.after_steps(*step.taken(outputs, 1, time.perf_counter() - began, variables.read), began - asked)
        loop.finish()
