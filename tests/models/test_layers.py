"""The layers against NumPy, in both data formats, and the faults of a network that are caught at the start."""

import functools
import math
import os
import subprocess

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from cifar10_estimator.exports import onnx
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.contract import Context
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.recorder import Recorder
from cifar10_estimator.towers.devices import choose_devices
from cifar10_estimator.training.plan import make_plan
from tests.helpers import MAIN, ROOT, SMOOTH, Steps, assert_same, command, infer, latest
from tests.models.kernel_checks import in_graph, with_gradients

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 7, 6, 4), np.float32) - 1


def random(*shape):
    return RNG.standard_normal(shape, np.float32)


def windows(size, stride, padding, value=0.0):
    padded = np.pad(X, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)], constant_values=value)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def grouped(kernel, groups, stride):
    parts = zip(np.split(windows(3, stride, 1), groups, 3), np.split(kernel, groups, 3))
    return np.concatenate([np.einsum("nhwcij,ijck->nhwk", *part) for part in parts], 3)


HALVES, SINGLES, MATRIX, GAMMA, BETA = random(3, 3, 2, 6), random(3, 3, 1, 8), random(4, 5), random(4), random(4)
NORMALISED = (X - X.mean(3, keepdims=True)) / np.sqrt(X.var(3, keepdims=True) + 1e-6)
CASES = {
    "grouped": (lambda net, x: net.grouped_conv("a", x, 6, 2, stride=2), {"a/kernel": HALVES}, grouped(HALVES, 2, 2)),
    "depthwise": (
        lambda net, x: net.depthwise_conv("a", x, multiplier=2),
        {"a/kernel": SINGLES},
        grouped(SINGLES, 4, 1),
    ),
    "strided depthwise": (
        lambda net, x: net.depthwise_conv("a", x, 3, 2, multiplier=2),
        {"a/kernel": SINGLES},
        grouped(SINGLES, 4, 2),
    ),
    "dense": (lambda net, x: net.dense("a", x, 5, bias=False), {"a/kernel": MATRIX}, X @ MATRIX),
    "tokens": (
        lambda net, x: net.dense("a", net.layer_norm("b", tf.reshape(net.to_channels_last(x), [2, 42, 4])), 5),
        {"a/kernel": MATRIX, "a/bias": MATRIX[0], "b/gamma": GAMMA, "b/beta": BETA},
        (NORMALISED * GAMMA + BETA).reshape(2, 42, 4) @ MATRIX + MATRIX[0],
    ),
    "layer norm": (
        lambda net, x: net.layer_norm("a", x),
        {"a/gamma": GAMMA, "a/beta": BETA},
        NORMALISED * GAMMA + BETA,
    ),
    "gelu": (lambda net, x: net.gelu(x), {}, X * (1 + np.vectorize(math.erf)(X / math.sqrt(2))) / 2),
    "silu": (lambda net, x: net.silu(x), {}, X / (1 + np.exp(-X))),
    "max pool": (lambda net, x: net.max_pool(x, 3, 2, padding=1), {}, windows(3, 2, 1, -np.inf).max((4, 5))),
    "unpadded max pool": (lambda net, x: net.max_pool(x, padding=0), {}, windows(2, 2, 0).max((4, 5))),
    "average pool": (lambda net, x: net.average_pool(x, 3, 2, padding=1), {}, windows(3, 2, 1).mean((4, 5))),
}


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_layer_matches_numpy(name, first):
    layer, weights, expected = CASES[name]
    net = Layers(Recorder(tf.nest.map_structure(tf.constant, weights)), Context(Backend(first)))
    np.testing.assert_allclose(net.to_channels_last(layer(net, net.from_channels_last(X))), expected, atol=1e-5)


