"""Our vgg16 against timm's, on timm's public weights: python -m benchmarks.vgg_check (needs timm)"""

import tempfile
from pathlib import Path

import numpy as np
import timm
import torch

from cifar10_estimator import create_network, make_config
from cifar10_estimator.compat import tf
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.base import inference_layers
from cifar10_estimator.training.checkpoints import write_tensors

SLIM_MEANS = np.float32([123.68, 116.78, 103.94])


def main() -> None:
    theirs = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
    deviations = 255 * np.float32(theirs.pretrained_cfg["std"])
    layers = [f"conv{s}/conv{s}_{n + 1}" for s, depth in enumerate((2, 2, 3, 3, 3), 1) for n in range(depth)]
    tensors, slim = iter(value.numpy() for value in theirs.state_dict().values()), {}
    for layer in [*layers, "fc6", "fc7", "fc8"]:
        kernel = next(tensors)
        slim[f"vgg_16/{layer}/weights"] = (kernel if kernel.ndim == 4 else kernel[..., None, None]).transpose(
            2, 3, 1, 0
        )
        slim[f"vgg_16/{layer}/biases"] = next(tensors)
    slim["vgg_16/conv1/conv1_1/weights"] = slim["vgg_16/conv1/conv1_1/weights"] / deviations[:, None]
    with tempfile.TemporaryDirectory() as scratch:
        write_tensors(Path(scratch, "vgg_16.ckpt"), slim)
        ours, weights = create_network(make_config(model="vgg16", synthetic=True, warm_start_from=scratch))
    images = np.random.default_rng(0).integers(0, 256, (2, 14, 14, 3), np.uint8).repeat(16, 1).repeat(16, 2)
    with torch.no_grad():
        expected = theirs(torch.from_numpy((images - SLIM_MEANS) / deviations).permute(0, 3, 1, 2)).numpy()
    actual = ours(inference_layers(ours, tf.nest.map_structure(tf.constant, weights), Backend()), images)
    print(f"largest logit {np.abs(expected).max():.2f}, largest difference {np.abs(actual - expected).max():.1e}")


if __name__ == "__main__":
    main()
