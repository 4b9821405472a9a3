"""Our vgg16 against timm's: python -m benchmarks.vgg_check [--random-weights] PHOTO PHOTO...

Needs `pip install timm`, which downloads its ImageNet weights from Hugging Face. They reach us as users' do, in
a checkpoint with TF-slim's names and shapes. Both models are compared again after pruning.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch

from cifar10_estimator import create_network, make_config, train
from cifar10_estimator.compat import tf
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.photos import images
from cifar10_estimator.jobs.checkpoints import write_tensors
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.models.contract import Context

SLIM_MEANS = np.float32([123.68, 116.78, 103.94])
SLIM_LAYERS = [f"conv{s}/conv{s}_{n + 1}" for s, depth in enumerate((2, 2, 3, 3, 3), 1) for n in range(depth)]
SLIM_LAYERS += ["fc6", "fc7", "fc8"]
SPARSITY = 0.8  # the recipe's
TOLERANCE = 1e-4  # of the largest logit


def weighted_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)]


def slim_variables(model: torch.nn.Module) -> dict[str, np.ndarray]:
    variables = {}
    for name, layer in zip(SLIM_LAYERS, weighted_layers(model), strict=True):
        kernel = layer.weight if layer.weight.ndim == 4 else layer.weight[..., None, None]
        variables[f"vgg_16/{name}/weights"] = kernel.permute(2, 3, 1, 0).numpy()
        variables[f"vgg_16/{name}/biases"] = layer.bias.numpy()
    return variables


def timm_model(random_weights: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    model = timm.create_model("vgg16.tv_in1k", pretrained=not random_weights).eval()
    for layer in weighted_layers(model) if random_weights else ():
        # Large enough that the image, not the biases, still decides the logits after pruning.
        torch.nn.init.normal_(layer.weight, std=(2.5 / layer.weight[0].numel()) ** 0.5)
        torch.nn.init.normal_(layer.bias, std=0.05)
    # Timm divides its input by the deviation. Slim does not, so the first kernel takes it.
    weighted_layers(model)[0].weight /= 255 * torch.tensor(model.pretrained_cfg["std"])[:, None, None]
    return model


def check(what: str, ours: np.ndarray, theirs: np.ndarray) -> bool:
    largest, difference = np.abs(theirs).max(), np.abs(ours - theirs).max()
    print(
        f"{what}: up to {largest:.3g}, and {np.ptp(theirs, 0).max():.3g} apart between photos; ours differ by "
        f"{difference:.1e}. Classes {ours.argmax(1).tolist()}, timm's {theirs.argmax(1).tolist()}."
    )
    return difference < TOLERANCE * largest


def centred(logits: np.ndarray) -> np.ndarray:
    """Probabilities give the logits back only up to a constant."""
    return logits - logits.mean(1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--random-weights", action="store_true", help="Download nothing.")
    flags = parser.parse_args()
    photos = np.stack([images.load(path, DataSpec((224, 224, 3), (), 224 / 256)) for path in flags.photos])
    inputs = torch.from_numpy(photos - SLIM_MEANS).permute(0, 3, 1, 2)
    torch.set_grad_enabled(False)
    theirs = timm_model(flags.random_weights)

    with tempfile.TemporaryDirectory() as scratch:
        write_tensors(Path(scratch, "vgg_16.ckpt"), slim_variables(theirs))
        settings = {"recipe": "prune_vgg16", "synthetic": True, "warm_start_from": f"{scratch}/vgg_16.ckpt"}
        network, weights = create_network(make_config(**settings))
        applied = model_of(network).apply(tf.nest.map_structure(tf.constant, weights), {"image": photos}, Context())
        agree = check("Dense logits", applied.outputs["logits"].numpy(), theirs(inputs).numpy())

        # One step at rate zero leaves the weights alone, and ends the schedule.
        settings |= {"job_dir": f"{scratch}/job", "train_steps": 1, "train_batch_size": 2, "learning_rate": 0}
        exported = tf.saved_model.load(train(make_config(**settings))["export_dir"])
        served = exported.signatures["serving_default"](image=tf.constant(photos))["probabilities"].numpy()
    for layer in weighted_layers(theirs):  # not torch.nn.utils.prune, which drops ties
        magnitudes = layer.weight.abs()
        layer.weight *= magnitudes >= magnitudes.flatten().kthvalue(round(SPARSITY * magnitudes.numel()) + 1).values
    agree &= check("Pruned export's logits", centred(np.log(served)), centred(theirs(inputs).numpy()))
    if not agree:
        raise SystemExit(f"The two differ by more than {TOLERANCE} of the largest logit.")


if __name__ == "__main__":
    main()
