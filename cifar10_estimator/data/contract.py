"""The Batch contract, and what a model knows of its data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeAlias

import msgspec

from cifar10_estimator.config.choices import Interpolation, Resize, TaskKind
from cifar10_estimator.data.label_kinds import KINDS, LabelKind

Batch: TypeAlias = dict[str, Any]
"""Arrays or tensors by name, each with the examples along its first axis.

`image` is uint8 [examples, rows, columns, channels] and `label` is as label_kinds.py says. An augmentation may add
other numeric entries. Towers slice them all alike, and the model receives them all.
"""

Shape = tuple[int, int, int]  # of an image: rows, columns, channels
SUBSETS = ("train", "validation", "eval")
IMAGE, LABEL = "image", "label"
OTHER_LABEL, OTHER_SHARE = "other_label", "other_share"  # of the example that is mixed in, if any is
Range = tuple[float, float]


@dataclass(frozen=True)
class DataSpec:
    shape: Shape
    class_names: tuple[str, ...]  # or the tags, or the columns of numbers
    crop_fraction: float = 1.0  # of an image of another size, the central part that is kept
    interpolation: str = Interpolation.BILINEAR.value
    resize: str = Resize.CROP.value
    pixel_range: Range | None = None  # black and white, in images of more than 8 bits
    to_srgb: bool = False  # whether colour profiles are heeded
    drops_alpha: bool = False  # whether a fourth band is left out as data, and not taken for transparency
    task: str = TaskKind.SINGLE_LABEL.value
    scales: tuple[Range, ...] = ()  # each column's mean and deviation over the training examples
    shrinks: bool = False  # whether large photos are decoded at a reduced scale

    @property
    def kind(self) -> LabelKind:
        return KINDS[self.task]

    @property
    def of_pixels(self) -> "DataSpec":
        """Without anything that the labels decide."""
        return replace(self, class_names=(), task=DataSpec.task, scales=())

    def coloured_like(self, other: "DataSpec") -> "DataSpec":
        return replace(self, pixel_range=other.pixel_range, to_srgb=other.to_srgb, drops_alpha=other.drops_alpha)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "DataSpec":
        """Raises KeyError or ValueError if it is not as `to_json` made it."""
        spec = msgspec.convert({field.name: stored[field.name] for field in fields(cls)}, cls)
        for choices, value in ((Interpolation, spec.interpolation), (Resize, spec.resize), (TaskKind, spec.task)):
            choices(value)
        if min(spec.shape) < 0 or not 0 < spec.crop_fraction <= 1:
            raise ValueError(f"its images are {spec.shape}, cropped to {spec.crop_fraction}")
        return spec
