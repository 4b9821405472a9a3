"""Whatever ends a run, what it has done is kept."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from cifar10_estimator.errors import Interrupted
from cifar10_estimator.jobs import checkpoints
from tests.data.test_hold_outs import add
from tests.helpers import MAIN, ROOT, SMOOTH_PLAIN, TINY, assert_same, latest, with_slow

pytestmark = pytest.mark.no_exports


class At(ce.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_steps(self, run, report):
        if run.step == self.step:
            self.action()


@pytest.mark.parametrize("pace", ["eval_every_steps", "save_checkpoints_steps"])
def test_a_validation_that_a_stop_came_before_is_made_up_for(pace, data_dir, tmp_path):
    def config(job):
        # Nothing is learnt after step 20, so that is the best.
        rates = {"learning_rate": 0.05, "lr_boundary_steps": (20,), "lr_factors": (1, 0)}
        return ce.make_config(
            data_dir=data_dir, job_dir=tmp_path / job, model=SMOOTH_PLAIN, seed=1, train_steps=30, **rates, **{pace: 20}
        )

    whole = ce.train(config("whole"))
    with pytest.raises(Interrupted):
        ce.train(config("job"), [At(20, lambda: signal.raise_signal(signal.SIGTERM))])
    resumed = ce.train(config("job"))
    assert resumed["best_step"] == whole["best_step"] == 20
    assert (
        json.loads((tmp_path / "job/best/best.json").read_text())["validation_accuracy"]
        == whole["best_validation_accuracy"]
    )


@pytest.mark.parametrize(
    "mode",
    with_slow(
        [{"variable_strategy": "replicated"}],
        [{}, {"eager": True}, {"variable_strategy": "replicated", "sync_batch_norm": True}],
    ),
    ids=str,
)
def test_a_photo_that_is_moved_saves_the_run_which_resumes_exactly(mode, tmp_path):
    def config(job):
        settings = {"preprocessing": "photo", "image_size": 16, "train_steps": 30, "train_batch_size": 8, "num_gpus": 2}
        settings["photo_cache_gb"] = 0
        return ce.make_config(
            data_dir=photos, job_dir=tmp_path / job, model=TINY, seed=1, steps_per_call=2, **settings, **mode
        )

    photos = add(tmp_path / "photos", range(30))
    with pytest.raises(ce.UserError, match=r"cat/\d+.bmp was moved or deleted.* is saved") as raised:
        ce.train(config("job"), [At(4, lambda: shutil.move(photos / "cat", tmp_path))])
    (step,) = checkpoints.saved_steps(tmp_path / "job")
    assert 4 <= step < 30 and f"Step {step} is saved" in str(raised.value)
    shutil.move(tmp_path / "cat", photos)
    for job in ("job", "whole"):
        ce.train(config(job))
    assert_same(latest(tmp_path / "job"), latest(tmp_path / "whole"), 0)


def test_the_state_of_workers_that_are_gone_is_not_dropped_in_silence(tmp_path, capsys):
    settings = {"synthetic": True, "model": TINY, "job_dir": tmp_path, "worker_transforms": "examples/top_k.py:TopK"}
    ce.train(ce.make_config(**settings, train_steps=1))
    stored = latest(tmp_path)
    checkpoints.write(tmp_path, stored | {f"{n}/worker_1": v for n, v in stored.items() if "residual" in n}, keep=1)
    for steps in (2, 3):
        ce.train(ce.make_config(**settings, train_steps=steps))
        assert ("--worker-transforms kept on worker 1 is dropped" in capsys.readouterr().err) == (steps == 2)


class Stuck(ce.Network):
    """Its training step never returns."""

    def logits(self, net, x):
        import tensorflow as tf

        def wait():
            print("stuck", flush=True)
            time.sleep(999)

        with tf.control_dependencies([tf.numpy_function(wait, [], [])] if net.training else []):
            return net.dense("logits", net.global_pool(tf.identity(x)), self.num_classes)


@pytest.mark.parametrize("numbers", [[signal.SIGINT] * 2, pytest.param([signal.SIGTERM], marks=pytest.mark.slow)])
def test_signals_end_a_step_that_hangs(numbers, tmp_path):
    words = [*MAIN, "--synthetic", f"--model={__name__}:Stuck", f"--job-dir={tmp_path}"]
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "stuck\n"
        for number in numbers:
            os.kill(process.pid, number)
            time.sleep(0.2)
        assert "a step that did not return" in process.communicate()[1] and process.returncode == 128 + numbers[0]


def test_an_op_that_is_out_of_range_does_not_pass_for_the_end_of_the_run(tmp_path):
    class Exhausted(ce.Network):
        def logits(self, net, x):
            with tf.control_dependencies([tf.numpy_function(lambda: next(iter(())), [], tf.float32)]):
                return net.dense("logits", net.flatten(x), self.num_classes)

    with pytest.raises(ce.UserError, match="TensorFlow failed.*nothing was saved"):
        ce.train(ce.make_config(synthetic=True, job_dir=tmp_path, model=Exhausted, train_steps=2))
    assert not (tmp_path / "result.json").exists()
