"""Image files as people have them, turned into uint8 arrays."""

import contextlib
import datetime
import fnmatch
import functools
import io
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cifar10_estimator.config.choices import Interpolation, Resize
from cifar10_estimator.data.contract import DataSpec, Shape
from cifar10_estimator.data.photos import colours
from cifar10_estimator.data.photos.surplus import WITH_ALPHA, Surplus, surplus_of
from cifar10_estimator.errors import UserError, first_line, import_extra
from cifar10_estimator.kernels import photos

PIXEL_LIMIT = 120_000_000  # above those of a "108 MP" phone
HEIC = ".heic", ".heif"
EXTENSIONS = {".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
EXTENSIONS |= {".avif", *HEIC}  # named as unreadable where Pillow lacks them, not passed over
Image.init()
_FORMATS = tuple(name for name in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF") if name in Image.OPEN)
_HEIC_BRANDS = [b"ftyp" + each for each in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")]
# Thumbnails, deleted files and snapshots, as macOS, Windows, Synology and QNAP keep them among the user's own.
_OF_SYSTEMS = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "#recycle", "#snapshot"}
_OF_SYSTEMS |= {"@Recycle", "@Recently-Snapshot", "@__thumb"}
_AS_STORED = DataSpec((0, 0, 0), ())

Box = tuple[float, float, float, float]  # left, top, right, bottom. What lies outside the image is black
Stored = bytes | np.ndarray  # an image file, or [rows, columns, channels]
ChooseBox = Callable[[int, int], Box]  # from an upright image's width and height

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # PIXEL_LIMIT is stricter


class UnreadableImage(Exception):
    pass


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _OF_SYSTEMS


def names_under(folder: Path) -> Iterator[str]:
    """Of the visible files at any depth, in order, through links but never around a loop of them."""
    top = os.path.join(folder, "")
    above = {top: {os.path.realpath(top)}}
    for parent, folders, names in os.walk(top, followlinks=True):
        own, prefix = above.pop(parent), os.path.join(parent, "")
        real = {name: os.path.realpath(prefix + name) for name in sorted(folders) if not is_hidden(name)}
        folders[:] = [name for name in real if real[name] not in own]
        above |= {prefix + name: own | {real[name]} for name in folders}
        yield from (prefix[len(top) :] + name for name in sorted(names) if not is_hidden(name))


def files_under(folder: Path) -> Iterator[Path]:
    return map(folder.joinpath, names_under(folder))


def is_image(path: Path | str) -> bool:
    return os.path.splitext(path)[1].lower() in EXTENSIONS


def matching(names: list[str], patterns: Sequence[str], folder: object) -> list[str]:
    """Under --files. A pattern may match a path within the folder, or any end of it that begins with a whole name."""
    if not patterns or not names:
        return names

    def expression(own: list[str]) -> re.Pattern[str]:
        ways = [fnmatch.translate(start + each.removeprefix("./")) for each in own for start in ("", "*/")]
        return re.compile("|".join(ways) or "(?!)", re.IGNORECASE)

    wanted = expression([each for each in patterns if not each.startswith("!")] or ["*"])
    unwanted = expression([each[1:] for each in patterns if each.startswith("!")])
    if not (kept := [name for name in names if wanted.match(name) and not unwanted.match(name)]):
        raise UserError(f"--files={' '.join(patterns)} leaves no image of {folder}, which has {names[0]}; correct it.")
    return kept


@functools.cache
def _heic_format() -> str:
    try:
        import_extra("pillow_heif", "heic", "HEIC").register_heif_opener()
    except UserError as error:
        raise UnreadableImage(str(error)) from None
    return "HEIF"


def _identified(source: Path | bytes) -> Image.Image:
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        return Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as start:
            if start.read(12)[4:] not in _HEIC_BRANDS:
                raise
        return Image.open(file, formats=[_heic_format()])


def _open(source: Path | bytes) -> Image.Image:
    too_large = UnreadableImage(f"larger than the limit of {PIXEL_LIMIT:,} pixels")
    try:
        image = _identified(source)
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


def _deep_values(stored: Image.Image, source: Path | bytes | Image.Image, of_colour: bool) -> np.ndarray | None:
    """Upright, if they have more than 8 bits."""
    if stored.mode.startswith("I") or stored.mode == "F":
        return np.asarray(ImageOps.exif_transpose(stored))
    if not (of_colour and colours.has_low_bytes(stored)) or isinstance(source, Image.Image):
        return None
    with _open(source) as again:
        high, low = (np.asarray(ImageOps.exif_transpose(each)) for each in (stored, colours.low_bytes(again)))
    return high.astype(np.uint16) << 8 | low


def extent(source: bytes) -> colours.Extent | None:
    """None for an image of 8 bits, which is not decoded."""
    with _open(source) as stored, _as_unreadable():
        values = _deep_values(stored, source, of_colour=True)
    return None if values is None else colours.extent_of(values)


def surplus(source: Path | bytes) -> Surplus:
    """What `decode` might leave out."""
    with _open(source) as stored, _as_unreadable():
        return surplus_of(stored)


def taken_at(source: bytes) -> float:
    """In seconds, by the camera's own clock. NaN if the file does not say."""
    try:
        with _open(source) as stored, _as_unreadable():
            # Asking a PNG file for EXIF data that is not in its header would decode it.
            details = stored.getexif().get_ifd(ExifTags.IFD.Exif) if "exif" in stored.info else {}
            taken = datetime.datetime.strptime(details[ExifTags.Base.DateTimeOriginal], "%Y:%m:%d %H:%M:%S")
    except UnreadableImage:
        return math.nan
    return (taken - datetime.datetime.min).total_seconds()


def decode(
    source: Path | bytes | Image.Image, channels: int, data: DataSpec = _AS_STORED, least: int = 0
) -> Image.Image:
    """Upright, 8-bit, grey or RGB, with anything transparent laid over white. An RGB profile stays in its `info`.

    A JPEG file is decoded at a half, a quarter or an eighth of its size, if both sides keep the `least` pixels given.
    """
    with (
        contextlib.nullcontext(source.copy()) if isinstance(source, Image.Image) else _open(source) as stored,
        _as_unreadable(),
    ):
        if least:
            stored.draft(None, (least, least))
        _mend_transparent_colour(stored)
        if (values := _deep_values(stored, source, of_colour=bool(data.pixel_range))) is None:
            image = ImageOps.exif_transpose(stored)
        else:
            image = Image.fromarray(colours.to_8_bits(values, data.pixel_range))
        profile = stored.info.get("icc_profile")
        if image.mode == "CMYK" and data.to_srgb:
            image = colours.from_cmyk(image, profile)
        if image.has_transparency_data and not (data.drops_alpha and image.mode in WITH_ALPHA):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
    if colours.transform_to_srgb(profile):
        image.info["icc_profile"] = profile
    return image


def central_box(data: DataSpec, width: int, height: int) -> Box:
    """The crop fraction of a box in the middle: the whole image, or one with the data's proportions."""
    rows, columns = data.shape[:2] if data.resize != Resize.SQUASH else (height, width)
    scale = (max if data.resize == Resize.PAD else min)(height / rows, width / columns) * data.crop_fraction
    left, top = (width - columns * scale) / 2, (height - rows * scale) / 2
    return left, top, width - left, height - top


def is_inside(box: Box, size: tuple[int, int]) -> bool:
    return min(box) >= 0 and box[2] <= size[0] and box[3] <= size[1]


def within(box: Box, size: tuple[int, int], shape: Sequence[int]) -> tuple[Box, tuple[slice, ...]]:
    """The part of the box that is in the image, and the rows and columns of an array of that shape that it fills."""
    ends, parts = [], []
    for start, stop, length, count in zip(box[:2], box[2:], size, shape[1::-1]):
        first = min(max(start, 0), length - min(1, stop - start))
        last = min(max(stop, first + min(1, stop - start)), length)
        scale = count / (stop - start)
        filled = max(1, math.floor((last - first) * scale + 0.5))
        place = min(max(math.floor(((first + last) / 2 - start) * scale - filled / 2 + 1e-6), 0), count - filled)
        ends.append((first, last))
        parts.append(slice(place, place + filled))
    return (ends[0][0], ends[1][0], ends[0][1], ends[1][1]), tuple(parts[::-1])


def _fill(out: np.ndarray, box: Box, size: tuple[int, int], resample: Callable[[Box, np.ndarray], bool]) -> bool:
    """`resample` gets a box within the image, and says whether it could."""
    if is_inside(box, size):
        return resample(box, out)
    box, part = within(box, size, out.shape)
    is_done = resample(box, inner := np.empty_like(out[part], order="C"))
    out[...], out[part] = 0, inner
    return is_done


def _from_image(image: Image.Image, choose_box: ChooseBox, out: np.ndarray, data: DataSpec) -> None:
    def resample(box: Box, target: np.ndarray) -> bool:
        resized = image.resize(target.shape[1::-1], Image.Resampling[data.interpolation.upper()], box)
        target[...] = np.asarray(resized).reshape(target.shape)
        return True

    _fill(out, choose_box(*image.size), image.size, resample)
    colours.to_srgb(out, image.info.get("icc_profile") if data.to_srgb else None)


def _is_plain_jpeg(image: Image.Image) -> bool:
    is_jpeg = image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")
    with _as_unreadable():
        return is_jpeg and image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def shrunken_side(data: DataSpec) -> int:
    """The short side that a large photo keeps. Few crops of it are then enlarged, and its middle never is."""
    return round(max(data.shape[:2]) * max(1.5, 1.25 / data.crop_fraction))


def _least_decoded(data: DataSpec) -> int:
    return shrunken_side(data) if data.shrinks else 0


def _kept_size(size: tuple[int, int], data: DataSpec, shrinks: bool) -> tuple[int, int]:
    """Shrinking by a little would only blur."""
    scale = shrunken_side(data) / min(size)
    return (round(size[0] * scale), round(size[1] * scale)) if shrinks and scale < 3 / 4 else size


def _is_recoloured(image: Image.Image, data: DataSpec) -> bool:
    return bool(data.to_srgb and colours.transform_to_srgb(image.info.get("icc_profile")))


def kept_size(stored: Stored, data: DataSpec) -> tuple[int, int]:
    """The width and height of what `whole` gives, or the other way round."""
    if isinstance(stored, np.ndarray):
        return _kept_size((stored.shape[1], stored.shape[0]), data, data.shrinks)
    with _open(stored) as image:  # all pixels of a photo with a profile are converted, which is too slow at full size
        return _kept_size(image.size, data, data.shrinks or _is_recoloured(image, data))


def _as_image(pixels: np.ndarray, channels: int) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("L" if channels == 1 else "RGB")


def whole(stored: Stored, data: DataSpec) -> np.ndarray:
    """The photo that training crops are cut from: upright, perhaps shrunken, and in its final colours."""
    channels, sides = data.shape[2], sorted(kept_size(stored, data))
    image = _as_image(stored, channels) if isinstance(stored, np.ndarray) else decode(stored, channels, data, sides[0])
    width, height = sides if image.width <= image.height else sides[::-1]
    pixels = np.array(image.resize((width, height), Image.Resampling.LANCZOS)).reshape(height, width, channels)
    colours.to_srgb(pixels, image.info.get("icc_profile") if data.to_srgb else None)
    return pixels


def _from_jpeg(file: bytes, choose_box: ChooseBox, out: np.ndarray, data: DataSpec, size: tuple[int, int]) -> bool:
    """Decodes only the part that is needed. False where that cannot be done."""
    by_kernel = functools.partial(photos.cut_out_jpeg, file, size, is_cubic=data.interpolation == Interpolation.BICUBIC)
    return all(size) and _kept_size(size, data, data.shrinks) == size and _fill(out, choose_box(*size), size, by_kernel)


def _plain_size(file: bytes, data: DataSpec, known_size: np.ndarray) -> tuple[tuple[int, int], Any]:
    """Two zeros unless it is a plain JPEG file. Also gives its profile, if its colours are to be converted.

    `known_size` is two zeros at first. It keeps such a file's size, as reading a header holds the interpreter lock.
    """
    if known_size.all():
        return (int(known_size[0]), int(known_size[1])), None
    with _open(file) as stored:
        size = stored.size if _is_plain_jpeg(stored) else (0, 0)
        profile = stored.info["icc_profile"] if _is_recoloured(stored, data) else None
    known_size[:] = 0 if profile else size
    return size, profile


def crop(stored: Stored, choose_box: ChooseBox, out: np.ndarray, data: DataSpec, known_size: np.ndarray) -> None:
    """Resamples a part of the `whole` photo into `out`."""
    if isinstance(stored, bytes):
        size, profile = _plain_size(stored, data, known_size)
        if not profile and _from_jpeg(stored, choose_box, out, data, size):
            return
    cut_out_pixels(whole(stored, data), choose_box, out, data)


def cut_out(
    stored: Stored,
    choose_box: ChooseBox,
    out: np.ndarray,
    data: DataSpec = _AS_STORED,
    known_size: np.ndarray | None = None,
) -> None:
    """Resamples a part of the image into `out`, and only once. It is for images that are not cropped again."""
    if isinstance(stored, np.ndarray):
        cut_out_pixels(stored, choose_box, out, data)
        return
    size, profile = _plain_size(stored, data, np.zeros(2, int) if known_size is None else known_size)
    if _from_jpeg(stored, choose_box, out, data, size):
        colours.to_srgb(out, profile)
    else:
        _from_image(decode(stored, out.shape[2], data, _least_decoded(data)), choose_box, out, data)


def cut_out_pixels(pixels: np.ndarray, choose_box: ChooseBox, out: np.ndarray, data: DataSpec) -> None:
    size = (pixels.shape[1], pixels.shape[0])
    is_cubic = data.interpolation == Interpolation.BICUBIC
    if not _fill(out, choose_box(*size), size, functools.partial(photos.cut_out_pixels, pixels, is_cubic=is_cubic)):
        _from_image(_as_image(pixels, out.shape[2]), choose_box, out, data)


def load(source: Path | bytes | Image.Image, data: DataSpec) -> np.ndarray:
    out = np.empty(data.shape, np.uint8)
    image = decode(source, data.shape[2], data, _least_decoded(data))
    _from_image(image, functools.partial(central_box, data), out, data)
    return out


def check_decodes(content: bytes) -> None:
    """A JPEG file is read to its end even where it is decoded at an eighth of its size."""
    decode(content, 1, _AS_STORED, 1)


def as_png_or_jpeg(content: bytes, data: DataSpec) -> bytes:
    """The file itself, or a PNG file of its pixels."""
    if content.startswith((b"\x89PNG", b"\xff\xd8")):
        return content
    decode(content, peek(content)[2], data).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()
