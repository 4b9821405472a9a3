"""PNG and JPEG files to pixels, in plain TensorFlow ops, as data/photos/images.py does it with Pillow."""

import functools
from collections.abc import Callable

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import Interpolation
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.photos.images import PIXEL_LIMIT

_ORIENTATION_TAG = 0x0112
_ABSENT = -1
_MOST_EXIF_TEXT = 2**17  # bytes; compressed ones may grow a thousand times
_EXIF_AS_TEXT = b"Raw profile type exif\0"


class _File:
    """Past its end it reads as zeros, so a damaged header fails in the decoder and not here."""

    def __init__(self, content: Tensor) -> None:
        self.content, self.size = tf.pad(content, [(0, 1)]), tf.size(content, tf.int64)

    def _at(self, place: Tensor, count: int) -> Tensor:
        places = tf.expand_dims(tf.cast(place, tf.int64), -1) + np.arange(count)
        return tf.cast(tf.gather(self.content, tf.maximum(tf.minimum(places, self.size), 0)), tf.int64)

    def number(self, place: Tensor, count: int, little_endian: Tensor = False) -> Tensor:
        weights = 256 ** np.arange(count)
        weights = weights[::-1] if little_endian is False else tf.where(little_endian, weights, weights[::-1])
        return tf.reduce_sum(self._at(place, count) * weights, -1)

    def has(self, place: Tensor, text: bytes) -> Tensor:
        return tf.reduce_all(tf.equal(self._at(place, len(text)), list(text)))

    def png_chunk(self, *beginnings: bytes) -> Tensor:
        """Where the content begins of the first chunk whose kind and content begin in one of these ways."""
        (place,) = tf.while_loop(
            lambda at: (at < self.size) & ~tf.reduce_any([self.has(at + 4, each) for each in beginnings]),
            lambda at: [at + 12 + self.number(at, 4)],
            [tf.constant(8, tf.int64)],
        )
        return tf.where(place < self.size, place + 8, _ABSENT)

    def jpeg_exif(self) -> Tensor:
        def is_exif(at: Tensor) -> Tensor:
            return self.has(at, b"\xff\xe1") & self.has(at + 4, b"Exif\0\0")

        (place,) = tf.while_loop(
            lambda at: self.has(at, b"\xff") & ~self.has(at, b"\xff\xda") & ~is_exif(at),  # up to the pixels
            lambda at: [at + tf.where(self.has(at, b"\xff\xff"), tf.constant(1, tf.int64), 2 + self.number(at + 2, 2))],
            [tf.constant(2, tf.int64)],
        )
        return tf.where(is_exif(place), place + 10, _ABSENT)


def _from(file: _File, place: Tensor) -> Tensor:
    return file.content[tf.where(place > _ABSENT, place, file.size) :]


