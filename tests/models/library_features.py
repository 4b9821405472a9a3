"""Prints library_features.json: timm's and transformers' own features, for weights and images that anyone can make.

    python -m tests.models.library_features > tests/models/library_features.json

Only that needs the two libraries. The tests import the configurations from here.
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np

from tests.models.timm_logits import IMAGES, seeded

KEPT = 6  # of each image's features, spread over all
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.3, 0.25, 0.2]
PROCESSOR = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 40},
    "crop_size": {"height": 32, "width": 32},
    "do_center_crop": True,
    "resample": 3,
    "image_mean": MEAN,
    "image_std": DEVIATION,
}


def _timm(architecture):
    pixels = {"input_size": [3, 64, 64], "interpolation": "bicubic", "crop_pct": 0.9, "mean": MEAN, "std": DEVIATION}
    return {"architecture": architecture, "pretrained_cfg": pixels}


_VIT = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 3, "patch_size": 8, "layer_norm_eps": 1e-3}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 2]}
CONFIGS = {
    "vit": {"model_type": "vit", **_VIT, "image_size": 32, "intermediate_size": 40},
    "dinov2": {"model_type": "dinov2", **_VIT, "image_size": 104, "mlp_ratio": 2},
    "registers": {"model_type": "dinov2_with_registers", **_VIT, "image_size": 104, "mlp_ratio": 2}
    | {"num_register_tokens": 4},
    "convnext": {"model_type": "convnext", **_STAGES, "num_stages": 2, "layer_norm_eps": 1e-2},
    "resnet": {"model_type": "resnet", **_STAGES, "embedding_size": 8, "layer_type": "bottleneck"},
    "basic_resnet": {"model_type": "resnet", **_STAGES, "embedding_size": 8, "layer_type": "basic"},
    **{
        name: _timm(name)
        for name in (
            "vit_tiny_patch16_224",
            "deit3_small_patch16_224",
            "vit_small_patch14_reg4_dinov2",
            "convnext_atto",
            "efficientnet_b0",
            "tf_efficientnet_b2",
            "tf_efficientnetv2_s",
            "mobilenetv3_large_100",
            "tf_mobilenetv3_small_075",
            "mobilenetv3_small_050",
            "resnet26",
            "wide_resnet50_2",
        )
    },
}


def some_of(features):
    return features[:, np.linspace(0, features.shape[1] - 1, KEPT).astype(int)]


def _in_timm(config, inputs, folder):
    import timm
    from safetensors.torch import save_file

    model = timm.create_model(config["architecture"], num_classes=2)
    save_file(stored := _seeded(model.state_dict()), folder / "model.safetensors")
    model.load_state_dict(model.state_dict() | stored)
    if hasattr(model, "pos_embed"):
        model.set_input_size(IMAGES.shape[1:3])
    return model.double().eval().forward_head(model.forward_features(inputs), pre_logits=True)


def _in_transformers(config, inputs, folder):
    import transformers
    from safetensors.torch import load_file, save_file

    model = transformers.AutoModelForImageClassification.from_config(transformers.AutoConfig.for_model(**config))
    model.save_pretrained(folder)  # under the names that its files have, which are not those in memory
    save_file(_seeded(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    model, taken = transformers.AutoModelForImageClassification.from_pretrained(folder).double().eval(), []
    model.classifier.register_forward_pre_hook(lambda _, given: taken.append(given[0].flatten(1)))
    model(inputs, **({"interpolate_pos_encoding": True} if config["model_type"] == "vit" else {}))
    return taken[0]


def _seeded(state):
    import torch

    return {name: torch.tensor(seeded(name, each.shape)) for name, each in state.items() if each.ndim}


def golden(config):
    """A ViT's stored weights are cut otherwise than ours, so their shapes are kept too, with * for a block's number."""
    import torch
    from safetensors.torch import load_file

    inputs = torch.tensor((IMAGES / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        features = (_in_timm if "architecture" in config else _in_transformers)(config, inputs, Path(folder)).numpy()
        shapes = {
            re.sub(r"\.\d+\.", ".*.", n): list(x.shape) for n, x in load_file(f"{folder}/model.safetensors").items()
        }
    rounded = [[float(f"{each:.7g}") for each in row] for row in some_of(features)]
    return {"features": rounded} | ({"shapes": shapes} if any("cls_token" in name for name in shapes) else {})


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(golden(config))}" for name, config in CONFIGS.items())
    print("{\n" + ",\n".join(rows) + "\n}")
