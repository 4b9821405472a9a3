"""The whole update, against NumPy, on a linear model whose gradient is known in closed form."""

import numpy as np
import pytest

from cifar10_estimator import make_config
from cifar10_estimator.compat import tf
from cifar10_estimator.config.tables import OPTIMIZERS
from cifar10_estimator.optim import schedules
from cifar10_estimator.optim.contract import Step
from cifar10_estimator.optim.optimizers import Muon, orthogonalise
from tests.helpers import SMOOTH_PLAIN, TINY_PLAIN, Steps, assert_same, with_slow
from tests.rounding import SMOOTH, assert_same_update

LINEAR = {"model": "tests.networks:Linear", "num_gpus": 3, "weight_decay": 0.1, "weight_decay_pattern": "kernel"}
NAMES = ("logits/kernel", "logits/bias")


def example_gradients(weights, batch):
    images, labels = batch["image"], batch["label"]
    x = (images / 128 - 1).mean((1, 2))
    exponentials = np.exp(x @ weights[NAMES[0]] + weights[NAMES[1]])
    error = exponentials / exponentials.sum(1, keepdims=True) - np.eye(10)[labels]
    return {NAMES[0]: x[:, :, None] * error[:, None], NAMES[1]: error}


def loss_gradients(weights, batch, decay=0.1):
    mean = {name: each.mean(0) for name, each in example_gradients(weights, batch).items()}
    return mean | {NAMES[0]: mean[NAMES[0]] + decay * weights[NAMES[0]]}


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "nesterov", "adam", "adamw"])
def test_optimizers_with_a_gradient_scale(optimizer, data_dir):
    """Under this seed no gradient is so near zero that Adam would magnify its rounding."""
    steps = Steps(3, data_dir=data_dir, optimizer=optimizer, gradient_scale=2.5, learning_rate=0.05, seed=3, **LINEAR)
    weights = {name: steps.before[name].astype(np.float64) for name in NAMES}
    first, second = dict.fromkeys(NAMES, 0), dict.fromkeys(NAMES, 0)
    for t in (1, 2, 3):
        for name, gradient in loss_gradients(weights, steps.batches(t - 1), 0.1 * (optimizer != "adamw")).items():
            move = gradient = 2.5 * gradient
            if optimizer.startswith("adam"):
                first[name] = 0.9 * first[name] + 0.1 * gradient
                second[name] = 0.999 * second[name] + 0.001 * gradient**2
                move = first[name] / (1 - 0.9**t) / (np.sqrt(second[name] / (1 - 0.999**t)) + 1e-8)
                move += 0.1 * weights[name] * (optimizer == "adamw" and name == NAMES[0])
            elif optimizer != "sgd":
                first[name] = 0.9 * first[name] + gradient
                move = first[name] if optimizer == "momentum" else gradient + 0.9 * first[name]
            weights[name] = weights[name] - 0.05 * move
    assert_same(steps.after, weights, 2e-5)


def test_histograms_hold_the_gradient_before_and_after_scale_and_clip(data_dir):
    steps = Steps(data_dir=data_dir, gradient_scale=3, clip_gradient_norm=0.1, gradient_histograms=True, **LINEAR)
    expected = loss_gradients(steps.before, steps.batches(0))
    norm = np.sqrt(sum(np.sum(gradient**2) for gradient in expected.values()))
    assert 3 * norm > 0.1
    assert_same(steps.outputs[0].details, {f"{name}_ORG": gradient for name, gradient in expected.items()})
    assert_same(steps.outputs[0].details, {f"{name}_MODIFIED": 0.1 * g / norm for name, g in expected.items()})
    assert_same(steps.outputs[0].scalars, {"gradient_norm/ORG": norm, "gradient_norm/MODIFIED": 0.1})


