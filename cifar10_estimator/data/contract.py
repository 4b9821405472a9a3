"""The Batch contract, and what a model knows of its data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from cifar10_estimator.config.choices import Interpolation, Resize, TaskKind

Batch: TypeAlias = dict[str, Any]
"""Arrays or tensors by name, each with the examples along its first axis.

`image` is uint8 [examples, rows, columns, channels] and `label` is as labels.py says. An augmentation may add
other numeric entries. Towers slice them all alike, and the model receives them all.
"""

Shape = tuple[int, int, int]  # of an image: rows, columns, channels
SUBSETS = ("train", "validation", "eval")
IMAGE, LABEL = "image", "label"
OTHER_LABEL, OTHER_SHARE = "other_label", "other_share"  # of the example that is mixed in, if any is
Range = tuple[float, float]


@dataclass(frozen=True)
class DataSpec:
    """The defaults are those of released jobs, whose config.json has only the first three."""

    shape: Shape
    class_names: tuple[str, ...]  # or the tags, or the columns of numbers
    crop_fraction: float = 1.0  # of an image of another size, the central part that is kept
    interpolation: str = Interpolation.BILINEAR
    resize: str = Resize.CROP
    pixel_range: Range | None = None  # black and white, in images of more than 8 bits
    to_srgb: bool = False  # whether colour profiles are heeded
    task: str = TaskKind.SINGLE_LABEL
    scales: tuple[Range, ...] = ()  # each column's mean and deviation over the training examples
    shrinks: bool = False  # whether large photos are decoded at a reduced scale

    @property
    def of_pixels(self) -> "DataSpec":
        """Without anything that the labels decide."""
        return replace(self, class_names=(), task=DataSpec.task, scales=())

    def to_json(self) -> dict[str, Any]:
        always = {name: getattr(self, name) for name in ("shape", "class_names", "crop_fraction")}
        return always | {name: getattr(self, name) for name in _LATER if getattr(self, name) != getattr(DataSpec, name)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], interpolation: str = Interpolation.BILINEAR) -> "DataSpec":
        later = {name: _with_tuples(stored[name]) for name in _LATER if name in stored}
        return cls(
            tuple(stored["shape"]), tuple(stored["class_names"]), stored["crop_fraction"], interpolation, **later
        )


_LATER = "resize", "pixel_range", "to_srgb", "task", "scales", "shrinks"


def _with_tuples(stored: Any) -> Any:
    return tuple(map(_with_tuples, stored)) if isinstance(stored, list) else stored


class Precedent(NamedTuple):
    """How a job has read its data so far."""

    class_names: tuple[str, ...] = ()  # they decide between readings of a folder
    is_released: bool = False  # it began under a release that took the outermost folders, and pixels as stored
