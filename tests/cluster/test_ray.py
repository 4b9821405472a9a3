import contextlib
import importlib.util
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from cifar10_estimator import FlatWorker, make_config
from cifar10_estimator.files import cache_dir
from cifar10_estimator.jobs import checkpoints
from tests.helpers import (
    MAIN,
    ROOT,
    SMOOTH,
    SMOOTH_PLAIN,
    TINY,
    Steps,
    command,
    events,
    latest,
    result_of,
    wait_until,
)
from tests.rounding import assert_same_update

pytestmark = pytest.mark.no_exports

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")


def test_the_flat_worker_pads_assigns_and_differentiates():
    worker = FlatWorker(make_config(synthetic=True, num_layers=8, train_batch_size=4, seed=0), shards=8)
    weights = worker.get_weights()
    assert (worker.size, weights.dtype) == (75_296, np.float32)
    gradient = worker.compute_gradients(step=0)
    assert not gradient[75_290:].any() and worker.batch_statistics.keys() == worker.get_state().keys()
    losses, move = [], 1e-3 * gradient / np.linalg.norm(gradient)
    for moved in (weights + move, weights - move):
        worker.compute_gradients(moved, step=0)
        np.testing.assert_array_equal(worker.get_weights(), moved)
        losses.append(worker.metrics["loss"])
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(np.linalg.norm(gradient), rel=0.02)


def start(data_dir, job, *flags, cwd=ROOT):
    words = ["ray", "--workers=2", f"--data-dir={data_dir}", f"--job-dir={job}", f"--model={TINY}", "--seed=1"]
    words += ["--train-batch-size=8", "--learning-rate=0.01", *flags]
    return subprocess.Popen([*MAIN, *words], cwd=cwd, stderr=subprocess.PIPE, text=True)


def finish(process):
    log = process.communicate(timeout=300)[1]
    assert process.returncode == 0, log
    return log


def actor_in(folder, title):
    """The process of a run that was started in that folder. Ray names each after its actor."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink() == folder and (process / "cmdline").read_text().startswith(title):
                return int(process.name)
    raise AssertionError(f"no {title} is running")


@needs_ray
@pytest.mark.parametrize(
    ("model", "sizes"), [(SMOOTH, (8, 8)), pytest.param(SMOOTH_PLAIN, (96, 32), marks=pytest.mark.slow)]
)
@pytest.mark.exports
def test_two_synchronous_workers_equal_two_towers_and_leave_an_ordinary_job(model, sizes, data_dir, tmp_path):
    settings = {"pruning_hparams": "pruning_frequency=3,sparsity_function_end_step=9", "clip_gradient_norm": 2}
    flags = [f"--{name}={value}" for name, value in {**settings, "model": model, "worker-batch-sizes": sizes}.items()]
    finish(start(data_dir, tmp_path, "--ps=2", "--sync", "--train-steps=10", *flags))
    expected = Steps(
        10, data_dir=data_dir, model=model, learning_rate=0.01, num_gpus=2, train_batch_size=sum(sizes), **settings
    )
    expected.assert_reached_by(latest(tmp_path))
    assert "time/staleness_steps" in events(tmp_path / "worker-1").Tags()["scalars"]
    command("evaluate", f"--job-dir={tmp_path}")


@needs_ray
@pytest.mark.slow
def test_rays_workers_have_the_users_home_and_leave_nothing_in_it(data_dir, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # so that no request goes out even if Ray is given this home
    (home / "scale").write_text("0.5")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_dir().parent))
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # importing TensorFlow writes there
    monkeypatch.setenv("HOME", str(home))
    log = finish(start(data_dir, tmp_path / "job", "--workers=1", "--train-steps=1", "--model=tests.networks:AtHome"))
    assert sorted(path.name for path in home.iterdir()) == ["ray_bootstrap_config.yaml", "scale"]
    assert "token" not in log


@needs_ray
@pytest.mark.slow
def test_ray_takes_muon_float16_eager_workers_and_every_summary(data_dir, tmp_path):
    settings = {"model": SMOOTH, "optimizer": "muon", "precision": "mixed", "gradient_histograms": True}
    settings |= {"param_histograms": "gamma", "activation_summaries": "rms", "gradient_scale": 3}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    finish(start(data_dir, tmp_path, "--ps=2", "--sync", "--eager", "--train-steps=3", *flags))
    expected = Steps(3, data_dir=data_dir, learning_rate=0.01, num_gpus=2, train_batch_size=16, **settings)
    stored, board, details = latest(tmp_path), events(tmp_path), expected.outputs[0].details
    assert stored.keys() == expected.after.keys() and stored["loss_scale/steady_steps"] == 3
    kernels = [name for name in stored if name.endswith("/kernel")]
    assert_same_update(stored, expected.after, expected.before, 0.05, kernels)  # float16 has ten bits
    assert set(details) == set(board.Tags()["histograms"]) | {"activation_rms/features"} & set(board.Tags()["scalars"])
    modified = board.Histograms("conv2/kernel_MODIFIED")[0].histogram_value
    assert modified.sum_squares == pytest.approx(np.sum(details["conv2/kernel_MODIFIED"] ** 2), rel=0.02)


@needs_ray
@pytest.mark.slow
def test_asynchronous_training_survives_kill_9(data_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = ["--train-steps=200", "--save-checkpoints-steps=20", "--eval-every-steps=999"]
    process = start(data_dir, tmp_path, *flags, cwd=tmp_path)
    for title, step in (("ray::Worker", 20), ("ray::Shard", 100)):
        wait_until(lambda: max(checkpoints.saved_steps(tmp_path), default=0) >= step, process)  # noqa: B023
        os.kill(actor_in(tmp_path, title), signal.SIGKILL)
    assert finish(process).count("Resuming from step") == 2
    counts = [latest(tmp_path)[f"workers/{worker}/batches"] for worker in range(2)]
    assert min(counts) > 0 and sum(counts) == result_of(tmp_path)["global_step"] == 200
