"""Our pretrained ResNets against timm's: python -m benchmarks.resnet_check PHOTO PHOTO...

Needs `pip install timm '.[pretrained]'`. Ours is measured as a user gets it: a job at a rate of zero, and its export.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from cifar10_estimator.data.photos import images

TOLERANCE = 1e-4


def difference(depth: int, pixels: np.ndarray) -> float:
    model = timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True).eval()
    inputs = (pixels / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    with torch.no_grad():
        theirs = model(torch.tensor(inputs, dtype=torch.float32).permute(0, 3, 1, 2)).numpy()
    with tempfile.TemporaryDirectory() as job:
        unchanging = {"learning_rate": 0, "batch_norm_decay": 1, "train_steps": 1, "train_batch_size": 2}
        result = ce.train(
            ce.make_config(recipe="finetune", model=f"resnet{depth}", synthetic=True, job_dir=job, **unchanging)
        )
        exported = tf.saved_model.load(result["export_dir"])
        ours = exported.signatures["serving_default"](image=tf.constant(pixels))["logits"].numpy()
    largest = np.abs(ours - theirs).max()
    print(
        f"resnet{depth}: logits up to {np.abs(theirs).max():.3g}; ours differ by {largest:.1e}. "
        f"Classes {ours.argmax(1).tolist()}, timm's {theirs.argmax(1).tolist()}."
    )
    return largest


if __name__ == "__main__":
    photos = np.stack([images.load(Path(path), (224, 224, 3), 0.875) for path in sys.argv[1:]])
    sys.exit(int(max(difference(depth, photos) for depth in (18, 50)) > TOLERANCE))
