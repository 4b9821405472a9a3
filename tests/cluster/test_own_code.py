"""Users' transforms, callbacks and Keras models on clusters."""

import importlib.util
import subprocess

import numpy as np
import pytest

import cifar10_estimator as ce
from tests.helpers import MAIN, ROOT, Steps, assert_same, latest, result_of, with_slow
from tests.keras_models import builders
from tests.optim.test_own_code import top_third
from tests.optim.test_update import LINEAR, NAMES, loss_gradients

pytestmark = pytest.mark.no_exports

SLOW = pytest.mark.slow
COMMANDS = {
    "collective": ["launch", "--workers=2", "--ps=0", "--"],
    "ps": ["launch", "--workers=2", "--ps=1", "--"],
    "ray": ["ray", "--workers=2", "--ps=2"],
}


def run(mode, **settings):
    if mode == "ray" and not importlib.util.find_spec("ray"):
        pytest.skip("needs the ray extra")
    flags = [f"--{name}={value}" for name, value in ({"seed": 1, "num_gpus": 0} | settings).items()]
    done = subprocess.run(
        [*MAIN, *COMMANDS.get(mode, mode), *flags], cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@SLOW
@pytest.mark.parametrize("mode", COMMANDS)
def test_each_worker_compresses_its_own_gradient_and_its_residual_is_saved(mode, data_dir, tmp_path):
    settings = LINEAR | {"data_dir": data_dir, "optimizer": "sgd", "learning_rate": 0.5}
    for step in (2, 5):
        own = {"worker_transforms": "tests.optim.test_own_code:A_THIRD", "train_steps": step, "num_gpus": 0}
        run(mode, job_dir=tmp_path, batch_size=5, sync=True, **settings | own)

    start = Steps(0, **settings)
    weights, residuals = {name: np.float64(start.before[name]) for name in NAMES}, {}
    for step in range(5):
        batch, before = start.batches(step), dict(weights)
        for suffix, rows in (("", slice(5)), ("/worker_1", slice(5, 10))):
            for name, gradient in loss_gradients(before, {key: each[rows] for key, each in batch.items()}).items():
                whole = gradient + residuals.get(f"{name}/residual{suffix}", 0)
                residuals[f"{name}/residual{suffix}"] = whole - top_third(whole)
                weights[name] = weights[name] - 0.5 * top_third(whole) / 2
    assert_same(latest(tmp_path), weights | residuals)


@SLOW
@pytest.mark.parametrize("mode", ["ps", "ray"])
def test_asynchronous_workers_keep_their_residuals_under_a_users_optimizer(mode, data_dir, tmp_path):
    own = {"worker_transforms": "examples/top_k.py:TopK", "optimizer": "examples/lion.py:Lion", "learning_rate": 1e-3}
    run(mode, job_dir=tmp_path, data_dir=data_dir, model=LINEAR["model"], batch_size=5, train_steps=600, **own)
    first, second = (latest(tmp_path)[f"logits/kernel/residual{suffix}"] for suffix in ("", "/worker_1"))
    assert first.any() and second.any() and (first != second).any()


@SLOW
@pytest.mark.parametrize("mode", COMMANDS)
def test_a_keras_model_with_mixup_equals_two_towers(mode, data_dir, tmp_path):
    settings = {"model": f"{builders.__name__}:smooth", "data_dir": data_dir, "mixup": 1, "learning_rate": 0.01}
    run(mode, job_dir=tmp_path, batch_size=5, sync=True, train_steps=4, **settings)
    reference = Steps(4, num_gpus=2, **settings)
    reference.assert_reached_by(latest(tmp_path), [name for name in reference.after if not name.startswith("base/")])


@pytest.mark.parametrize("mode", with_slow(["collective"], ["ps", "ray"]))
def test_early_stopping_ends_every_task(mode, data_dir, tmp_path):
    settings = {"model": LINEAR["model"], "data_dir": data_dir, "learning_rate": 0, "early_stopping_patience": 2}
    assert "Stopping early" in run(mode, job_dir=tmp_path, batch_size=16, sync=True, **settings)
    assert result_of(tmp_path)["global_step"] == 15


class StopAtThree(ce.Callback):
    def after_steps(self, run, report):
        if run.step >= 3:
            run.stop()


@SLOW
def test_an_evaluator_finishes_a_job_that_a_callback_stopped(data_dir, tmp_path):
    words = "launch", "--workers=1", "--ps=0", "--evaluator", "--"
    run(words, job_dir=tmp_path, data_dir=data_dir, model=LINEAR["model"], callbacks=f"{__name__}:StopAtThree")
    assert result_of(tmp_path)["global_step"] == 3
