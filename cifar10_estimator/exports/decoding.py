"""PNG and JPEG files to pixels, in plain TensorFlow ops, as data/photos/images.py does it with Pillow."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import Interpolation, Resize
from cifar10_estimator.data.contract import DataSpec, Range
from cifar10_estimator.data.photos.images import PIXEL_LIMIT
from cifar10_estimator.exports.file_bytes import ABSENT, File
from cifar10_estimator.exports.profiles import to_srgb

_ORIENTATION_TAG = 0x0112
_MOST_EXIF_TEXT = 2**17  # bytes; compressed ones may grow a thousand times
_EXIF_AS_TEXT = b"Raw profile type exif\0"


def _exif_as_text(encoded: Tensor, file: File, place: Tensor) -> Tensor:
    """ImageMagick writes three lines of heading and then hexadecimal digits, in a chunk that may be compressed."""
    is_compressed = file.has(place - 4, b"zTXt")
    skipped = len(_EXIF_AS_TEXT) + tf.cast(is_compressed, tf.int64)
    stored = tf.strings.substr(encoded, place + skipped, file.number(place - 8, 4) - skipped)
    text = tf.cond(is_compressed, lambda: tf.io.decode_compressed(stored, "ZLIB"), lambda: stored)
    text = tf.strings.substr(text, 0, 2 * _MOST_EXIF_TEXT)
    digits = tf.io.decode_raw(tf.strings.regex_replace(text, r"\A(.*\n){3}|\s", ""), tf.uint8)
    digits = tf.cast(digits[: tf.size(digits) // 2 * 2], tf.int32)
    return tf.cast(tf.reduce_sum(tf.reshape(digits % 16 + digits // 64 * 9, [-1, 2]) * [16, 1], 1), tf.uint8)


def _png_exif(encoded: Tensor, file: File) -> Tensor:
    own = file.png_chunk(b"eXIf")
    as_text = file.png_chunk(b"tEXt" + _EXIF_AS_TEXT, b"zTXt" + _EXIF_AS_TEXT)
    is_text = (own <= ABSENT) & (as_text > ABSENT) & (file.number(as_text - 8, 4) <= _MOST_EXIF_TEXT)
    return tf.cond(is_text, lambda: _exif_as_text(encoded, file, as_text), lambda: file.rest(own))


def _orientation(encoded: Tensor, file: File) -> Tensor:
    """From 1 to 8, by the EXIF data with which `file` begins or, failing that, by the image's XMP."""
    exif = 6 * tf.cast(file.has(0, b"Exif\0\0"), tf.int64)
    little = file.has(exif, b"II")
    table = exif + file.number(exif + 4, 4, little)
    count = tf.where(little | file.has(exif, b"MM"), file.number(table, 2, little), 0)
    entries = table + 2 + 12 * tf.range(count, dtype=tf.int64)
    is_long = tf.equal(file.number(entries + 2, 2, little), 4)
    values = tf.where(is_long, file.number(entries + 8, 4, little), file.number(entries + 8, 2, little))
    from_exif = tf.boolean_mask(values, tf.equal(file.number(entries, 2, little), _ORIENTATION_TAG))

    after = tf.strings.substr(tf.raw_ops.StringSplitV2(input=[encoded], sep="tiff:Orientation").values[1:], 0, 3)
    digits = tf.boolean_mask(after, tf.strings.regex_full_match(after, r'="[1-8]|>[1-8]<'))
    from_xmp = tf.strings.to_number(tf.strings.regex_replace(digits, r"\D", ""), tf.int64)
    found = tf.concat([from_exif, from_xmp, [1]], 0)[0]
    return tf.where((found >= 1) & (found <= 8), found, 1)