def _exif_as_text(encoded: Tensor, file: _File, place: Tensor) -> Tensor:
    """ImageMagick writes three lines of heading and then hexadecimal digits, in a chunk that may be compressed."""
    is_compressed = file.has(place - 4, b"zTXt")
    skipped = len(_EXIF_AS_TEXT) + tf.cast(is_compressed, tf.int64)
    stored = tf.strings.substr(encoded, place + skipped, file.number(place - 8, 4) - skipped)
    text = tf.cond(is_compressed, lambda: tf.io.decode_compressed(stored, "ZLIB"), lambda: stored)
    text = tf.strings.substr(text, 0, 2 * _MOST_EXIF_TEXT)
    digits = tf.io.decode_raw(tf.strings.regex_replace(text, r"\A(.*\n){3}|\s", ""), tf.uint8)
    digits = tf.cast(digits[: tf.size(digits) // 2 * 2], tf.int32)
    return tf.cast(tf.reduce_sum(tf.reshape(digits % 16 + digits // 64 * 9, [-1, 2]) * [16, 1], 1), tf.uint8)


def _png_exif(encoded: Tensor, file: _File) -> Tensor:
    own, as_text = file.png_chunk(b"eXIf"), file.png_chunk(b"tEXt" + _EXIF_AS_TEXT, b"zTXt" + _EXIF_AS_TEXT)
    is_text = (own <= _ABSENT) & (as_text > _ABSENT) & (file.number(as_text - 8, 4) <= _MOST_EXIF_TEXT)
    return tf.cond(is_text, lambda: _exif_as_text(encoded, file, as_text), lambda: _from(file, own))


def _orientation(encoded: Tensor, file: _File) -> Tensor:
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


def _png(encoded: Tensor, file: _File) -> tuple[Tensor, Tensor]:
    # TensorFlow's PNG decoder takes other formats too, whose sizes are not where a PNG file has them.
    is_png = file.has(0, b"\x89PNG\r\n\x1a\n") & file.has(12, b"IHDR")
    with tf.control_dependencies([tf.Assert(is_png, ["The image is not a PNG or JPEG file."])]):
        encoded = _within_limit(encoded, file.number([16, 20], 4))

    def over_white() -> Tensor:
        pixels = tf.io.decode_png(encoded, 4)
        darkness, opacity = (tf.cast(part, tf.uint16) for part in (255 - pixels[..., :3], pixels[..., 3:]))
        return 255 - tf.cast((darkness * opacity + 127) // 255, tf.uint8)

    # The alpha that TensorFlow makes up for a file without any is right only at 8 bits.
    bits, colour_type = file.number(24, 1), file.number(25, 1)
    has_alpha = (colour_type >= 4) | ((file.png_chunk(b"tRNS") > _ABSENT) & (bits < 16))
    return tf.cond(has_alpha, over_white, lambda: tf.io.decode_png(encoded, 3)), _png_exif(encoded, file)


def _jpeg(encoded: Tensor, file: _File) -> tuple[Tensor, Tensor]:
    encoded = _within_limit(encoded, tf.io.extract_jpeg_shape(encoded, tf.int64)[:2])
    return tf.io.decode_jpeg(encoded, 3, dct_method="INTEGER_ACCURATE"), _from(file, file.jpeg_exif())


def _traced(function: Callable[[Tensor], Tensor], shape: list[int | None]) -> Callable[[Tensor], Tensor]:
    """A tf.function would be traced again in each export's graph, which takes seconds."""
    with tf.Graph().as_default():
        return tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape, tf.string))


@functools.cache
def _colours() -> Callable[[Tensor], Tensor]:
    """From a file to its RGB pixels: upright, with anything transparent laid over white."""

    def decode(encoded: Tensor) -> Tensor:
        file = _File(tf.io.decode_raw(encoded, tf.uint8))
        image, exif = tf.cond(tf.io.is_jpeg(encoded), lambda: _jpeg(encoded, file), lambda: _png(encoded, file))
        return _upright(image, _orientation(encoded, _File(exif)))

    return _traced(decode, [])


def _centre(image: Tensor, data: DataSpec) -> Tensor:
    rows, columns, channels = data.shape
    size, target = tf.cast(tf.shape(image)[:2], tf.float32), tf.constant([rows, columns], tf.float32)
    scale = tf.reduce_max(target / size) / data.crop_fraction

    def along(axis: int, pixels: Tensor) -> Tensor:
        is_own = np.arange(2) == axis
        resized = tf.raw_ops.ScaleAndTranslate(
            images=pixels,
            size=tf.where(is_own, [rows, columns], tf.shape(pixels)[1:3]),
            scale=tf.where(is_own, scale, 1.0),
            translation=tf.where(is_own, (target - size * scale) / 2, 0.0),
            kernel_type="keyscubic" if data.interpolation == Interpolation.BICUBIC else "triangle",
        )
        return tf.clip_by_value(resized, 0, 255)

    # Pillow clips a cubic's overshoot after each pass, so their order matters. This is how it chooses it.
    goes_down_first = size[0] - rows > tf.maximum(0.0, 2 * (size[1] - columns))
    image = tf.reduce_sum(tf.cast(image, tf.float32) * [0.299, 0.587, 0.114], 2, True) if channels == 1 else image
    resized = tf.cond(goes_down_first, lambda: along(1, along(0, image[None])), lambda: along(0, along(1, image[None])))
    return tf.ensure_shape(tf.cast(tf.round(resized[0]), tf.uint8), data.shape)


@functools.lru_cache(4)
def decoder(data: DataSpec) -> Callable[[Tensor], Tensor]:
    """From a batch of files to a batch of images. It is traced once, however often a run exports."""
    colours, output = _colours(), tf.TensorSpec(data.shape, tf.uint8)
    one = tf.autograph.experimental.do_not_convert(lambda encoded: _centre(colours(encoded), data))
    return _traced(lambda files: tf.map_fn(one, files, fn_output_signature=output), [None])
