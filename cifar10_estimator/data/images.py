"""Image files as people have them, turned into uint8 arrays."""

import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cifar10_estimator.data.manifest import Shape
from cifar10_estimator.errors import first_line

PIXEL_LIMIT = 64_000_000
EXTENSIONS = {".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
EXTENSIONS |= {".avif", ".heic"}  # named as unreadable where Pillow lacks them, not passed over
Image.init()
_FORMATS = tuple(name for name in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF") if name in Image.OPEN)

Box = tuple[float, float, float, float]  # left, top, right, bottom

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


def decode(source: Path | bytes, channels: int) -> Image.Image:
    """Upright, 8-bit, grey or RGB, with anything transparent laid over white."""
    with _open(source) as stored:
        try:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these, not scale them
                values = np.asarray(image, np.float32)
                white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
                image = Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("L" if channels == 1 else "RGB")
        except Exception as error:  # decoders raise many kinds on damaged files
            raise UnreadableImage(first_line(error)) from None


def central_box(image: Image.Image, shape: Shape, fraction: float = 1.0) -> Box:
    """`fraction` of the largest box with `shape`'s proportions, in the middle."""
    scale = min(image.height / shape[0], image.width / shape[1]) * fraction
    left, top = max(0, image.width - shape[1] * scale) / 2, max(0, image.height - shape[0] * scale) / 2
    return left, top, image.width - left, image.height - top


def resample(image: Image.Image, shape: Shape, box: Box) -> np.ndarray:
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR, box)).reshape(shape)


def load(source: Path | bytes, shape: Shape, fraction: float = 1.0) -> np.ndarray:
    image = decode(source, shape[2])
    return resample(image, shape, central_box(image, shape, fraction))
