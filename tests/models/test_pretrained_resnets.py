"""The pretrained ResNets' arithmetic, against logits that timm computed."""

import json
from pathlib import Path

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.towers.devices import choose_devices
from cifar10_estimator.towers.inference import Predictor
from tests.helpers import logits_of, model_named, with_slow
from tests.models.timm_logits import CLASSES, IMAGES, seeded

GOLDEN = json.loads(Path(__file__).with_name("timm_logits.json").read_text())
TO_TORCH_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}


@pytest.mark.parametrize("name", with_slow(["resnet18"], ["resnet34", "resnet50"]))
def test_pytorchs_weights_give_timms_logits_in_plain_tensorflow_and_on_our_kernels(name, tmp_path):
    settings, file = {"model": name, "synthetic": True, "image_size": IMAGES.shape[1]}, tmp_path / "model.safetensors"
    blank = model_named(name, IMAGES.shape[1:], 1000)
    shapes = {theirs: blank.weights[ours].shape for ours, theirs in blank.foreign_names().items()}
    stored = {n: seeded(n, [shape[axis] for axis in TO_TORCH_AXES[len(shape)]]) for n, shape in shapes.items()}
    pytest.importorskip("safetensors.numpy").save_file(stored, file)

    network, weights = ce.create_network(ce.make_config(**settings, warm_start_from=file))
    on_towers = Predictor(model_of(network), choose_devices(network.config, warn=False), len(IMAGES))
    for found in (logits_of(network, weights, IMAGES), on_towers(weights, IMAGES)["logits"]):
        np.testing.assert_allclose(found[:, :CLASSES], GOLDEN[name], rtol=0, atol=2e-5 * np.abs(GOLDEN[name]).max())
