"""From values of more than 8 bits, and from other colour spaces, to 8-bit sRGB."""

import functools
import io
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms

from cifar10_estimator.data.contract import Range

_USUAL_WHITES = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
_LEAST_FILLED = 0.25  # of a usual range; values that fill less get their own
_OF_16_BITS = re.compile(r"(RGB[AX]?|[RGBA]);16[BLN]")  # Pillow's raw modes


class Extent(NamedTuple):
    """Of one image's values."""

    low: float
    high: float
    are_floats: bool


def extent_of(values: np.ndarray) -> Extent | None:
    values = values[..., :3] if values.ndim == 3 else values
    finite = values[np.isfinite(values)]
    return Extent(float(finite.min()), float(finite.max()), values.dtype.kind == "f") if finite.size else None


def range_for(extents: Iterable[Extent | None]) -> Range | None:
    """One for all images, so that their brightness can still be compared. A usual one stays as more are added."""
    if not (found := [each for each in extents if each]):
        return None
    low, high = min(each.low for each in found), max(each.high for each in found)
    whites = [1, *_USUAL_WHITES] if all(each.are_floats for each in found) else _USUAL_WHITES
    white = next((each for each in whites if high <= each), None)
    if white and low >= 0 and (high - low >= _LEAST_FILLED * white or low == high):
        return 0.0, float(white)
    return low, high if high > low else low + abs(low)


def to_8_bits(values: np.ndarray, pixel_range: Range | None) -> np.ndarray:
    """Without a range, each image is taken to fill that of its type."""
    white = 65535 if values.dtype.kind != "f" else 1 if values.max() <= 1 else 255
    low, high = pixel_range or (0, white)
    scaled = np.nan_to_num((values.astype(np.float32) - low) * (255 / (high - low)))
    if values.ndim == 3:
        scaled[..., 3:] = values[..., 3:] / 257  # opacity has no such range
    return np.clip(np.rint(scaled), 0, 255).astype(np.uint8)


def _raw_mode(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def has_low_bytes(image: Any) -> bool:
    """Of a colour image of 16 bits, Pillow gives only the high bytes."""
    return any(_OF_16_BITS.fullmatch(str(_raw_mode(tile))) for tile in getattr(image, "tile", ())[:1])


def low_bytes(image: Any) -> Image.Image:
    """Told the other byte order before it decodes, it gives the others."""

    def swapped(tile: Any) -> Any:
        mode = _raw_mode(tile)[:-1] + ("L" if _raw_mode(tile).endswith("B") else "B")
        return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)

    image.tile = list(map(swapped, image.tile))
    return image


@functools.lru_cache(32)
def _transform(profile: bytes | None, mode: str) -> Any:
    """None where there is no profile of that mode, or a damaged one."""
    intent, flags = ImageCms.Intent.RELATIVE_COLORIMETRIC, ImageCms.Flags.NOCACHE  # its cache is not for threads
    try:
        srgb = ImageCms.createProfile("sRGB")
        return profile and ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB", intent, flags)
    except (ImageCms.PyCMSError, TypeError):
        return None


@functools.lru_cache(32)
def transform_to_srgb(profile: bytes | None) -> Any:
    """None unless it is an RGB profile that differs from sRGB."""
    if not (transform := _transform(profile, "RGB")):
        return None
    grid = np.stack(np.meshgrid(*[np.arange(0, 256, 51, dtype=np.uint8)] * 3), -1).reshape(1, -1, 3)
    return transform if np.abs(np.asarray(transform.apply(Image.fromarray(grid)), int) - grid).max() > 1 else None


def to_srgb(pixels: np.ndarray, profile: bytes | None) -> None:
    """In place. It comes after resizing, where it costs little."""
    if pixels.shape[2] == 3 and (transform := transform_to_srgb(profile)):
        pixels[...] = transform.apply(Image.fromarray(pixels))


def from_cmyk(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _transform(profile, "CMYK")
    return transform.apply(image) if transform else image