def test_each_example_is_clipped_before_the_average(data_dir):
    steps = Steps(data_dir=data_dir, per_example_clip=1.1, **LINEAR | {"weight_decay": 0})
    each = example_gradients(steps.before, steps.batches(0))
    norms = np.sqrt(np.sum(each[NAMES[0]] ** 2, (1, 2)) + np.sum(each[NAMES[1]] ** 2, 1))
    assert norms.min() < 1.1 < norms.max()
    factors = np.minimum(1, 1.1 / norms) / len(norms)
    assert_same(steps.after, {f"{name}/momentum": np.tensordot(factors, each[name], 1) for name in NAMES})


def test_noise_is_added_once_to_the_sum():
    def momentum(**settings):
        return Steps(model=TINY_PLAIN, per_example_clip=0.5, **settings).after["logits/kernel/momentum"]

    noisy = momentum(noise_multiplier=2, num_gpus=4)
    assert np.std(noisy - momentum()) == pytest.approx(2 * 0.5 / 10, rel=0.1)
    np.testing.assert_allclose(noisy, momentum(noise_multiplier=2), atol=1e-6)


def test_per_example_clipping_refuses_batch_norm(refused, tmp_path):
    assert "couples" in refused("--synthetic", "--num-layers=8", "--per-example-clip=1", f"--job-dir={tmp_path}")


def test_moving_average_of_the_weights():
    one, two = (Steps(count, moving_average_decay=0.05, **LINEAR).after for count in (1, 2))
    assert_same(two, {f"{name}/average": 0.05 * one[name] + 0.95 * two[name] for name in NAMES})


def test_muon_keeps_the_singular_vectors_and_the_kernels_norm():
    matrix = np.random.default_rng(0).standard_normal((72, 8)).astype(np.float32)
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    np.testing.assert_allclose(
        orthogonalise(tf.constant(matrix / np.linalg.norm(matrix))), left * values @ right, atol=1e-4
    )
    steps = Steps(model=TINY_PLAIN, optimizer="muon", learning_rate=0.1)
    before, after = steps.before["conv2/kernel"], steps.after["conv2/kernel"]
    assert np.linalg.norm(after) == pytest.approx(np.linalg.norm(before), rel=1e-5)
    assert np.linalg.norm(after - before) / np.linalg.norm(before) == pytest.approx(0.1, rel=0.3)


def test_muon_turns_kernels_in_a_batch_as_it_would_each_alone():
    rng, muon = np.random.default_rng(0), Muon(0.6)
    shapes = {"a": (3, 3, 8, 6), "b": (3, 3, 5, 6), "c": (1, 1, 4, 6), "d": (3, 3, 8, 6), "e": (2, 2, 3, 5)}
    weights, gradients = ({n: rng.standard_normal(s, np.float32) for n, s in shapes.items()} for _ in range(2))
    step = Step(tf.constant(0, tf.int64), tf.constant(0.1), {"b": 3})
    moves, _ = muon.update(*tf.nest.map_structure(tf.constant, (gradients, muon.init(weights), weights)), step)
    for name, weight in weights.items():
        matrix = gradients[name].reshape(-1, weight.shape[-1]).astype(np.float64)
        left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        norm, turn = np.linalg.norm(weight), (left * values @ right).reshape(weight.shape)
        moved = weight - turn * float(step.rate(name)) * norm / len(values) ** 0.5
        np.testing.assert_allclose(weight - moves[name], moved * norm / np.linalg.norm(moved), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, {0: 0.1, 819: 0.1, 820: 0.01, 1230: 0.001, 3000: 0.0002}),
        ({"recipe": "paper"}, {31999: 0.1, 32000: 0.01, 48000: 0.001}),
        ({"model": "resnet_theta"}, {9: 0.01, 10: 0.1, 820: 0.01, 1640: 0.0002}),
        ({"model": "mnist_convnet"}, {99: 1e-3, 100: 3e-4, 250: 9e-5}),
        ({"hparams": "base_learning_rate=0.5,decay_steps=7,decay_rate=0.5"}, {6: 0.5, 7: 0.25, 14: 0.125}),
        ({"lr_schedule": "cosine", "warmup_steps": 20}, {0: 0.005, 19: 0.1, 60: 0.05, 100: 0}),
        ({"lr_schedule": "one_cycle", "lr_reference_batch": 64}, {0: 0.008, 25: 0.2, 70: 0.08, 100: 0}),
    ],
    ids=str,
)
def test_schedules(settings, rates):
    config = make_config(**settings)
    actual = {step: float(schedules.LearningRate(config, 100, 10, 128)(step)) for step in rates}
    assert actual == pytest.approx(rates, abs=1e-8)


