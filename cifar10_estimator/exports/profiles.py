"""A file's colours to sRGB, in plain TensorFlow ops.

It reads the profiles that cameras and editors write: three primaries and a curve (ICC.1:2022, annex F.3).
"""

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.exports.file_bytes import ABSENT, File

_MOST_BYTES, _MOST_TAGS = 2**16, 100
# The columns are sRGB's primaries under D50, as profiles give them.
_SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)


def _of_png(encoded: Tensor, file: File) -> Tensor:
    """It is compressed, after a name and two zeros."""
    place = file.png_chunk(b"iCCP")
    length = file.number(place - 8, 4)

    def unpacked() -> Tensor:
        skipped = tf.argmin(tf.cast(file.rest(place)[:80], tf.int32)) + 2
        packed = tf.strings.substr(encoded, place + skipped, length - skipped)
        return tf.io.decode_raw(tf.io.decode_compressed(packed, "ZLIB"), tf.uint8)

    return tf.cond((place > ABSENT) & (length <= _MOST_BYTES), unpacked, lambda: tf.zeros([0], tf.uint8))


def _fixed(profile: File, places: Tensor) -> Tensor:
    return tf.cast((profile.number(places, 4) + 2**31) % 2**32 - 2**31, tf.float32) / 2**16


def _curve(profile: File, place: Tensor) -> Tensor:
    """The light of each level: by a formula, by a power alone, or by a table."""
    kind, count = profile.number(place + 8, 2), profile.number(place + 8, 4)
    power, a, b, c, d, e, f = tf.unstack(_fixed(profile, place + 12 + 4 * np.arange(7)))
    e, f = (each * tf.cast(kind >= 4, tf.float32) for each in (e, f))
    formula = tf.where(d <= _LEVELS, tf.maximum(a * _LEVELS + b, 0) ** power + e, c * _LEVELS + f)
    formula = tf.where(kind >= 3, formula, _LEVELS**power)

    spots = _LEVELS * tf.cast(tf.maximum(count - 1, 0), tf.float32)
    entries = place + 12 + 2 * (tf.cast(spots, tf.int64) + np.arange(2)[:, None])
    lower, upper = tf.unstack(tf.cast(profile.number(entries, 2), tf.float32))
    table = (lower + (upper - lower) * (spots - tf.floor(spots))) / 65535
    table = tf.where(count > 1, table, _LEVELS ** tf.where(count > 0, lower[0] / 256, 1.0))
    return tf.where(profile.has(place, b"para"), formula, table)


def to_srgb(encoded: Tensor, pixels: Tensor) -> Tensor:
    """`pixels` are from that file. Without such a profile they stay as they are."""
    file = File(tf.io.decode_raw(encoded, tf.uint8))
    profile = File(
        tf.cond(
            tf.io.is_jpeg(encoded),
            lambda: file.rest(file.jpeg_segment(b"\xff\xe2", b"ICC_PROFILE\0\1"))[1:_MOST_BYTES],
            lambda: _of_png(encoded, file),
        )
    )
    tags = 132 + 12 * tf.range(tf.minimum(profile.number(128, 4), _MOST_TAGS))
    wanted = np.array([[int.from_bytes(name)] for name in (b"rXYZ", b"gXYZ", b"bXYZ", b"gTRC")])
    places = tf.reduce_sum(tf.where(tf.equal(profile.number(tags, 4), wanted), profile.number(tags + 4, 4), 0), 1)

    def converted() -> Tensor:
        matrix = _fixed(profile, places[:3, None] + 8 + 4 * np.arange(3)) @ np.float32(np.linalg.inv(_SRGB).T)
        light = tf.clip_by_value(tf.gather(_curve(profile, places[3]), tf.cast(pixels, tf.int32)) @ matrix, 0, 1)
        levels = tf.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
        return tf.saturate_cast(tf.round(255 * levels), tf.uint8)

    return tf.cond(profile.has(16, b"RGB ") & tf.reduce_all(places > 0), converted, lambda: pixels)