class Modern(ce.Network):
    depthwise = True

    def logits(self, net, x):
        x = net.gelu(net.layer_norm("norm", net.conv("stem", x, 8, 4, 4)))
        x = net.depthwise_conv("depthwise", x, stride=2, bias=True) if self.depthwise else x
        x = net.average_pool(net.silu(net.grouped_conv("grouped", net.dense("mix", x, 8), 8, 2)), 3, 2, padding=1)
        tokens = tf.reshape(net.to_channels_last(x), [-1, math.prod(x.shape[1:]) // 8, 8])
        tokens = net.layer_norm("token_norm", net.dense("tokens", tokens, 6))
        return net.dense("logits", net.global_pool(tokens), self.num_classes)


class Followable(Modern):
    depthwise = False


def test_they_train_alike_as_on_a_gpu():
    as_on_gpus = {"xla": True, "data_format": "channels_first", "num_gpus": 2}
    Steps(model=Modern).assert_reached_by(Steps(model=Modern, **as_on_gpus).after)


def test_they_export_to_onnx():
    runtime = pytest.importorskip("onnxruntime")
    steps, images = Steps(0, model=Modern), RNG.integers(0, 256, (3, 32, 32, 3), np.uint8)
    weights = {name: steps.before[name] for name in steps.plan.model.weights}
    (found,) = runtime.InferenceSession(onnx.convert(steps.plan.model, weights, [])).run(["logits"], {"image": images})
    np.testing.assert_allclose(found, infer(steps.plan.model, weights, images).outputs["logits"], atol=1e-5)


def test_per_example_gradients_follow_them():
    network, weights = ce.create_network(ce.make_config(model=Followable, synthetic=True))
    images, labels = RNG.integers(0, 256, (2, 32, 32, 3), np.uint8), [1, 2]
    found, expected = (
        ce.per_example_gradients(network, weights, images, labels, method=m) for m in ("layerwise", "copies")
    )
    assert_same(found, expected, 1e-4)


class Reshaping(ce.Network):
    def logits(self, net, x):
        return net.dense("logits", tf.reshape(net.average_pool(x, 8, 8), [-1, 48]), self.num_classes)


class Averaging(ce.Network):
    def logits(self, net, x):
        return net.dense("logits", tf.reduce_mean(x, [1, 2]), self.num_classes)


@pytest.mark.parametrize(("network", "fault"), [(Reshaping, "other logits"), (Averaging, "test_layers.py")])
def test_a_network_for_one_data_format_is_caught_and_keeps_that_format(network, fault, refused, tmp_path, capsys):
    flags = ["--synthetic", f"--model={__name__}:{network.__name__}", f"--job-dir={tmp_path}", "--train-steps=1"]
    assert fault in refused(*flags, "--data-format=channels_first")
    config = ce.make_config(synthetic=True, model=network)
    assert not make_plan(config, choose_devices(config, gpus_found=1)).devices.backend.channels_first
    if network is Reshaping:
        command(*flags)
        assert "works only with its channels last" in capsys.readouterr().err


def test_a_network_for_both_gets_no_warning():
    assert make_plan(ce.make_config(synthetic=True, model=Modern)).model.warnings == []


class WithKeras(ce.Network):
    def logits(self, net, x):
        from cifar10_estimator.compat.keras import keras

        return keras.layers.Dense(self.num_classes)(net.dense("ours", net.global_pool(x), 4))


def test_keras_layers_in_a_network_get_one_line(refused, tmp_path):
    assert "uses Keras layers" in refused("--synthetic", f"--model={__name__}:WithKeras", f"--job-dir={tmp_path}")


class Detached(ce.Network):
    def logits(self, net, x):
        net.conv("unused", x, 4)
        return net.dense("logits", tf.stop_gradient(net.global_pool(net.conv("detached", x, 4))), self.num_classes)


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
def test_a_weight_without_a_gradient_is_not_decayed(optimizer):
    steps = Steps(model=Detached, weight_decay=0.5, optimizer=optimizer, learning_rate=0.1)
    assert_same(steps.after, {name: steps.before[name] for name in ("unused/kernel", "detached/kernel")}, 0)
    free = Steps(model=Detached, weight_decay=0, optimizer=optimizer, learning_rate=0.1)
    np.testing.assert_allclose(
        free.after["logits/kernel"] - steps.after["logits/kernel"], 0.05 * free.before["logits/kernel"], atol=1e-6
    )


@pytest.mark.parametrize("cpu_kernels", [True, False])
def test_freezing_stops_gradients_decay_statistics_and_the_backward_work(cpu_kernels):
    steps = Steps(2, model=SMOOTH, freeze="(conv|norm)[12]", num_gpus=2, weight_decay=0.1, cpu_kernels=cpu_kernels)
    unmoved = {name for name in steps.plan.model.weights if np.array_equal(steps.before[name], steps.after[name])}
    assert {name.partition("/")[0] for name in unmoved} == {"conv1", "conv2", "norm1", "norm2"} and len(unmoved) == 10
    assert "conv1/kernel/momentum" not in steps.after
    nodes = [node for function in steps.graph.as_graph_def().library.function for node in function.node_def]
    ours = [node for node in nodes if node.op == "ImageLayerGrad" and node.attr["n_kernel"].i]
    assert len(ours) + steps.op_types.count("Conv2DBackpropFilter") == 1  # conv3's


def test_frozen_batch_norm_uses_its_stored_statistics(data_dir):
    steps = Steps(model="resnet", freeze="moving_mean", data_dir=data_dir, weight_decay=0)
    network, _ = ce.create_network(steps.plan.config)
    batch = steps.batches(0)
    each = ce.per_example_gradients(network, steps.before, batch["image"], batch["label"])
    steps.assert_reached_by(
        {name: steps.before[name] - 0.1 * np.mean(value, 0) for name, value in each.items()}, list(each)
    )


@pytest.mark.parametrize(("pattern", "words"), [("nothing", "matches no variable"), (".", "narrow --freeze")])
def test_a_pattern_that_freezes_nothing_or_all_is_refused(pattern, words, refused, tmp_path):
    assert words in refused("--synthetic", f"--model={SMOOTH}", f"--freeze={pattern}", f"--job-dir={tmp_path}")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tests.networks:Strided", "tests.keras_models.builders:strided"])
@pytest.mark.no_exports
def test_strided_pointwise_convolutions_get_the_right_gradient_from_onednn_with_avx2(model, tmp_path):
    """The reference is TensorFlow without oneDNN."""
    flags = ["--synthetic", f"--model={model}", "--nocpu-kernels", "--seed=1", "--train-steps=1", "--batch-size=4"]
    for name, value in (("ONEDNN_MAX_CPU_ISA", "AVX2"), ("TF_ENABLE_ONEDNN_OPTS", "0")):
        subprocess.run(
            [*MAIN, *flags, f"--job-dir={tmp_path / value}"], cwd=ROOT, env=os.environ | {name: value}, check=True
        )
    assert_same(latest(tmp_path / "AVX2"), latest(tmp_path / "0"))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("run", [with_gradients, in_graph])
def test_a_bias_in_bfloat16_gets_its_whole_gradient_from_many_pixels(run, layout, normal):
    """Our layers and Keras's both add their biases by this op."""
    dy = tf.cast(normal(32, 14, 14, 14) + 0.3, tf.bfloat16)
    add = functools.partial(tf.nn.bias_add, data_format=layout)
    dbias = run(add, [tf.zeros_like(dy), tf.zeros(14, tf.bfloat16)], dy)[2]
    exact = np.float64(dy).sum((0, 1, 2) if layout == "NHWC" else (0, 2, 3))
    np.testing.assert_allclose(np.float64(dbias), exact, rtol=2**-7)
