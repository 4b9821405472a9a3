"""An export's decoder sees each PNG and JPEG file as `predict` does."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from cifar10_estimator.compat import tf
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.photos import images
from cifar10_estimator.exports import decoding
from tests.data.profiles import CURVES, wide_gamut

RNG = np.random.default_rng(0)
PHOTO = Image.fromarray(RNG.integers(0, 256, (5, 6, 4), np.uint8)).resize((24, 16), Image.BICUBIC)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(colour_type, bits, transparent):
    """Written by hand, as Pillow writes only some of the kinds."""
    channels = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[colour_type]
    values = RNG.integers(0, 2**bits, (4, 6, channels)).repeat(4, 0).repeat(4, 1)
    lines = [np.packbits(line.reshape(-1, 1) >> np.arange(bits)[::-1] & 1).tobytes() for line in values]
    chunks = {b"IHDR": struct.pack(">IIBBBBB", 24, 16, bits, colour_type, 0, 0, 0)}
    chunks |= {b"PLTE": RNG.bytes(3 * 2**bits)} if colour_type == 3 else {}
    if transparent:
        chunks[b"tRNS"] = RNG.bytes(2**bits) if colour_type == 3 else values[8, 12].astype(">u2").tobytes()
    chunks |= {b"IDAT": zlib.compress(b"".join(b"\0" + line for line in lines)), b"IEND": b""}
    packed = (struct.pack(f">I4s{len(c)}sI", len(c), kind, c, zlib.crc32(kind + c)) for kind, c in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(packed)


def exif(orientation, order):
    entries = struct.pack(f"{order}HHHIHHHHIHHI", 2, 0x0100, 3, 1, 24, 0, 0x0112, 3, 1, orientation, 0, 0)
    return b"Exif\0\0" + {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8) + entries


def files():
    depths = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}
    for colour_type, bits in ((kind, bits) for kind, own in depths.items() for bits in own):
        for transparent in (False, True)[: 1 + (colour_type < 4)]:
            yield f"png of type {colour_type}, {bits} bits, tRNS {transparent}", png(colour_type, bits, transparent)
    for mode in ("L", "RGB", "CMYK"):
        for progressive in (False, True):
            yield f"{mode} jpeg {progressive}", saved(PHOTO.convert(mode), "JPEG", progressive=progressive)
    colours, xmp, text = PHOTO.convert("RGB"), b'<x tiff:Orientation="6"/>', PngImagePlugin.PngInfo()
    for orientation in range(10):
        for kind, order in (("JPEG", "<"), ("JPEG", ">"), ("PNG", ">")):
            yield f"{kind} turned {orientation}{order}", saved(colours, kind, exif=exif(orientation, order))
    text.add_itxt("XML:com.adobe.xmp", xmp)
    yield "png turned by xmp", saved(colours, "PNG", pnginfo=text)
    yield "jpeg turned by xmp", saved(colours, "JPEG", xmp=xmp)
    for compressed in (False, True):
        text, digits = PngImagePlugin.PngInfo(), exif(6 + compressed, "<").hex("\n", -36)
        text.add_text("Comment", "made by ImageMagick", zip=compressed)
        text.add_text("Raw profile type exif", f"\nexif\n      44\n{digits}\n", zip=compressed)
        yield f"png turned by a text chunk {compressed}", saved(colours, "PNG", pnginfo=text)
    yield "exif outranks xmp", saved(colours, "JPEG", xmp=xmp, exif=exif(3, "<"))


@pytest.mark.parametrize(
    "data",
    [
        DataSpec((16, 24, 3), ()),
        DataSpec((10, 10, 1), (), 0.875),
        DataSpec((70, 60, 3), (), 0.9, "bicubic"),
        DataSpec((21, 21, 3), (), resize="pad", pixel_range=(9000, 50000), to_srgb=True),
        DataSpec((20, 20, 3), (), 0.8, resize="pad"),
        DataSpec((9, 30, 1), (), resize="squash"),
    ],
)
def test_every_kind_of_file(data):
    decode = decoding.decoder(data)
    errors = {
        name: np.abs(decode(tf.constant([file]))[0].numpy().astype(int) - images.load(file, data)).max()
        for name, file in files()
    }
    assert {name: error for name, error in errors.items() if error > 2} == {}


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("curve", CURVES)
def test_colour_profiles(kind, curve):
    data, file = (
        DataSpec((16, 24, 3), (), to_srgb=True),
        saved(PHOTO.convert("RGB"), kind, icc_profile=wide_gamut(curve)),
    )
    served = decoding.decoder(data)(tf.constant([file]))[0].numpy().astype(int)
    assert np.abs(served - images.load(file, data)).max() <= 2 < np.abs(served - Image.open(io.BytesIO(file))).mean()


@pytest.mark.parametrize(
    ("kind", "words"), [("PNG", "limit of 120,000,000"), ("JPEG", "limit of 120,000,000"), ("GIF", "not a PNG")]
)
def test_a_small_file_of_too_many_pixels_is_refused(kind, words):
    with pytest.raises(tf.errors.InvalidArgumentError, match=words):
        decoding.decoder(DataSpec((16, 24, 3), ()))(tf.constant([saved(Image.new("L", (12001, 10000)), kind)]))
