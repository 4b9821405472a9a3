"""The record that travels with pretrained weights, read from timm's or transformers' configuration."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cifar10_estimator import hub
from cifar10_estimator.config import architectures
from cifar10_estimator.config.choices import Interpolation
from cifar10_estimator.errors import UserError, first_line, import_extra
from cifar10_estimator.files import read_json, read_text

TIMM, TRANSFORMERS = "timm", "transformers"
_PILLOWS_FILTERS = {2: Interpolation.BILINEAR, 3: Interpolation.BICUBIC}
_GET_AGAIN = "download it again"


@dataclass(frozen=True)
class Pretrained:
    source: str  # as --model gives it
    revision: str  # the Hub's commit; a folder has none
    licence: str
    library: str  # whose names the stored weights have
    architecture: str  # as that library calls it
    family: str
    layout: architectures.Layout = field(hash=False)
    mean: list[float] = field(hash=False)  # of pixels from 0 to 1
    deviation: list[float] = field(hash=False)
    size: int
    crop_fraction: float
    interpolation: str

    @property
    def weights(self) -> str:
        """As --warm-start-from takes them."""
        return hub.at_revision(os.path.expanduser(self.source), self.revision)


def parse_pretrained(label: str, value: Any) -> Pretrained:
    try:
        return value if isinstance(value, Pretrained) else msgspec.convert(value, Pretrained)
    except msgspec.ValidationError:
        raise UserError("The setting `pretrained` is not as a job wrote it; restore the job's config.json.") from None


def is_published(model: str) -> bool:
    return model.startswith(hub.HUB) or os.path.isdir(os.path.expanduser(model))


def _timm_pixels(config: Mapping[str, Any]) -> dict[str, Any]:
    own = config.get("pretrained_cfg", config)  # older files have no such part
    if own["input_size"][0] != 3:
        raise architectures.Lacking(f"{config['architecture']} for {own['input_size'][0]} channels")
    return {
        "mean": own["mean"],
        "deviation": own["std"],
        "size": own["input_size"][1],
        "crop_fraction": min(1.0, own.get("crop_pct", 0.875)),
        "interpolation": own.get("interpolation", "bicubic"),
    }


def _side(size: Any) -> int:
    return size.get("shortest_edge") or size["height"] if isinstance(size, dict) else size


def _transformers_pixels(processor: Mapping[str, Any]) -> dict[str, Any]:
    size, fraction = _side(processor["size"]), 1.0
    if processor.get("do_center_crop") and "crop_size" in processor:
        size, fraction = _side(processor["crop_size"]), min(1.0, _side(processor["crop_size"]) / size)
    elif size < 384:  # from there on, ConvNeXt's processor does not crop
        fraction = processor.get("crop_pct") or 1.0
    scale = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    mean, deviation, resample = [0] * 3, [1] * 3, processor.get("resample", 2)
    if processor.get("do_normalize", True):
        mean, deviation = processor["image_mean"], processor["image_std"]
    return {
        "mean": [round(each / scale, 12) for each in mean],
        "deviation": [round(each / scale, 12) for each in deviation],
        "size": size,
        "crop_fraction": fraction,
        "interpolation": str(_PILLOWS_FILTERS.get(resample, f"filter {resample}")),
    }


def _licence(source: str) -> str:
    """From the heading of the model's card."""
    with contextlib.suppress(Exception):  # a card is free text, and may be missing
        yaml = import_extra("yaml", "pretrained", "A model's card")
        card = next(yaml.safe_load_all(read_text(hub.fetch(source, "README.md"))))
        named = card.get("license_name") or card.get("license") or ""
        return ", ".join(map(str, named)) if isinstance(named, list) else str(named)
    return ""


def _described(source: str, config: Mapping[str, Any]) -> dict[str, Any]:
    if "architecture" in config:
        library, name = TIMM, config["architecture"]
        family, layout = architectures.of_timm(name, config.get("model_args") or {})
        pixels = _timm_pixels(config)
    else:
        library, name = TRANSFORMERS, config["model_type"]
        family, layout = architectures.of_transformers(config)
        pixels = _transformers_pixels(read_json(hub.fetch(source, "preprocessor_config.json"), _GET_AGAIN))
    if pixels["interpolation"] not in list(Interpolation):
        raise architectures.Lacking(f"{name} for images that are resized by {pixels['interpolation']}")
    numbers = [*pixels["mean"], *pixels["deviation"], pixels["crop_fraction"]]
    are_sound = len(numbers) == 7 and all(map(math.isfinite, numbers)) and min(numbers[3:]) > 0
    if not (are_sound and isinstance(pixels["size"], int)):
        raise ValueError(f"it prepares images by {json.dumps(pixels)}")
    return {"library": library, "architecture": name, "family": family, "layout": layout, **pixels}


def read_pretrained(source: str) -> Pretrained:
    """It fetches the configuration, and not the weights."""
    on_hub = source.startswith(hub.HUB)
    if on_hub and hub.file_named_by(source):
        raise UserError(f"{source} names a file within a model; give {hub.HUB}OWNER/NAME alone.")
    config = read_json(path := hub.fetch(source, "config.json"), _GET_AGAIN)
    if "format_version" in config:
        raise UserError(f"{source} is a job; give it as --warm-start-from, with the --model that it was trained with.")
    revision = hub.revision_of(path) if on_hub else ""
    fixed = hub.at_revision(source, revision)
    try:
        described = _described(fixed, config)
    except architectures.Lacking as lacking:
        raise UserError(
            f"{source} is a {lacking}, which we cannot build; choose one of timm's {architectures.TIMM_NAMES}, or of "
            f"transformers' {', '.join(architectures.TRANSFORMERS_TYPES)}."
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(
            f"The configuration of {source} is not one of timm's or transformers' ({fault}); {_GET_AGAIN}."
        ) from None
    return Pretrained(source, revision, _licence(fixed), **described)
