"""Our Hub models' features against timm's and transformers', at their own size and at another.

    python -m benchmarks.backbone_check --photos A.jpg B.jpg --models facebook/dinov2-small timm/resnet50.a1_in1k
    python -m benchmarks.backbone_check --photos A.jpg B.jpg --random tf_efficientnet_b3 convnext_tiny

--random takes timm's architectures, and gives them random weights. It needs `pip install timm transformers`.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from safetensors.torch import save_file

import cifar10_estimator as ce
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.photos import images
from cifar10_estimator.jobs.warm_start import warm_start
from cifar10_estimator.models.contract import initial_weights
from cifar10_estimator.models.loading import create_model
from cifar10_estimator.models.plain import PlainModel
from cifar10_estimator.tasks.single_label import SingleLabel

TOLERANCE, OTHER_SIZE, NAMES = 1e-4, 150, ("a", "b")


def with_random_weights(architecture: str, folder: Path, photos: list[Path]) -> str:
    model = timm.create_model(architecture)
    state = {
        name: value + 0.1 * torch.rand_like(value) * (value.std() if value.ndim > 1 else 1) if value.ndim else value
        for name, value in model.state_dict().items()
    }
    model.load_state_dict(state)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():  # gives batch norm statistics that fit the photos
        for layer in model.modules():
            layer.momentum = 1
        model.train()(torch.stack([prepare(images.decode(photo, 3)) for photo in photos]))
    save_file(model.state_dict(), folder / "model.safetensors")
    own = {key: model.pretrained_cfg[key] for key in ("input_size", "interpolation", "crop_pct", "mean", "std")}
    (folder / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": own}))
    return str(folder)


def in_timm(source: str, pixels: np.ndarray) -> torch.Tensor:
    name = source.replace("hf://", "hf-hub:") if source.startswith("hf://") else f"local-dir:{source}"
    model = timm.create_model(name, pretrained=True)
    if hasattr(model, "pos_embed"):
        model.set_input_size(pixels.shape[1:3])
    inputs = torch.tensor((pixels / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"])
    model = model.double().eval()
    return model.forward_head(model.forward_features(inputs.permute(0, 3, 1, 2)), pre_logits=True)


def in_transformers(source: str, pixels: np.ndarray) -> torch.Tensor:
    """What its classifier takes."""
    name, taken = source.removeprefix("hf://"), []
    model = transformers.AutoModelForImageClassification.from_pretrained(name).double().eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    inputs = processor(list(pixels), do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
    model.classifier.register_forward_pre_hook(lambda _, given: taken.append(given[0].flatten(1)))
    model(inputs.double(), **({"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}))
    return taken[0]


def difference(source: str, photos: list[Path], **settings: int) -> float:
    config = ce.make_config(model=source, **settings)
    data = DataSpec(
        (config.image_size, config.image_size, 3), NAMES, config.pretrained.crop_fraction, config.interpolation
    )
    pixels = np.stack([images.load(photo, data) for photo in photos])
    model = create_model(config, data.shape, SingleLabel(NAMES, config))
    weights = initial_weights(model, 0, list)
    ours = PlainModel(model)(weights | warm_start(model, config, NAMES, weights), {"image": pixels})["embeddings"]
    with torch.no_grad():
        theirs = (in_timm if config.pretrained.library == "timm" else in_transformers)(source, pixels).numpy()
    largest = np.abs(ours - theirs).max()
    print(
        f"{config.pretrained.architecture:<32} {config.image_size:>4} pixels: {theirs.shape[1]:>5} features up to "
        f"{np.abs(theirs).max():<6.3g} differ by {largest:.1e}",
        flush=True,
    )
    # A network with random weights may amplify both its features and their rounding.
    return largest if source.startswith("hf://") else largest / max(1, np.abs(theirs).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", nargs="+", type=Path, required=True)
    parser.add_argument("--models", nargs="*", default=[])
    parser.add_argument("--random", nargs="*", default=[])
    flags, differences = parser.parse_args(), []
    for name in (*flags.models, *flags.random):
        with tempfile.TemporaryDirectory() as folder:
            source = f"hf://{name}" if name in flags.models else with_random_weights(name, Path(folder), flags.photos)
            differences += [difference(source, flags.photos), difference(source, flags.photos, image_size=OTHER_SIZE)]
    sys.exit(int(not max(differences) <= TOLERANCE))


if __name__ == "__main__":
    main()
