"""What every export says of itself, so that a client needs nothing but the file."""

import io
import json
import zipfile
from collections.abc import Mapping

from cifar10_estimator.config.pretrained import Pretrained
from cifar10_estimator.data.contract import DataSpec

CLASS_NAMES, PREPROCESSING, PRETRAINED = "class_names", "preprocessing", "pretrained"
_OF_PRETRAINED = "source", "revision", "licence", "architecture", "mean", "deviation"


def description_of(data: DataSpec, pretrained: Pretrained | None) -> dict[str, str]:
    """By name, each as JSON."""
    height, width, channels = data.shape
    preprocessing = {
        "height": height,
        "width": width,
        "mode": "L" if channels == 1 else "RGB",
        "crop_fraction": data.crop_fraction,
        "resample": data.interpolation,
        "antialias": True,
        "steps": [
            "Turn the image upright by its EXIF orientation, and lay anything transparent over white.",
            "Convert it to mode: RGB, or L for grey as 0.299 R + 0.587 G + 0.114 B.",
            "Take the largest central box with the proportions of width and height.",
            "Shrink each side of that box to crop_fraction of its length, about its centre, without rounding.",
            f"Resize the box to width and height, by {data.interpolation} interpolation with anti-aliasing.",
            "Give the pixels from 0 to 255, as [images, height, width, channels]. The model normalises them.",
        ],
    }
    parts: dict[str, object] = {CLASS_NAMES: data.class_names, PREPROCESSING: preprocessing}
    parts |= {PRETRAINED: {name: getattr(pretrained, name) for name in _OF_PRETRAINED}} if pretrained else {}
    return {name: json.dumps(part, indent=2) for name, part in parts.items()}


def as_files(description: Mapping[str, str]) -> dict[str, str]:
    return {f"{name}.json": f"{text}\n" for name, text in description.items()}


def with_zipped(content: bytes, files: Mapping[str, str]) -> bytes:
    """Adds them to a zip archive, or puts one after any other content."""
    with zipfile.ZipFile(stream := io.BytesIO(content), "a") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text.encode(errors="backslashreplace"))
    return stream.getvalue()
