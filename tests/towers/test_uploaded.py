"""Inference on images that lie on the towers already."""

import numpy as np

import cifar10_estimator as ce
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.on_device.uploaded import Uploaded
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.models.plain import PlainModel
from cifar10_estimator.towers.devices import choose_devices
from cifar10_estimator.towers.inference import Predictor
from tests.helpers import TINY, from_arrays


def test_two_sessions_get_the_plain_models_logits_and_read_no_image():
    network, weights = ce.create_network(ce.make_config(model=TINY, synthetic=True, num_gpus=2))
    model, devices = model_of(network), choose_devices(network.config, warn=False)
    images = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
    examples, kept, wanted = from_arrays(images, np.zeros(20)), np.arange(1, 20, 2), np.array([19, 3, 7, 1, 11, 5, 9])
    uploaded = Uploaded(kept, images[kept], [devices.host] * 2)
    on_towers = Examples(examples.index.select(wanted), examples.pixels._replace(read=None, uploaded=uploaded))
    expected = PlainModel(model)(weights, {"image": images[wanted]})["logits"]
    for predictor in (Predictor(model, devices, 4), Predictor(model, devices, 4)):
        found = np.concatenate([outputs["logits"] for outputs in predictor.in_batches(weights, on_towers, 4)])
        np.testing.assert_allclose(found, expected, atol=1e-5)
        np.testing.assert_allclose(predictor(weights, images[wanted])["logits"], expected, atol=1e-5)
        predictor.close()
