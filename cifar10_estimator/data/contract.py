"""The Batch contract."""

from typing import Any, TypeAlias

Batch: TypeAlias = dict[str, Any]
"""Arrays or tensors by name, each with the examples along its first axis.

`image` is uint8 [examples, rows, columns, channels] and `label` is int32 [examples]. An augmentation may add
other numeric entries. Towers slice them all alike, and the model receives them all.
"""

Shape = tuple[int, int, int]  # of an image: rows, columns, channels
SUBSETS = ("train", "validation", "eval")
IMAGE, LABEL = "image", "label"
OTHER_LABEL, OTHER_SHARE = "other_label", "other_share"  # of the example that is mixed in, if any is
