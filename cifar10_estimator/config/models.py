"""One record for each built-in model: its class, and the defaults that suit it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cifar10_estimator.config.architectures import FAMILIES
from cifar10_estimator.config.pretrained import Pretrained, is_published
from cifar10_estimator.config.recipes import RECIPES
from cifar10_estimator.config.schema import Config
from cifar10_estimator.hub import HUB

_ZOO = "cifar10_estimator.models.zoo"
KERAS_APPLICATION, KERAS_FILE = "keras:", ".keras"  # how --model begins, and how it ends
IMAGENET_MEAN, IMAGENET_DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class ModelRecord:
    network: str  # its class, as module:name
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # By recipe, what this model needs instead of the recipe's own values.
    recipe_overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    batch_per_tower: int | None = None
    has_depth: bool = False  # it takes --num-layers
    drops_blocks: bool = False  # it takes --stochastic-depth
    is_gan: bool = False
    # What --synthetic draws for it.
    image_shape: tuple[int, int, int] = (32, 32, 3)
    classes: int = 10
    examples: int = 1024


def _fast_rate(rate: float) -> dict[str, dict[str, float]]:
    """Networks without normalisation diverge at the fast recipe's own rate."""
    return {"fast": {"learning_rate": rate}}


def _imagenet_resnet(depth: int) -> ModelRecord:
    weights = {"warm_start_from": f"{HUB}timm/resnet{depth}.a1_in1k", "warmup_epochs": None}
    return ModelRecord(
        f"{_ZOO}.imagenet_resnet:ResNet{depth}",
        {"lr_schedule": "cosine", "warmup_epochs": 5, "train_epochs": 90, "weight_decay": 1e-4},
        {"finetune": weights, "probe": weights | {"freeze": "stem|stage"}},
        drops_blocks=True,
        image_shape=(224, 224, 3),
        classes=1000,
        examples=64,
    )


IMAGENET_RESNETS = {f"resnet{depth}": _imagenet_resnet(depth) for depth in (18, 34, 50)}
_UNNORMALISED_RESNET = {
    "lr_boundary_epochs": (1, 82, 123, 164),
    "lr_factors": (0.1, 1, 0.1, 0.01, 0.002),
    "weight_decay_pattern": "kernel$",
    "weight_decay_steps": 480000,
    "weight_decay_rate": 0.2,
}
GAN_DEFAULTS = {
    "optimizer": "adam",
    "learning_rate": 2e-4,
    "momentum": 0.5,
    "lr_schedule": "constant",
    "weight_decay": 0,
    "train_epochs": 10,
    "train_batch_size": 64,
    "batch_norm_decay": 0.9,
    "preprocessing": "none",
}

