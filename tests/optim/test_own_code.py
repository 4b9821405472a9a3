"""Users' losses, transforms, optimisers and callbacks, against NumPy."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from cifar10_estimator.tools.tower_check import replicas_after
from examples.lion import Lion
from examples.top_k import TopK
from tests.helpers import PYTHON, ROOT, SMOOTH_PLAIN, Steps, assert_same, command, latest
from tests.optim.test_update import LINEAR, NAMES, loss_gradients

pytestmark = pytest.mark.no_exports

A_THIRD = TopK(1 / 3)


def squared_error(targets, logits):
    return tf.reduce_sum(tf.square(logits - targets), 1)


@pytest.mark.parametrize(("loss", "given"), [("", "balanced"), (squared_error, list(range(1, 11)))])
def test_the_loss_with_class_weights_smoothing_and_mixup(loss, given, data_dir):
    settings = {"loss": loss, "class_weights": given, "label_smoothing": 0.1, "mixup": 1, "weight_decay": 0}
    steps = Steps(data_dir=data_dir, gradient_histograms=True, **LINEAR | settings)
    batch, counts = steps.batches(0), np.bincount(steps.plan.dataset.subsets["train"].labels)
    by_class = 160 / (10 * counts) if given == "balanced" else np.array(given)
    x, share = (batch["image"] / 128 - 1).mean((1, 2)), batch["other_share"][:, None]
    logits = x @ steps.before["logits/kernel"]
    shares = (1 - share) * np.eye(10)[batch["label"]] + share * np.eye(10)[batch["other_label"]]
    targets, factors, softmax = (
        0.9 * shares + 0.01,
        shares @ by_class,
        np.exp(logits) / np.exp(logits).sum(1, keepdims=True),
    )
    entropy = -(targets * np.log(softmax)).sum(1)
    losses, slopes = (
        (((logits - targets) ** 2).sum(1), 2 * (logits - targets)) if loss else (entropy, softmax - targets)
    )
    assert_same(steps.outputs[0].scalars, {"loss": np.mean(factors * losses), "cross_entropy": entropy.mean()})
    assert_same(steps.outputs[0].details, {"logits/kernel_ORG": x.T @ (factors[:, None] * slopes) / 10})


def top_third(whole):
    return np.where(np.abs(whole) >= np.sort(np.abs(whole), None)[-int(np.ceil(whole.size / 3))], whole, 0)


def test_top_k_and_lion_from_the_command_line_are_saved_and_resume(data_dir, tmp_path):
    settings = {**LINEAR, "data_dir": data_dir, "learning_rate": 0.01, "weight_decay": 0.5, "weight_decay_pattern": ""}
    settings |= {"optimizer": "examples/lion.py:Lion", "worker_transforms": f"{__name__}:A_THIRD"}
    for last_step in (2, 4):
        flags = [f"--{name}={value}" for name, value in settings.items()]
        command(*flags, "--seed=1", "--batch-size=10", f"--job-dir={tmp_path}", f"--train-steps={last_step}")

    start = Steps(0, **settings)
    weights = {name: np.float64(start.before[name]) for name in NAMES}
    residuals, momenta = dict.fromkeys(NAMES, 0), dict.fromkeys(NAMES, 0)
    for step in range(4):
        for name, gradient in loss_gradients(weights, start.batches(step), decay=0).items():
            sent = top_third(gradient + residuals[name])
            residuals[name] = gradient + residuals[name] - sent
            weights[name] = weights[name] - 0.01 * (np.sign(0.9 * momenta[name] + 0.1 * sent) + 0.5 * weights[name])
            momenta[name] = 0.99 * momenta[name] + 0.01 * sent
    assert_same(latest(tmp_path), weights | {f"{name}/residual": value for name, value in residuals.items()})


def test_the_gpu_step_runs_them_too():
    settings = {"model": SMOOTH_PLAIN, "optimizer": Lion, "worker_transforms": [A_THIRD], "gradient_scale": "0:1,2:3"}
    settings |= {"gradient_transforms": [by_step], "num_gpus": 2, "learning_rate": 1e-3}
    plain = Steps(2, **settings)
    for replica in replicas_after(Steps(0, variable_strategy="replicated", **settings).plan, 2):
        assert_same(replica, plain.after)


def by_step(gradients, step):
    return {name: gradient * tf.cast(step.number + 1, tf.float32) for name, gradient in gradients.items()}


def halving(step):
    return 0.5**step


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"gradient_scale": "1:2,3:0"}, [2, 2, 1, 0, 0]),
        ({"gradient_scale": f"{__name__}:halving"}, [1, 0.5, 0.25]),
        ({"gradient_scale": lambda step: 2 + step, "gradient_transforms": by_step}, [2, 6, 12]),
    ],
)
def test_schedules_and_transforms_see_the_step_and_show_in_the_histograms(settings, factors):
    for factor, output in zip(factors, Steps(len(factors), gradient_histograms=True, **LINEAR, **settings).outputs):
        assert_same(output.details, {f"{name}_MODIFIED": factor * output.details[f"{name}_ORG"] for name in NAMES})


def test_an_overflow_is_skipped_though_a_transform_hides_it():
    steps = Steps(1, {"loss_scale/scale": np.float32(2**40)}, precision="mixed", worker_transforms=A_THIRD, **LINEAR)
    assert_same(
        steps.after, {name + slot: steps.before[name + slot] for name in NAMES for slot in ("", "/residual")}, 0
    )
    assert steps.after["loss_scale/scale"] == 2**39


def test_a_flat_worker_keeps_its_residual():
    worker = ce.FlatWorker(ce.make_config(synthetic=True, worker_transforms=A_THIRD, **LINEAR))
    whole = ce.FlatWorker(ce.make_config(synthetic=True, **LINEAR)).compute_gradients()
    sent, state = worker.compute_gradients(), worker.get_state()
    np.testing.assert_allclose(
        sent + np.concatenate([state[f"{name}/residual"].ravel() for name in NAMES]), whole, atol=1e-7
    )
    assert np.count_nonzero(sent) == 14


def averaged(targets, logits):
    return tf.reduce_mean(logits)


def forgetful(gradients, step):
    return {}


def mistaken(gradients, step):
    return gradients * 2


class Clashing(TopK):
    def init(self, weights):
        return {f"{name}/momentum": weight for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--loss=focal", "my_module:name"),
        ("--loss=absent.py:focal", "there is no file"),
        (f"--loss={__name__}:averaged", "one number for each example"),
        (f"--optimizer={__name__}:by_step", "subclass cifar10_estimator.Optimizer"),
        (f"--callbacks={__name__}:by_step", "is not a callback"),
        (f"--gradient-transforms={__name__}:forgetful", "returns nothing for logits/kernel"),
        (f"--worker-transforms={__name__}:mistaken", "test_own_code.py:"),
        (f"--worker-transforms={__name__}:Clashing", "another name"),
        ("--gradient-scale=5:1,2:0", "rising steps"),
        ("--gradient-scale=1,5", "rising steps"),
        ("--class-weights=1,2", "2 weights for 10 classes"),
        ("--class-weights=1,-2", "give balanced"),
    ],
)
def test_a_fault_in_them_gets_one_line(flag, words, refused, tmp_path):
    assert words in refused("--synthetic", "--model=tests.networks:Linear", f"--job-dir={tmp_path}", flag)


SCRIPT = """
import cifar10_estimator as ce

class Mine(ce.Network):
    def logits(self, net, x):
        return net.dense("logits", net.global_pool(x), self.num_classes)

class Stop(ce.Callback):
    def after_steps(self, run, report):
        run.stop()

if __name__ == "__main__":
    ce.train(ce.make_config(model=Mine, synthetic=True, job_dir="job", loss=lambda t, z: z[:, 0], callbacks=[Stop]))
"""


def test_a_job_of_a_scripts_own_classes_opens_elsewhere(tmp_path, capsys, refused, monkeypatch):
    (tmp_path / "my_script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([PYTHON, "my_script.py"], cwd=tmp_path, check=True)
    words = "evaluate", f"--job-dir={tmp_path / 'job'}"
    model = re.search(r"--model=[^,]+", refused(*words))[0]
    command(*words, model)
    assert json.loads(capsys.readouterr().out)["global_step"] == 1

    monkeypatch.delitem(sys.modules, "my_script")
    (tmp_path / "my_script.py").write_text(SCRIPT.replace('__name__ == "__main__"', "True"))
    assert "starts a run when it is imported" in refused(*words, model)
