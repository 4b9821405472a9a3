"""Takes a few steps on real devices, and reads every replica, so that towers can be compared with a reference."""

import contextlib
import dataclasses

import numpy as np

from cifar10_estimator.compat import tf, v1
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.batching import augment
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.models.contract import Values, trainable_shapes
from cifar10_estimator.towers.devices import session_config
from cifar10_estimator.training.plan import Plan, make_plan
from cifar10_estimator.training.state import starting_values
from cifar10_estimator.training.step.calls import Calls
from cifar10_estimator.training.step.inputs import Inputs


def replicas_after(plan: Plan, steps: int) -> list[Values]:
    with tf.Graph().as_default(), tf.device(plan.devices.host):
        calls = Calls(Inputs(plan))
        with v1.Session(config=session_config(plan.devices)) as session, contextlib.closing(calls):
            calls.variables.write(starting_values(plan), session)
            calls.start(session, step := 0)
            while step < steps:
                given = calls.arguments(min(calls.most_steps(session), steps - step), detailed=False)
                step = calls.taken(session, session.run(given.fetches, given.feed_dict)).step
            return [calls.variables.read(session, number) for number in range(len(calls.variables.replicas))]


def weight_changes(config: Config, steps: int) -> np.ndarray:
    """What those steps add to the weights, on augmented batches: replicas × numbers."""
    dataset = dataclasses.replace(open_dataset(config, config.model), augmentation=augment.crop_flip)
    plan = make_plan(config, dataset=dataset)
    before, names = starting_values(plan), trainable_shapes(plan.model)
    return np.array(
        [np.concatenate([(after[n] - before[n]).ravel() for n in names]) for after in replicas_after(plan, steps)]
    )
