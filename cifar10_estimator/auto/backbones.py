"""The pretrained networks that are tried, and what is known of them beforehand."""

import math
import re
from typing import NamedTuple

from cifar10_estimator.models.contract import Model, layers_of

USUAL_SIZE = 224
_SIZES = USUAL_SIZE, 168, 112, 308
_BYTES_OF_FILE, _BYTES_OF_WEIGHT = 10_000, 700  # of graph and metadata, in a LiteRT file


class Training(NamedTuple):
    """What follows from the way that a network was trained."""

    gain: float  # the share of its probe's loss that fine-tuning takes away
    shrinking: float  # the loss of its probe grows by this power as its images get smaller


_SELF_SUPERVISED, _SUPERVISED, _SMALL = Training(0.1, 0.8), Training(0.25, 1.2), Training(0.4, 1.2)


class Backbone(NamedTuple):
    model: str
    parameters: float = 0  # in millions
    cost: float = 1  # of an image at the usual size on a CPU, against the others'; see benchmarks/auto_costs.py
    loss: float = 1  # of its probe on a typical set of photos, against the others'
    training: Training = _SUPERVISED
    patch: int = 16  # its sizes are multiples of this


# All are under the Apache 2.0 licence. The first two that are small enough are tried first, as nothing but a trial
# tells which way of training suits a set of photos.
BACKBONES = (
    Backbone("hf://facebook/dinov2-with-registers-small", 21.6, 1.3, 1.0, _SELF_SUPERVISED, 14),
    Backbone("hf://timm/vit_small_patch16_224.augreg_in21k_ft_in1k", 21.7, 1.0, 1.1),
    Backbone("hf://facebook/dinov2-with-registers-base", 85.7, 4.7, 0.65, _SELF_SUPERVISED, 14),
    Backbone("hf://google/vit-base-patch16-224", 85.8, 3.4, 0.9),
    Backbone("hf://timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", 5.5, 0.33, 1.9, _SMALL),
    Backbone("hf://timm/convnext_atto.d2_in1k", 3.4, 0.2, 2.5, _SMALL),
)


class Option(NamedTuple):
    backbone: Backbone
    size: int
    loss: float  # as the backbone's, at this size

    @property
    def cost(self) -> float:
        return self.backbone.cost * (self.size / USUAL_SIZE) ** 2

    def __str__(self) -> str:
        return f"{self.backbone.model} at {self.size} pixels"


def options_of(backbone: Backbone, given_size: int | None, are_tiny: bool) -> list[Option]:
    """The usual size comes first. Images that `are_tiny` have no detail for a small size to lose."""
    sizes = [each // backbone.patch * backbone.patch for each in _SIZES if each <= USUAL_SIZE or not are_tiny]
    if given_size:
        sizes = [given_size]
    power = backbone.training.shrinking / (2 if are_tiny else 1)
    return [
        Option(backbone, size, backbone.loss * (USUAL_SIZE / size) ** (power if size < USUAL_SIZE else 0.2))
        for size in sizes
    ]


def int8_megabytes(model: Model) -> float:
    """A little more than its LiteRT file takes. Only large kernels become int8, with a scale for each output."""
    total = _BYTES_OF_FILE + _BYTES_OF_WEIGHT * len(model.weights)
    for name, spec in model.weights.items():
        size = math.prod(spec.shape)
        total += size + 4 * spec.shape[-1] if name.endswith("/kernel") and size >= 1024 else 4 * size
    return total / 1e6


def all_but_last_third(model: Model) -> tuple[str, int]:
    """The pattern for --freeze, and how many blocks it leaves to train."""
    layers = [each.removeprefix("backbone/") for each in dict.fromkeys(layers_of(model.weights).values())]
    blocks = [layer for layer in layers if re.search(r"block\d+$", layer)]
    trained = math.ceil(len(blocks) / 3)
    return f"backbone/({'|'.join(layers[: layers.index(blocks[-trained])])})/", trained