def _upright(image: Tensor, orientation: Tensor) -> Tensor:
    image = tf.cond(orientation >= 5, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    flips = [tf.reduce_any(tf.equal(orientation, each)) for each in ([3, 4, 7, 8], [2, 3, 6, 7])]  # of rows, of columns
    return tf.reverse(image, tf.boolean_mask([0, 1], flips))


def _within_limit(encoded: Tensor, sides: Tensor) -> Tensor:
    """The file, once its header is known to ask for no more memory than `predict` would give it."""
    message = f"The image is larger than the limit of {PIXEL_LIMIT:,} pixels."
    with tf.control_dependencies([tf.Assert(tf.reduce_prod(tf.cast(sides, tf.float64)) <= PIXEL_LIMIT, [message])]):
        return tf.identity(encoded)


def _png(encoded: Tensor, file: File, pixel_range: Range | None, drops_alpha: bool) -> tuple[Tensor, Tensor]:
    # TensorFlow's PNG decoder takes other formats too, whose sizes are not where a PNG file has them.
    is_png = file.has(0, b"\x89PNG\r\n\x1a\n") & file.has(12, b"IHDR")
    with tf.control_dependencies([tf.Assert(is_png, ["The image is not a PNG or JPEG file."])]):
        encoded = _within_limit(encoded, file.number([16, 20], 4))

    def decoded(channels: int) -> Tensor:
        if not pixel_range:
            return tf.io.decode_png(encoded, channels)
        lows, highs = np.array([*[pixel_range] * 3, (0, 65535)][:channels], np.float32).T

        def scaled() -> Tensor:
            values = tf.cast(tf.io.decode_png(encoded, channels, tf.uint16), tf.float32)
            return tf.saturate_cast(tf.round((values - lows) * (255 / (highs - lows))), tf.uint8)

        # Pillow reads grey with alpha at 8 bits.
        is_deep = tf.equal(bits, 16) & tf.not_equal(colour_type, 4)
        return tf.cond(is_deep, scaled, lambda: tf.io.decode_png(encoded, channels))

    def over_white() -> Tensor:
        pixels = decoded(4)
        darkness, opacity = (tf.cast(part, tf.uint16) for part in (255 - pixels[..., :3], pixels[..., 3:]))
        return 255 - tf.cast((darkness * opacity + 127) // 255, tf.uint8)

    # The alpha that TensorFlow makes up for a file without any is right only at 8 bits.
    bits, colour_type = file.number(24, 1), file.number(25, 1)
    has_alpha = (file.png_chunk(b"tRNS") > ABSENT) & (bits < 16)
    if not drops_alpha:
        has_alpha |= colour_type >= 4
    return tf.cond(has_alpha, over_white, lambda: decoded(3)), _png_exif(encoded, file)


def _jpeg(encoded: Tensor, file: File) -> tuple[Tensor, Tensor]:
    encoded = _within_limit(encoded, tf.io.extract_jpeg_shape(encoded, tf.int64)[:2])
    return tf.io.decode_jpeg(encoded, 3, dct_method="INTEGER_ACCURATE"), file.rest(
        file.jpeg_segment(b"\xff\xe1", b"Exif\0\0")
    )


def _traced(function: Callable[..., Tensor], *specs: Any) -> Callable[..., Tensor]:
    """A tf.function would be traced again in each export's graph, which takes seconds."""
    with tf.Graph().as_default():
        return tf.function(function, autograph=False).get_concrete_function(*specs)


@functools.lru_cache(4)
def _colours(pixel_range: Range | None, drops_alpha: bool) -> Callable[[Tensor], Tensor]:
    """From a file to its RGB pixels: upright, with anything transparent laid over white."""

    def decode(encoded: Tensor) -> Tensor:
        file = File(tf.io.decode_raw(encoded, tf.uint8))
        image, exif = tf.cond(
            tf.io.is_jpeg(encoded), lambda: _jpeg(encoded, file), lambda: _png(encoded, file, pixel_range, drops_alpha)
        )
        return _upright(image, _orientation(encoded, File(exif)))

    return _traced(decode, tf.TensorSpec([], tf.string))


@functools.cache
def _to_srgb() -> Callable[[Tensor, Tensor], Tensor]:
    return _traced(to_srgb, tf.TensorSpec([], tf.string), tf.TensorSpec([None, None, 3], tf.uint8))


def _centre(image: Tensor, data: DataSpec) -> Tensor:
    rows, columns, channels = data.shape
    size = tf.cast(tf.shape(image)[:2], tf.float32)
    target = tf.constant([rows, columns], tf.float32)
    fit = {Resize.CROP: tf.reduce_max, Resize.PAD: tf.reduce_min, Resize.SQUASH: tf.identity}[Resize(data.resize)]
    scale = fit(target / size) / data.crop_fraction
    seen = tf.minimum(size, target / scale)  # of the image, and then what that fills of the result
    filled = tf.maximum(tf.floor(seen * scale + 0.5001), 1)
    scale, filled, margins = filled / seen, tf.cast(filled, tf.int32), tf.cast(target - filled, tf.int32)
    shift = (seen - size) * scale / 2

    def along(axis: int, pixels: Tensor) -> Tensor:
        is_own = np.arange(2) == axis
        resized = tf.raw_ops.ScaleAndTranslate(
            images=pixels,
            size=tf.where(is_own, filled, tf.shape(pixels)[1:3]),
            scale=tf.where(is_own, scale, 1.0),
            translation=tf.where(is_own, shift, 0.0),
            kernel_type="keyscubic" if data.interpolation == Interpolation.BICUBIC else "triangle",
        )
        return tf.clip_by_value(resized, 0, 255)

    # Pillow clips a cubic's overshoot after each pass, so their order matters. This is how it chooses it.
    excess = tf.shape(image)[:2] - filled
    goes_down_first = excess[0] > tf.maximum(0, 2 * excess[1])
    image = tf.reduce_sum(tf.cast(image, tf.float32) * [0.299, 0.587, 0.114], 2, True) if channels == 1 else image
    resized = tf.cond(goes_down_first, lambda: along(1, along(0, image[None])), lambda: along(0, along(1, image[None])))
    padded = tf.pad(resized[0], tf.pad(tf.stack([margins // 2, margins - margins // 2], 1), [(0, 1), (0, 0)]))
    return tf.ensure_shape(tf.cast(tf.round(padded), tf.uint8), data.shape)


@functools.lru_cache(4)
def decoder(data: DataSpec) -> Callable[[Tensor], Tensor]:
    """From a batch of files to a batch of images. It is traced once, however often a run exports."""
    colours, output = _colours(data.pixel_range, data.drops_alpha), tf.TensorSpec(data.shape, tf.uint8)
    converted = _to_srgb() if data.to_srgb and data.shape[2] == 3 else lambda _, pixels: pixels

    @tf.autograph.experimental.do_not_convert
    def one(encoded: Tensor) -> Tensor:
        return tf.ensure_shape(converted(encoded, _centre(colours(encoded), data)), data.shape)

    return _traced(lambda files: tf.map_fn(one, files, fn_output_signature=output), tf.TensorSpec([None], tf.string))