MODELS = {
    "resnet": ModelRecord(f"{_ZOO}.resnet:ResNet", has_depth=True),
    "resnet_v2": ModelRecord(f"{_ZOO}.resnet:ResNetV2", has_depth=True),
    **IMAGENET_RESNETS,
    "resnet_scalenorm": ModelRecord(
        f"{_ZOO}.biased_resnet:ScaleNormResNet",
        {**_UNNORMALISED_RESNET, "batch_norm_epsilon": 1e-8},
        batch_per_tower=64,
        has_depth=True,
    ),
    "resnet_theta": ModelRecord(
        f"{_ZOO}.biased_resnet:ThetaResNet",
        {
            **_UNNORMALISED_RESNET,
            "activation_summaries": ("mean", "rms", "histogram"),
            "param_histograms": "(theta|ma_mu)$",
        },
        _fast_rate(0.1),
        batch_per_tower=64,
        has_depth=True,
    ),
    "cifarnet": ModelRecord(
        f"{_ZOO}.cifarnet:CifarNet",
        {
            "optimizer": "sgd",
            "lr_schedule": "exponential",
            "decay_epochs": 350,
            "train_steps": 100000,
            "weight_decay": 0.004,
            "weight_decay_pattern": "local[34]/kernel",
            "moving_average_decay": 0.9999,
            "preprocessing": "cifarnet",
        },
        _fast_rate(0.03),
    ),
    "lenet": ModelRecord(
        f"{_ZOO}.lenet:LeNet",
        {
            "learning_rate": 0.01,
            "lr_schedule": "constant",
            "train_epochs": 10,
            "weight_decay": 0,
            "preprocessing": "none",
        },
        _fast_rate(0.05),
        image_shape=(28, 28, 1),
    ),
    "mnist_convnet": ModelRecord(
        f"{_ZOO}.mnist_convnet:MnistConvNet",
        {
            "optimizer": "adam",
            "learning_rate": 1e-3,
            "lr_schedule": "exponential",
            "decay_rate": 0.3,
            "train_epochs": 30,
            "eval_batch_size": 256,
            "weight_decay": 1e-5,
            "weight_decay_pattern": "fc.*/kernel",
            "preprocessing": "none",
        },
        _fast_rate(0.05),
        image_shape=(28, 28, 1),
    ),
    "vgg16": ModelRecord(
        f"{_ZOO}.vgg:Vgg16",
        {
            "learning_rate": 0.01,
            "train_batch_size": 32,
            "eval_batch_size": 32,
            "weight_decay": 5e-4,
            "weight_decay_pattern": "kernel$",
            "preprocessing": "vgg",
        },
        _fast_rate(0.01),
        image_shape=(224, 224, 3),
        classes=1000,
        examples=64,
    ),
    "sprintnet": ModelRecord(f"{_ZOO}.sprintnet:SprintNet"),
    "sprintnet_wide": ModelRecord(f"{_ZOO}.sprintnet:WideSprintNet"),
    "dcgan": ModelRecord(f"{_ZOO}.dcgan:Dcgan", GAN_DEFAULTS, is_gan=True),
}


# The usual rate of 0.1 would wipe out pretrained weights.
_APPLICATION_DEFAULTS = {
    "optimizer": "adam",
    "learning_rate": 1e-4,
    "lr_schedule": "cosine",
    "train_epochs": 10,
    "weight_decay": 0,
}


_DINOV2_RATE = 3e-5  # it forgets more at another ViT's than it learns


def pretrained_record(pretrained: Pretrained) -> ModelRecord:
    family = FAMILIES[pretrained.family]
    rate = _DINOV2_RATE if "dinov2" in pretrained.architecture else family.learning_rate
    rates = {"learning_rate": rate, "layer_decay": family.layer_decay}
    defaults = {
        **RECIPES["finetune"],
        **rates,
        "train_epochs": 5,
        "weight_decay": 0.05,
        "weight_decay_pattern": "kernel$",
        "clip_gradient_norm": 1,
        "calibrate": True,
        "shrink_photos": True,
        "warm_start_from": pretrained.weights,
        "image_size": pretrained.size,
        "interpolation": pretrained.interpolation,
        "batch_norm_epsilon": 1e-3 if pretrained.layout.get("from_tensorflow") else 1e-5,
    }
    overrides: dict[str, Any] = {"finetune": rates, "probe": {"freeze": "backbone"}}
    return ModelRecord(f"{_ZOO}.{family.network}", defaults, overrides, drops_blocks=True)


def names_code(config: Config) -> bool:
    """Whether its model is one of the user's own, which has to be imported."""
    is_keras = config.model.startswith(KERAS_APPLICATION) or config.model.endswith(KERAS_FILE)
    return not (config.model in MODELS or config.pretrained or is_keras)


def model_record(name: str, gan: bool = False) -> ModelRecord:
    """A built-in model's record, or a plain one for any other."""
    if name.startswith(KERAS_APPLICATION):
        return ModelRecord(name, _APPLICATION_DEFAULTS, image_shape=(224, 224, 3), examples=64)
    if name.endswith(KERAS_FILE):
        return ModelRecord(name, {"learning_rate": 1e-3})
    if name not in MODELS and is_published(name):  # its settings are in its `pretrained_record`
        return ModelRecord(name, examples=64)
    return MODELS.get(name) or ModelRecord(name, GAN_DEFAULTS if gan else {}, is_gan=gan)
