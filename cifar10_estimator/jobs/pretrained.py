"""PyTorch weights in a .safetensors file, here or on the Hugging Face Hub."""

import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from cifar10_estimator.buckets import storage
from cifar10_estimator.buckets.mirror import fill
from cifar10_estimator.config.schema import HUB
from cifar10_estimator.errors import UserError, first_line, import_extra
from cifar10_estimator.models.contract import Values

_USUAL_FILE = "model.safetensors"
_TO_OUR_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}  # PyTorch puts a kernel's outputs first


def _download(given: str) -> Path:
    parts = re.fullmatch(rf"{HUB}([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?(?:/(.*))?", given)
    if not parts:
        raise UserError(f"--warm-start-from={given} names no model; write it like {HUB}timm/resnet18.a1_in1k.")
    hub = import_extra("huggingface_hub", "pretrained", f"--warm-start-from={HUB}")
    try:
        return Path(hub.hf_hub_download(parts[1], parts[3] or _USUAL_FILE, revision=parts[2] and unquote(parts[2])))
    except Exception as error:  # the hub's own kinds, and those of its HTTP client
        raise UserError(
            f"Could not get {given} ({first_line(error)}); check its name and the connection, or download its "
            f"{_USUAL_FILE} and give that file."
        ) from None


def find(given: str) -> Path | None:
    """The .safetensors file, if that is what --warm-start-from names."""
    if given.startswith(HUB):
        return _download(given)
    path = storage.source_of(given)
    path = path / _USUAL_FILE if path.is_dir() else path
    return path if path.suffix == ".safetensors" and path.is_file() else None


def read(path: Path) -> Values:
    """By PyTorch's names, with the axes in our order."""
    safetensors = import_extra("safetensors", "pretrained", "A .safetensors file")
    fill([path])
    try:
        with safetensors.safe_open(path, "numpy") as file:
            stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(f"{path} is not a whole .safetensors file ({first_line(error)}); get it again.") from None
    return {
        name: np.transpose(value, _TO_OUR_AXES.get(value.ndim))
        for name, value in stored.items()
        if not name.endswith("num_batches_tracked")
    }
