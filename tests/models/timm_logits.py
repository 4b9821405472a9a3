"""Prints timm_logits.json: timm's own logits, for weights and images that anyone can make again.

    python -m tests.models.timm_logits > tests/models/timm_logits.json

Only that needs timm. The tests import the weights and the images from here.
"""

import json
import zlib

import numpy as np

DEPTHS, CLASSES = (18, 34, 50), 8  # of the 1,000 logits, so many are kept
# The streams of RandomState are frozen. The sides are even at the pool, where TensorFlow's SAME is not its padding.
IMAGES = np.random.RandomState(0).randint(0, 256, (2, 16, 16, 3)).repeat(5, 1).repeat(5, 2).astype(np.uint8)


def seeded(name, shape):
    """A weight under PyTorch's name, in PyTorch's shape."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        return np.float32(values * (3 / np.prod(shape[1:])) ** 0.5)
    return np.float32(values / 2 + name.endswith(("weight", "running_var")))


def logits(depth):
    import timm
    import torch

    model = timm.create_model(f"resnet{depth}.a1_in1k").eval()
    state = {name: torch.tensor(seeded(name, each.shape)) for name, each in model.state_dict().items() if each.ndim}
    model.load_state_dict(model.state_dict() | state)
    inputs = (IMAGES / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    with torch.no_grad():
        return model.double()(torch.tensor(inputs).permute(0, 3, 1, 2))[:, :CLASSES].numpy().round(6).tolist()


if __name__ == "__main__":
    print(json.dumps({f"resnet{depth}": logits(depth) for depth in DEPTHS}))
