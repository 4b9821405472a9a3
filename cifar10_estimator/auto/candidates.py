"""What can be tried."""

import enum
import math
from typing import NamedTuple

from cifar10_estimator.data.sizes import MOST_ENLARGEMENT, USUAL_SIDE


class Backbone(NamedTuple):
    name: str
    model: str
    parameters: float = 0  # in millions
    cost: float = 1  # of an image at the usual size on a CPU, against the others'; see benchmarks/auto_costs.py
    patch: int = 16  # its sizes are multiples of this
    least_size: int = 0  # below it, it does far worse, even on images that have no more pixels


class Way(enum.StrEnum):
    PROBE = "probed"
    WHOLE = "trained whole"


class Candidate(NamedTuple):
    backbone: Backbone
    size: int = USUAL_SIDE
    way: Way = Way.PROBE
    regret: float = math.inf  # how much more it gets wrong than the best does, on a typical set of the suite

    @property
    def cost(self) -> float:
        """Of classifying an image."""
        return self.backbone.cost * (self.size / USUAL_SIDE) ** 2

    def at(self, size: float) -> "Candidate":
        return self._replace(size=max(1, int(size) // self.backbone.patch) * self.backbone.patch)

    def for_images_of(self, side: int) -> "Candidate":
        return self.at(min(self.size, max(self.backbone.least_size, MOST_ENLARGEMENT * side)))

    def __str__(self) -> str:
        return f"{self.backbone.name} at {self.size} pixels, {self.way}"


# All are under the Apache 2.0 licence.
ATTO = Backbone("ConvNeXt-Atto", "hf://timm/convnext_atto.d2_in1k", 3.4, 0.2, 32)
CONVNEXT_TINY = Backbone("ConvNeXt-Tiny", "hf://timm/convnext_tiny.in12k_ft_in1k", 27.8, 0.95, 32)
VIT_TINY = Backbone("ViT-Tiny", "hf://timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", 5.5, 0.35)
VIT_SMALL = Backbone("ViT-Small", "hf://timm/vit_small_patch16_224.augreg_in21k_ft_in1k", 21.7, 1.0)
DINOV2_SMALL = Backbone("DINOv2-Small", "hf://facebook/dinov2-with-registers-small", 21.6, 1.55, 14, 224)
DINOV2_BASE = Backbone("DINOv2-Base", "hf://facebook/dinov2-with-registers-base", 85.7, 5.6, 14)

CANDIDATES = (
    Candidate(ATTO),
    Candidate(ATTO, way=Way.WHOLE),
    Candidate(CONVNEXT_TINY),
    Candidate(DINOV2_SMALL),
    Candidate(DINOV2_BASE, 112),
    Candidate(VIT_SMALL),
    Candidate(DINOV2_BASE),
    Candidate(VIT_TINY, way=Way.WHOLE),
)
