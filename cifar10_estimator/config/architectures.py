"""The published architectures that we can build: from a configuration to a family of ours, and its layout.

Jobs store the layout. So a family must go on taking every layout that is made here.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Layout = dict[str, Any]  # as JSON holds it


class Lacking(Exception):
    """Says what the configuration asks for."""


class Family(NamedTuple):
    network: str  # its class in the zoo, as module:name
    learning_rate: float  # for fine-tuning
    layer_decay: float
    is_mostly_products: bool = False  # of matrices, which a CPU with bfloat16 makes several times faster
    has_fixed_ranges: bool = False  # no few activations are so large that one int8 range would lose the others


FAMILIES = {
    "vit": Family("vit:Vit", 2e-4, 0.85, is_mostly_products=True),
    "convnext": Family("convnext:ConvNeXt", 5e-4, 0.9, is_mostly_products=True),
    "efficientnet": Family("efficientnet:EfficientNet", 1e-3, 1.0),
    "resnet": Family("imagenet_resnet:PretrainedResNet", 1e-3, 1.0, has_fixed_ranges=True),
}

_VIT_SIZES = {"tiny": (192, 12, 3), "small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}
_CONVNEXT_SIZES = {  # the first stage's width, and each stage's blocks
    "atto": (40, [2, 2, 6, 2]),
    "femto": (48, [2, 2, 6, 2]),
    "pico": (64, [2, 2, 6, 2]),
    "nano": (80, [2, 2, 8, 2]),
    "tiny": (96, [3, 3, 9, 3]),
    "small": (96, [3, 3, 27, 3]),
    "base": (128, [3, 3, 27, 3]),
    "large": (192, [3, 3, 27, 3]),
}
_EFFICIENTNET_FACTORS = [(1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2, 3.1)]
_RESNET_BLOCKS = {
    "18": [2, 2, 2, 2],
    "26": [2, 2, 2, 2],
    "34": [3, 4, 6, 3],
    "50": [3, 4, 6, 3],
    "101": [3, 4, 23, 3],
    "152": [3, 8, 36, 3],
}
_HARMLESS_ARGUMENTS = re.compile(r"num_classes|img_size|dynamic_img_size|\w*drop_\w*rate")

TIMM_NAMES = (
    "vit_SIZE_patch16_224 and its like, deit_*, deit3_*, vit_SIZE_patch14[_reg4]_dinov2, convnext_atto to "
    "convnext_large, [tf_]efficientnet_b0 to b7, tf_efficientnetv2_s, [tf_]mobilenetv3_large_* and small_*, resnet18 "
    "to resnet152, wide_resnet50_2 and 101_2"
)


def _timm_vit(kind: str, size: str, patch: str, variant: str) -> Layout:
    width, depth, heads = _VIT_SIZES[size]
    return {
        "patch": int(patch),
        "width": width,
        "depth": depth,
        "heads": heads,
        "hidden": 4 * width,
        "epsilon": 1e-6,
        "registers": 4 if "reg4" in variant else 0,
        "layer_scale": kind == "deit3" or "dinov2" in variant,
        "joins_mean": False,
        "antialias": True,
    }


def _timm_convnext(size: str) -> Layout:
    width, blocks = _CONVNEXT_SIZES[size]
    return {"widths": [width * 2**stage for stage in range(4)], "blocks": blocks, "last_epsilon": 1e-6}


def _mobile(stages: str, width: float, depth: float, from_tensorflow: str) -> Layout:
    return {"stages": stages, "width_factor": width, "depth_factor": depth, "from_tensorflow": bool(from_tensorflow)}


def _timm_resnet(depth: str, narrowing: int) -> Layout:
    first = 256 if narrowing else 64
    widths = [first * 2**stage for stage in range(4)]
    return {"stem": 64, "widths": widths, "blocks": _RESNET_BLOCKS[depth], "narrowing": narrowing}


def of_timm(name: str, arguments: Mapping[str, Any]) -> tuple[str, Layout]:
    if changing := [key for key in arguments if not _HARMLESS_ARGUMENTS.fullmatch(key)]:
        raise Lacking(f"{name} with its own {changing[0]}")

    def parts(pattern: str) -> tuple[str, ...]:
        return found.groups("") if (found := re.fullmatch(pattern, name)) else ()

    if found := parts(rf"(vit|deit3?)_({'|'.join(_VIT_SIZES)})_patch(\d+)_(224|384|(?:reg4_)?dinov2)"):
        return "vit", _timm_vit(*found)
    if found := parts(rf"convnext_({'|'.join(_CONVNEXT_SIZES)})"):
        return "convnext", _timm_convnext(*found)
    if found := parts(r"(tf_)?efficientnet_b([0-7])"):
        return "efficientnet", _mobile("efficientnet", *_EFFICIENTNET_FACTORS[int(found[1])], found[0])
    if found := parts(r"(tf_)(efficientnetv2_s)"):
        return "efficientnet", _mobile(found[1], 1, 1, found[0])
    if found := parts(r"(tf_)?(mobilenetv3_(?:large|small))_(050|075|100)"):
        return "efficientnet", _mobile(found[1], int(found[2]) / 100, 1, found[0])
    if found := parts(rf"resnet({'|'.join(_RESNET_BLOCKS)})"):
        return "resnet", _timm_resnet(found[0], 0 if found[0] in ("18", "34") else 4)
    if found := parts(r"wide_resnet(50|101)_2"):
        return "resnet", _timm_resnet(found[0], 2)
    raise Lacking(name)


def _transformers_vit(config: Mapping[str, Any]) -> Layout:
    is_dinov2, width = config["model_type"] != "vit", config["hidden_size"]
    has_registers = config["model_type"] == "dinov2_with_registers"
    return {
        "patch": config["patch_size"],
        "width": width,
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "hidden": int(width * config["mlp_ratio"]) if is_dinov2 else config["intermediate_size"],
        "epsilon": config["layer_norm_eps"],
        "registers": config["num_register_tokens"] if has_registers else 0,
        "layer_scale": is_dinov2,
        "joins_mean": is_dinov2,
        "antialias": has_registers,
    }


def _transformers_convnext(config: Mapping[str, Any]) -> Layout:
    return {"widths": config["hidden_sizes"], "blocks": config["depths"], "last_epsilon": config["layer_norm_eps"]}


def _transformers_resnet(config: Mapping[str, Any]) -> Layout:
    return {
        "stem": config["embedding_size"],
        "widths": config["hidden_sizes"],
        "blocks": config["depths"],
        "narrowing": 4 if config["layer_type"] == "bottleneck" else 0,
    }


# By model_type: the family, its layout, and the options of which we have only one value.
_VIT = "vit", _transformers_vit, {"hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False}
_PLAIN_RESNET = {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False}
TRANSFORMERS_TYPES = {
    "vit": _VIT,
    "dinov2": _VIT,
    "dinov2_with_registers": _VIT,
    "convnext": ("convnext", _transformers_convnext, {"hidden_act": "gelu", "patch_size": 4}),
    "resnet": ("resnet", _transformers_resnet, _PLAIN_RESNET),
}


def of_transformers(config: Mapping[str, Any]) -> tuple[str, Layout]:
    if (name := config["model_type"]) not in TRANSFORMERS_TYPES:
        raise Lacking(name)
    family, layout_of, fixed = TRANSFORMERS_TYPES[name]
    for key, value in {**fixed, "num_channels": 3}.items():  # type: ignore[dict-item]
        if config.get(key, value) != value:
            raise Lacking(f"{name} with {key}={config[key]}")
    layout = layout_of(config)
    for key, value in layout.items():
        if "epsilon" in key:
            is_sound = isinstance(value, float) and 0 < value < 1
        else:
            counts = value if isinstance(value, list) else [value]
            is_sound = all(isinstance(each, int) and each >= 0 for each in counts)
        if not is_sound:
            raise ValueError(f"it gives the {key} as {value!r}")
    return family, layout
