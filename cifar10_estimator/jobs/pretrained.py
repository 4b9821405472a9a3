"""PyTorch weights in a .safetensors file, here or on the Hugging Face Hub."""

import logging
from pathlib import Path

from cifar10_estimator import hub
from cifar10_estimator.buckets import storage
from cifar10_estimator.buckets.mirror import fill
from cifar10_estimator.config.architectures import of_timm
from cifar10_estimator.config.models import IMAGENET_DEVIATION, IMAGENET_MEAN, IMAGENET_RESNETS
from cifar10_estimator.config.pretrained import TIMM, read_pretrained
from cifar10_estimator.errors import UserError, first_line, import_extra
from cifar10_estimator.models.contract import Model, Values

logger = logging.getLogger(__name__)

_TO_OUR_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (2, 3, 1, 0)}  # PyTorch puts a kernel's outputs first


def find(given: str) -> Path | None:
    """The .safetensors file, or the list of such shards, if that is what --warm-start-from names."""
    if given.startswith(hub.HUB):
        name = hub.file_named_by(given)
        return hub.fetch(given, name) if name else hub.fetch_weights(given)
    path = storage.source_of(given)
    if path.is_dir():
        has_weights = any(path.glob(f"{hub.WEIGHTS_FILE}*")) or any(path.glob("pytorch_model*.bin"))
        return hub.fetch_weights(str(path)) if has_weights else None
    return path if path.suffix == ".safetensors" and path.is_file() else None


def check_source(given: str, model: Model) -> None:
    """Other networks have the very same names and shapes of weights. Only a configuration beside them tells."""
    own = model.pretrained
    if own and given == own.weights:
        hub.fetch_weights(given)
        return
    if not (given and (own or model.name in IMAGENET_RESNETS) and (file := find(given))):
        return
    if file.name not in (hub.WEIGHTS_FILE, hub.SHARDS_FILE):  # a configuration describes no other
        return
    source = hub.at_revision(given, hub.revision_of(file)) if given.startswith(hub.HUB) else str(file.parent)
    try:
        theirs = read_pretrained(source)
    except hub.Unavailable:
        return
    network = (own.library, own.family, own.layout) if own else (TIMM, *of_timm(model.name, {}))
    pixels = (own.mean, own.deviation) if own else (IMAGENET_MEAN, IMAGENET_DEVIATION)
    if (theirs.library, theirs.family, theirs.layout) != network:
        raise UserError(
            f"{given} holds {theirs.library}'s {theirs.architecture}, which is another network than {model.name}; "
            f"write --model={source} and drop --warm-start-from."
        )
    if (theirs.mean, theirs.deviation) != pixels:
        logger.warning(
            f"{given} was trained on pixels with another mean and deviation than {model.name} gives it, which costs "
            f"accuracy; write --model={source} and drop --warm-start-from."
        )


def read(path: Path) -> Values:
    """By PyTorch's names, with the axes in our order. Tokens and their positions have those already."""
    safetensors = import_extra("safetensors", "pretrained", "A .safetensors file")
    parts = hub.shards_in(path) if path.name == hub.SHARDS_FILE else [path]
    stored: Values = {}
    fill(parts)
    for part in parts:
        try:
            with safetensors.safe_open(part, "numpy") as file:
                stored |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        except (safetensors.SafetensorError, TypeError) as error:
            raise UserError(f"{part} is not a whole .safetensors file ({first_line(error)}); get it again.") from None
    return {
        name: value
        if value.ndim == 3 and not name.endswith("weight")
        else value.transpose(_TO_OUR_AXES.get(value.ndim))
        for name, value in stored.items()
        if not name.endswith("num_batches_tracked")
    }
