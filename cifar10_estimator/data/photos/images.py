"""Image files as people have them, turned into uint8 arrays."""

import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cifar10_estimator.config.choices import Interpolation
from cifar10_estimator.data.contract import DataSpec, Shape
from cifar10_estimator.errors import first_line
from cifar10_estimator.kernels import photos

PIXEL_LIMIT = 64_000_000
EXTENSIONS = {".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
EXTENSIONS |= {".avif", ".heic"}  # named as unreadable where Pillow lacks them, not passed over
Image.init()
_FORMATS = tuple(name for name in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF") if name in Image.OPEN)

Box = tuple[float, float, float, float]  # left, top, right, bottom
ChooseBox = Callable[[int, int], Box]  # from an upright image's width and height

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # PIXEL_LIMIT is stricter


class UnreadableImage(Exception):
    pass


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def files_under(folder: Path) -> Iterator[Path]:
    """Visible files at any depth, in order, through links but never around a loop of them."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        visible = (name for name in folders if not is_hidden(name))
        folders[:] = sorted(name for name in visible if os.path.realpath(Path(parent, name)) not in seen)
        yield from (Path(parent, name) for name in sorted(names) if not is_hidden(name))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS


def _open(source: Path | bytes) -> Image.Image:
    too_large = UnreadableImage(f"larger than the limit of {PIXEL_LIMIT:,} pixels")
    try:
        image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage("not an image in a known format") from None
    except (OSError, ValueError) as error:
        raise UnreadableImage(first_line(error)) from None
    if image.width * image.height > PIXEL_LIMIT:
        image.close()
        raise too_large
    return image


def peek(source: Path | bytes) -> Shape:
    """The stored shape, from the header alone."""
    with _open(source) as image:
        is_grey = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
        return image.height, image.width, 1 if is_grey else 3


@contextlib.contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise many kinds on damaged files
        raise UnreadableImage(first_line(error)) from None


def _mend_transparent_colour(png: Any) -> None:
    """A PNG file may name one colour as transparent. Pillow compares it at the file's depth with 8-bit pixels."""
    layout = png.tile[0].args if png.format == "PNG" and "transparency" in png.info else None
    if layout in ("L;2", "L;4"):
        png.info["transparency"] *= {"L;2": 85, "L;4": 17}[layout]
    elif layout == "RGB;16B":  # the low bytes are gone, so it is ignored, as it is for 16-bit grey
        del png.info["transparency"]


def decode(source: Path | bytes | Image.Image, channels: int) -> Image.Image:
    """Upright, 8-bit, grey or RGB, with anything transparent laid over white."""
    with (
        contextlib.nullcontext(source.copy()) if isinstance(source, Image.Image) else _open(source) as stored,
        _as_unreadable(),
    ):
        _mend_transparent_colour(stored)
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these, not scale them
            values = np.asarray(image, np.float32)
            white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
            image = Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")


def central_box(data: DataSpec, width: int, height: int) -> Box:
    """The crop fraction of the largest box with the data's proportions, in the middle."""
    shape = data.shape
    scale = min(height / shape[0], width / shape[1]) * data.crop_fraction
    left, top = max(0, width - shape[1] * scale) / 2, max(0, height - shape[0] * scale) / 2
    return left, top, width - left, height - top


def _resample(image: Image.Image, shape: Shape, box: Box, interpolation: str) -> np.ndarray:
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling[interpolation.upper()], box)).reshape(shape)


def _is_plain_jpeg(image: Image.Image) -> bool:
    is_jpeg = image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")
    with _as_unreadable():
        return is_jpeg and image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def cut_out(
    file: bytes,
    choose_box: ChooseBox,
    out: np.ndarray,
    interpolation: str = Interpolation.BILINEAR,
    known_size: np.ndarray | None = None,
) -> None:
    """Resamples a part of the image into `out`. Of most JPEG files, only that part is decoded.

    `known_size` is two zeros at first. It keeps such a file's size, as reading a header holds the interpreter lock.
    """
    known_size = np.zeros(2, int) if known_size is None else known_size
    width, height = known_size.tolist()
    if not (width and height):
        with _open(file) as stored:
            known_size[:] = width, height = stored.size if _is_plain_jpeg(stored) else (0, 0)
    is_cubic = interpolation == Interpolation.BICUBIC
    if width and photos.cut_out_jpeg(file, (width, height), choose_box(width, height), out, is_cubic):
        return
    image = decode(file, out.shape[2])
    out[...] = _resample(image, out.shape, choose_box(*image.size), interpolation)


def cut_out_pixels(pixels: np.ndarray, choose_box: ChooseBox, out: np.ndarray, interpolation: str) -> None:
    """The same, from [rows, columns, channels]."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert(
        "L" if out.shape[2] == 1 else "RGB"
    )
    out[...] = _resample(image, out.shape, choose_box(*image.size), interpolation)


def load(source: Path | bytes | Image.Image, data: DataSpec) -> np.ndarray:
    image = decode(source, data.shape[2])
    return _resample(image, data.shape, central_box(data, *image.size), data.interpolation)


def as_png_or_jpeg(source: Path | bytes) -> bytes:
    """The file itself, once it is known to decode, or a PNG file of its pixels."""
    image, content = decode(source, peek(source)[2]), source if isinstance(source, bytes) else source.read_bytes()
    if content.startswith((b"\x89PNG", b"\xff\xd8")):
        return content
    image.save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()
