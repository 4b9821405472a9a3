import subprocess
import sys

import numpy as np
import pytest

from cifar10_estimator import Network, create_network, make_config
from cifar10_estimator.compat import tf
from cifar10_estimator.exports import litert
from cifar10_estimator.exports.litert_file import stored_kernels
from cifar10_estimator.models.adapters import model_of
from tests.helpers import command, from_arrays, logits_of


def on_a_device(content, images, folder):
    """The stand-alone runtime refuses some files that TensorFlow's copy takes."""
    (folder / "model.tflite").write_bytes(content)
    np.save(folder / "in.npy", images)
    script = """
import numpy as np
from ai_edge_litert.interpreter import Interpreter
np.save("out.npy", Interpreter("model.tflite").get_signature_runner()(image=np.load("in.npy"))["probabilities"])
"""
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
    return np.load(folder / "out.npy")


def ops_of(content):
    return [op["op_name"] for op in litert.runner(content)._interpreter._get_ops_details()]


@pytest.mark.parametrize(
    ("block", "density", "int8", "filled_in"),
    [(1, 0.05, False, 1), (1, 0.4, False, 2), (4, 0.3, False, 1), (1, 0.05, True, 2), (16, 0.3, True, 1)],
)
def test_sparse_kernels_are_stored_whole_and_multiply_right(block, density, int8, filled_in, tmp_path):
    rng = np.random.default_rng(0)
    network, weights = create_network(make_config(model="lenet", synthetic=True, image_size=8, seed=1))
    weights["conv2/kernel"] *= rng.random((5, 5, 32, 64)) < 0.3
    weights["fc3/kernel"] *= (rng.random((256 // block, 1024)) < density).repeat(block, 0) * 20 / density**0.5
    images = rng.integers(0, 256, (9, 8, 8, 1), np.uint8)
    content = litert.convert(model_of(network), weights, from_arrays(images, np.zeros(9)) if int8 else None)

    logits = logits_of(network, weights, images)
    expected = tf.nn.softmax(logits).numpy()
    assert expected.max() > 0.4
    for served in (litert.runner(content)(image=images)["probabilities"], on_a_device(content, images, tmp_path)):
        np.testing.assert_allclose(served, expected, atol=0.06 if int8 else 1e-5)
    assert ops_of(content).count("DENSIFY") == filled_in
    for stored, layer in zip(stored_kernels(content), ("conv1", "conv2", "fc3", "fc4"), strict=True):
        kernel = weights[f"{layer}/kernel"]
        step = np.abs(kernel).reshape(-1, kernel.shape[-1]).max(0, initial=1e-9) / 127 if int8 else 1
        np.testing.assert_allclose(stored.squeeze(), (kernel / step).squeeze(), atol=0.501 * int8)


@pytest.mark.parametrize(("inputs", "int8"), [(6, False), (18, True)])
def test_a_sparse_kernel_whose_rows_end_within_a_block_multiplies_right(inputs, int8):
    class Narrow(Network):
        def logits(self, net, x):
            return net.head("logits", net.flatten(x)[:, :inputs], self.num_classes)

    rng = np.random.default_rng(0)
    network = Narrow(make_config(synthetic=True), (8, 8, 1), 10)
    kernel = rng.normal(size=(inputs, 10)).astype(np.float32)
    kernel[:, ::2] = 0
    weights = {"logits/kernel": kernel, "logits/bias": np.zeros(10, np.float32)}
    images = rng.integers(0, 256, (9, 8, 8, 1), np.uint8)
    content = litert.convert(model_of(network), weights, from_arrays(images, np.zeros(9)) if int8 else None)
    expected = logits_of(network, weights, images)
    np.testing.assert_allclose(litert.runner(content)(image=images)["logits"], expected, atol=0.1 if int8 else 1e-5)


def test_an_op_that_litert_lacks_is_named(tmp_path, refused):
    command("--synthetic", "--model=tests.networks:Exotic", "--train-steps=1", f"--job-dir={tmp_path}")
    assert "BesselI0e" in refused("export", f"--job-dir={tmp_path}", "--format=tflite")
    assert "is a folder" in refused("export", f"--job-dir={tmp_path}", "--format=tflite", f"--output={tmp_path}")
    assert "--baseline" in refused("export", f"--job-dir={tmp_path}", f"--baseline={tmp_path}/absent")
    assert {path.name for path in (tmp_path / "export").iterdir()} == {"best", "final"}
