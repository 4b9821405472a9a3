"""The step that benchmarks/make_bundle.py packs for a host with JAX."""

import subprocess
import sys

import numpy as np
import pytest

import cifar10_estimator as ce
from benchmarks import make_bundle
from cifar10_estimator.compat import tf
from cifar10_estimator.tools.tower_check import replicas_after
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.state import starting_values, state_layout
from cifar10_estimator.training.step.inputs import Inputs
from tests import rounding
from tests.helpers import SMOOTH

STEPS = 5


def test_it_makes_the_updates_that_training_makes(data_dir):
    settings = {"data_dir": data_dir, "model": SMOOTH, "num_gpus": 0, "train_batch_size": 10, "train_steps": STEPS}
    like_gpus = {"xla": True, "variable_strategy": "replicated"}
    plain, plan = (make_plan(ce.make_config(**settings, recipe="fast", **more)) for more in ({}, like_gpus))
    inputs = Inputs(plan)
    vectors, first, choices = state_layout(plan)[0], starting_values(plan), make_bundle.all_choices(inputs)
    step = tf.function(make_bundle.whole_step(inputs, vectors, list(choices)), jit_compile=True, autograph=False)
    state, number = [vector.join_arrays(first) for vector in vectors.values()], np.int64(0)
    for _ in range(STEPS):
        *state, number, _ = step(state, number, inputs.on_device.images, list(choices.values()))
    actual = {name: value.numpy() for name, value in make_bundle.by_name(vectors, state).items()}
    actual["global_step"] = number.numpy()
    rounding.assert_same_update(actual, replicas_after(plain, STEPS)[0], first, STEPS**0.5 * rounding.SMOOTH)


@pytest.mark.slow
def test_jax_trains_with_it(data_dir, tmp_path):
    pytest.importorskip("jax", reason="the bundle runs on JAX: pip install jax")
    flags = ["--num-layers=8", "--train-batch-size=16", "--train-steps=60", "--learning-rate=0.02"]
    make_bundle.main([str(tmp_path), "resnet20", f"--data-dir={data_dir}", *flags])
    run = [sys.executable, tmp_path, "--notorch", "--rounds=1", "--timed-steps=1"]
    rows = subprocess.run(run, capture_output=True, text=True, check=True).stdout.splitlines()[-3:]
    accuracies = [float(row.split("|")[3].strip(" %")) for row in rows]
    assert min(accuracies) > 50
