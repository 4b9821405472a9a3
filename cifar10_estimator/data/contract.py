"""The Batch contract, and what a model knows of its data."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from cifar10_estimator.config.choices import Interpolation

Batch: TypeAlias = dict[str, Any]
"""Arrays or tensors by name, each with the examples along its first axis.

`image` is uint8 [examples, rows, columns, channels] and `label` is int32 [examples]. An augmentation may add
other numeric entries. Towers slice them all alike, and the model receives them all.
"""

Shape = tuple[int, int, int]  # of an image: rows, columns, channels
SUBSETS = ("train", "validation", "eval")
IMAGE, LABEL = "image", "label"
OTHER_LABEL, OTHER_SHARE = "other_label", "other_share"  # of the example that is mixed in, if any is


@dataclass(frozen=True)
class DataSpec:
    shape: Shape
    class_names: tuple[str, ...]
    crop_fraction: float = 1.0  # of an image of another size, the central part that is kept
    interpolation: str = Interpolation.BILINEAR