def test_weight_decay_has_its_own_staircase():
    config = make_config(model="resnet_scalenorm")
    assert [float(schedules.weight_decay(config, step)) for step in (479_999, 480_000)] == pytest.approx([2e-4, 4e-5])


def test_label_smoothing_spreads_its_share_over_all_classes(data_dir):
    steps = Steps(data_dir=data_dir, label_smoothing=0.3, **LINEAR | {"weight_decay": 0})
    batch = steps.batches(0)
    logits = (batch["image"] / 128 - 1).mean((1, 2)) @ steps.before[NAMES[0]] + steps.before[NAMES[1]]
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    targets = np.where(np.eye(10, dtype=bool)[batch["label"]], 0.73, 0.03)
    assert_same(steps.outputs[0].scalars, {"loss": -np.sum(targets * np.log(probabilities), 1).mean()})
    assert_same(steps.after, {"logits/bias/momentum": (probabilities - targets).mean(0)})


def test_the_loss_includes_the_weight_decays_penalty(data_dir):
    steps = Steps(data_dir=data_dir, **LINEAR)
    scalars, penalty = steps.outputs[0].scalars, 0.1 / 2 * np.sum(steps.before[NAMES[0]] ** 2)
    assert_same(scalars, {"weight_decay": penalty, "loss": scalars["cross_entropy"] + penalty})


@pytest.mark.parametrize("optimizer", with_slow(["adamw", "muon"], sorted(OPTIMIZERS.keys() - {"adamw", "muon"})))
def test_the_whole_update_compiles_and_changes_nothing_itself(optimizer):
    """With every transform and every extension that runs within it."""
    settings = {"model": SMOOTH_PLAIN, "optimizer": optimizer, "precision": "mixed", "gradient_scale": 2}
    settings |= {"clip_gradient_norm": 1, "moving_average_decay": 0.5, "pruning_hparams": "name=p"}
    steps = Steps(0, **settings)
    update, state, rng = steps.plan.update, tf.nest.map_structure(tf.constant, steps.before), np.random.default_rng(0)
    gradients = {name: rng.standard_normal(spec.shape, np.float32) for name, spec in steps.plan.model.weights.items()}

    def whole(state, gradients):
        step = steps.plan.rates.step(state["global_step"])
        return update.apply(state, update.prepare(state, gradients, step).gradients, {}, step).changes

    compiled = tf.function(whole, autograph=False, jit_compile=True)
    graph = compiled.get_concrete_function(state, gradients).graph
    assert not [op.type for op in graph.get_operations() if op.op_def.is_stateful or "If" in op.type]
    eagerly = whole(state, tf.nest.map_structure(tf.constant, gradients))
    assert_same(compiled(state, gradients), eagerly)
    assert np.abs(eagerly["conv1/kernel"] - state["conv1/kernel"]).max() > 1e-4


def test_a_large_weight_is_updated_alike_with_and_without_xla():
    settings = {"model": "tests.networks:Wide", "optimizer": "nesterov", "moving_average_decay": 0.5, "num_gpus": 2}
    compiled, plain = Steps(3, **settings), Steps(3, xla=False, **settings)
    assert [steps.plan.devices.compiles_update(3072 * 200) for steps in (compiled, plain)] == [True, False]
    assert_same_update(compiled.after, plain.after, plain.before, SMOOTH)
