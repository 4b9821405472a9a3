import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from cifar10_estimator.jobs import checkpoints
from tests.additions import StopAtAccuracy
from tests.helpers import TINY, assert_same, events, latest

MODES = pytest.mark.parametrize("eager", ["false", "true"])


class Witness(ce.Callback):
    def __init__(self):
        self.heard, self.losses, self.accuracies, self.details = [], [], [], {}

    def on_start(self, run):
        self.heard.append(f"start {run.first_step} to {run.total_steps}")

    def before_steps(self, run):
        if run.step == 2:
            run.request_details()

    def after_steps(self, run, report):
        self.heard.append(f"step {run.step}")
        self.losses.append(report.scalars["loss"])
        self.details[run.step], self.state = report.details, run.read_state()

    def after_evaluation(self, run, metrics):
        self.heard.append(f"evaluated {run.step}")
        self.accuracies.append(metrics["accuracy"])

    def on_end(self, run):
        self.heard.append("end")


@pytest.fixture
def config(data_dir, tmp_path):
    usual = {"data_dir": data_dir, "job_dir": tmp_path, "model": TINY, "train_batch_size": 16, "seed": 0}
    return lambda **settings: ce.make_config(**usual | settings)


@MODES
def test_a_callback_hears_of_each_step_and_evaluation_in_order(eager, config, tmp_path):
    witness = Witness()
    result = ce.train(config(eager=eager, train_steps=4, eval_every_steps=2, param_histograms="bias"), [witness])
    assert ", ".join(witness.heard) == "start 0 to 4, step 1, step 2, evaluated 2, step 3, step 4, evaluated 4, end"
    assert witness.losses[-1] == pytest.approx(events(tmp_path).Scalars("loss")[-1].value)
    assert witness.accuracies[-1] == pytest.approx(result["validation_accuracy"])
    assert witness.details[2] is None and list(witness.details[3]) == ["logits/bias"]
    assert_same(witness.state, latest(tmp_path), 0)


@MODES
def test_a_stopped_run_is_saved_tested_and_exported_and_can_go_on(eager, config, tmp_path):
    settings = {"eager": eager, "model": "tests.networks:Linear", "learning_rate": 2, "eval_every_steps": 40}
    result, witness = ce.train(config(train_steps=5000, **settings), [StopAtAccuracy()]), Witness()
    step = result["global_step"]
    assert step < 5000 and result["validation_accuracy"] >= 0.9 and result["export_dir"].endswith(f"final/{step}")
    assert all(point.value < 0.9 for point in events(tmp_path / "eval_validation").Scalars("accuracy")[:-1])
    ce.train(config(train_steps=step + 1, **settings), [witness])
    assert witness.heard[:2] == [f"start {step} to {step + 1}", f"step {step + 1}"]


@MODES
@pytest.mark.parametrize("hook", ["on_start", "before_steps", "after_steps"])
def test_a_stop_ends_the_run_after_the_step(eager, hook, config, tmp_path):
    stopping = type("Stopping", (ce.Callback,), {hook: lambda self, run, *_: run.stop()})
    assert ce.train(config(eager=eager, train_steps=9), [stopping()])["global_step"] == 1
    assert checkpoints.saved_steps(tmp_path) == [1]


class Failing(ce.Network):
    def logits(self, net, x):
        return net.dense("logits", net.global_pool(tf.debugging.check_numerics(x / 0, "failed")), self.num_classes)


@MODES
def test_a_callback_ends_even_when_a_step_fails(eager, config):
    witness = Witness()
    with pytest.raises(ce.UserError, match="Tensor had Inf and NaN values"):
        ce.train(config(eager=eager, model=f"{__name__}:Failing"), [witness])
    assert witness.heard == ["start 0 to 80000", "end"]


def test_a_class_in_place_of_a_callback_is_refused(config, tmp_path):
    with pytest.raises(ce.UserError, match="pass an instance"):
        ce.train(config(), [Witness])
    assert not list(tmp_path.iterdir())


def test_a_callback_cannot_change_the_run_through_what_it_reads(config, tmp_path):
    class Scribbling(ce.Callback):
        def after_steps(self, run, report):
            for value in run.read_state().values():
                np.asarray(value)[...] = 0

    ce.train(config(train_steps=2, job_dir=tmp_path / "a"), [Scribbling()])
    ce.train(config(train_steps=2, job_dir=tmp_path / "b"))
    assert_same(latest(tmp_path / "a"), latest(tmp_path / "b"), 0)
