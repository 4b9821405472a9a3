"""Each contract takes a new object with no other change than its row in a table."""

import inspect
import json
import pkgutil

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from cifar10_estimator.config.models import MODELS
from cifar10_estimator.config.tables import AUGMENTATIONS, OPTIMIZERS
from cifar10_estimator.data.batching.augment import Augmentation
from cifar10_estimator.data.batching.batches import Batches, InputShard
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.optim.contract import PeriodicExtension
from examples.lion import Lion
from examples.top_k import TopK
from tests import additions
from tests.helpers import ROOT, TINY, Steps, assert_same, command, latest, logits_of
from tests.optim.test_update import LINEAR, NAMES, loss_gradients

pytestmark = pytest.mark.no_exports


def test_the_manual_shows_the_code_that_is_tested():
    page = (ROOT / "docs/architecture.md").read_text()
    for example in (
        additions.RmsProp,
        additions.negative.apply,
        additions.squeeze_and_excite,
        additions.StopAtAccuracy,
    ):
        assert inspect.getsource(example) in page


def test_the_manual_shows_the_examples_that_are_tested():
    page = (ROOT / "docs/own-code.md").read_text()
    assert inspect.getsource(Lion) in page and inspect.getsource(TopK) in page


def test_every_row_names_an_object_of_its_kind():
    assert all(ce.GradientTransform in pkgutil.resolve_name(row).__mro__ for row in OPTIMIZERS.values())
    assert all(isinstance(pkgutil.resolve_name(row), Augmentation) for row in AUGMENTATIONS.values())
    for record in MODELS.values():
        assert issubclass(pkgutil.resolve_name(record.network), ce.Gan if record.is_gan else ce.Network)


@pytest.mark.parametrize("setting", ["optimizer", "preprocessing"])
def test_a_name_with_no_row_never_trains_as_something_else(setting, data_dir, tmp_path):
    with pytest.raises(ce.UserError, match=f"--{setting}=new is not known"):
        ce.train(ce.Config(data_dir=str(data_dir), job_dir=str(tmp_path / "job"), **{setting: "new"}))
    assert not (tmp_path / "job").exists()


def test_a_new_optimizer_is_a_flag_is_saved_and_resumes(monkeypatch, data_dir, tmp_path, capsys):
    monkeypatch.setitem(OPTIMIZERS, "rmsprop", "tests.additions:RmsProp")
    with pytest.raises(SystemExit):
        command("--help=optimiser")
    assert "muon, rmsprop" in capsys.readouterr().out
    settings = {**LINEAR, "data_dir": data_dir, "optimizer": "rmsprop", "learning_rate": 0.01}
    for last_step in (2, 3):
        flags = [f"--{name}={value}" for name, value in settings.items()]
        command(*flags, "--seed=1", "--batch-size=10", f"--job-dir={tmp_path}", f"--train-steps={last_step}")

    start = Steps(0, **settings)
    weights, squares = {name: np.float64(start.before[name]) for name in NAMES}, dict.fromkeys(NAMES, 0)
    for step in range(3):
        for name, gradient in loss_gradients(weights, start.batches(step)).items():
            squares[name] = 0.9 * squares[name] + 0.1 * gradient**2
            weights[name] = weights[name] - 0.01 * gradient / np.sqrt(squares[name] + 1e-7)
    assert_same(latest(tmp_path), weights | {f"{name}/mean_square": value for name, value in squares.items()})


def test_a_new_augmentation_is_a_flag_and_draws_alike_on_any_workers(monkeypatch, data_dir, tmp_path):
    monkeypatch.setitem(AUGMENTATIONS, "negative", "tests.additions:negative")

    def images(name, shard, step=3):
        dataset = open_dataset(ce.make_config(data_dir=data_dir, preprocessing=name))
        return Batches(dataset, "train", shard, 0, True)(step)["image"]

    def inverted(step):
        plain, changed = (images(name, InputShard(40, 0, 40), step) for name in ("none", "negative"))
        rows = (changed == 255 - plain).all((1, 2, 3))
        np.testing.assert_array_equal(changed[~rows], plain[~rows])
        return rows.tolist()

    assert 10 < sum(inverted(3)) < 30 and inverted(3) != inverted(4)
    shared = [images("negative", InputShard.of_worker(index, [33, 7], True)) for index in range(2)]
    np.testing.assert_array_equal(np.concatenate(shared), images("negative", InputShard(40, 0, 40)))
    flags = [f"--data-dir={data_dir}", f"--model={TINY}", "--train-steps=1", f"--job-dir={tmp_path}"]
    command(*flags, "--preprocessing=negative")
    assert json.loads((tmp_path / "config.json").read_text())["config"]["preprocessing"] == "negative"


class Branching(ce.Network):
    def logits(self, net, x):
        x = net.concat([net.conv("wide", x, 8, 5), net.conv("narrow", x, 4, 1)])
        return net.dense("logits", net.global_pool(additions.squeeze_and_excite(net, "gate", x)), self.num_classes)


def test_new_layers_need_only_public_names_and_work_in_both_formats():
    model = f"{__name__}:Branching"
    last, first = (Steps(model=model, data_format=f"channels_{end}", num_gpus=2) for end in ("last", "first"))
    last.assert_reached_by(first.after)

    network, w = ce.create_network(ce.make_config(model=model, synthetic=True))
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    x = images / 128 - 1
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)]), (5, 5), (1, 2))
    wide = np.einsum("nhwcij,ijck->nhwk", windows, w["wide/kernel"])
    pooled = np.concatenate([wide, x @ w["narrow/kernel"][0, 0]], 3).mean((1, 2))
    gates = 1 / (1 + np.exp(-(pooled @ w["gate/squeeze/kernel"]).clip(0) @ w["gate/excite/kernel"]))
    np.testing.assert_allclose(logits_of(network, w, images), pooled * gates @ w["logits/kernel"], atol=1e-6)


class Doubling(PeriodicExtension):
    """The towers see each weight doubled, and every second step is counted."""

    def init(self, weights):
        return {"doubling/count": np.zeros((), np.float32)}

    def transform_weights(self, weights, state):
        return {name: 2 * weight for name, weight in weights.items()}

    def is_due(self, steps_taken):
        return tf.equal(steps_taken % 2, 0)

    def update(self, state, weights, step):
        return {"doubling/count": state["doubling/count"] + 1}

    def scalars(self, state, steps_taken):
        return {"counted": state["doubling/count"]}


def test_a_new_extension_keeps_state_and_gradients_flow_back_through_it(monkeypatch, data_dir):
    monkeypatch.setattr("cifar10_estimator.training.plan.create_extensions", lambda settings, run: [Doubling()])
    steps = Steps(5, data_dir=data_dir, gradient_histograms=True, **LINEAR | {"weight_decay": 0})
    assert [output.scalars["counted"] for output in steps.outputs] == [0, 1, 1, 2, 2]
    at_doubled = loss_gradients({name: 2 * steps.before[name] for name in NAMES}, steps.batches(0), decay=0)
    assert_same(steps.outputs[0].details, {f"{name}_ORG": 2 * gradient for name, gradient in at_doubled.items()})
