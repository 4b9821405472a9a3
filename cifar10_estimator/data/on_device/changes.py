"""batching/augment.py's and regularisers.py's changes to uint8 images, as tensors. All are gathers or element-wise."""

from collections.abc import Callable

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.data.batching import augment
from cifar10_estimator.data.batching.augment import LEFT, MIRROR, TOP, Augmentation
from cifar10_estimator.data.batching.regularisers import NOISE

ALTERNATING = augment.DRAWS  # the column that follows the common draws


def per_image(values: Tensor, dtype: object) -> Tensor:
    return tf.cast(values, dtype)[:, None, None, None]


def pixels_at(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each image's own. The places are int64 [images, rows or 1, columns or 1], and lie within the image."""
    count, height, width, channels = images.shape
    firsts = tf.range(count, dtype=tf.int64)[:, None, None] * height
    return tf.gather(tf.reshape(images, [-1, channels]), (firsts + rows) * width + columns)


def _to_pixels(values: Tensor) -> Tensor:
    return tf.cast(tf.clip_by_value(tf.math.rint(values), 0, 255), tf.uint8)


def _flip(images: Tensor, mirrored: Tensor) -> Tensor:
    return tf.where(mirrored[:, None, None, None], tf.reverse(images, [2]), images)


def _shift(images: Tensor, draws: Tensor, most: int, reflect: bool = False) -> Tensor:
    places, inside = [], True
    for length, draw, shape in zip(images.shape[1:3], (TOP, LEFT), ([-1, 1], [1, -1])):
        offsets = tf.cast(draws[:, draw] * (2 * most + 1), tf.int64)[:, None, None] - most
        own = tf.reshape(tf.range(length, dtype=tf.int64), shape) + offsets
        inside = (own >= 0) & (own < length) & inside
        places.append(tf.maximum(length - 1 - tf.abs(length - 1 - tf.abs(own)), 0))
    shifted = pixels_at(images, *places)
    return shifted if reflect else tf.where(tf.expand_dims(inside, 3), shifted, tf.zeros([], tf.uint8))


def _between(draws: Tensor, column: int, low: float, high: float) -> Tensor:
    return per_image(low + (high - low) * draws[:, column], tf.float32)


def _crop(images: Tensor, draws: Tensor) -> Tensor:
    return _shift(images, draws, augment.margin(images))


def _flip_by_chance(images: Tensor, draws: Tensor) -> Tensor:
    return _flip(images, draws[:, MIRROR] < 0.5)


def _crop_flip(images: Tensor, draws: Tensor) -> Tensor:
    return _flip_by_chance(_crop(images, draws), draws)


def _alternating_flip(images: Tensor, draws: Tensor) -> Tensor:
    return _flip(_shift(images, draws, augment.half_margin(images), reflect=True), draws[:, ALTERNATING] > 0)


def _cifarnet(images: Tensor, draws: Tensor) -> Tensor:
    pixels, edge = tf.cast(_crop_flip(images, draws), tf.float32), augment.margin(images)
    mean, contrast = tf.reduce_mean(pixels[:, edge:-edge, edge:-edge], [1, 2], True), _between(draws, *augment.CONTRAST)
    return _to_pixels(pixels * contrast + (mean * (1 - contrast) + _between(draws, *augment.STRONG_BRIGHTNESS)))


def _flip_and_recolour(images: Tensor, draws: Tensor) -> Tensor:
    pixels = tf.cast(_flip_by_chance(images, draws), tf.float32)
    saturation, brightness = _between(draws, *augment.SATURATION), _between(draws, *augment.BRIGHTNESS)
    grey = tf.add_n(tf.split(pixels, pixels.shape[3], 3)) / pixels.shape[3]
    return _to_pixels(grey + (pixels - grey) * saturation + brightness)


# (images, their common draws and ALTERNATING) → images. Any other augmentation keeps the whole batch on the host.
AUGMENTATIONS: dict[Augmentation, Callable[[Tensor, Tensor], Tensor]] = {
    augment.unchanged: lambda images, draws: images,
    augment.crop: _crop,
    augment.crop_flip: _crop_flip,
    augment.alternating_flip: _alternating_flip,
    augment.cifarnet: _cifarnet,
    augment.vgg: _flip_by_chance,
    augment.photo: _flip_by_chance,
    augment.inception: _flip_and_recolour,
}


def _in_boxes(images: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each pixel is in its image's box, and which of the box's pixels it is."""
    top, left, bottom, right = (per_image(each, tf.int64) for each in tf.unstack(boxes, axis=1))
    rows, columns = np.arange(images.shape[1])[:, None, None], np.arange(images.shape[2])[:, None]
    inside = (top <= rows) & (bottom > rows) & (left <= columns) & (right > columns)
    return inside, (rows - top) * (right - left) + columns - left


def erase(images: Tensor, boxes: Tensor, starts: Tensor) -> Tensor:
    channels = images.shape[3]
    inside, pixels = _in_boxes(images, boxes)
    places = per_image(starts, tf.int64) + pixels * channels + np.arange(channels)
    return tf.where(inside, tf.gather(NOISE, places % len(NOISE)), images)


def mix(images: Tensor, others: Tensor, blended: Tensor, boxes: Tensor) -> Tensor:
    own = tf.cast(images, tf.float32)
    mixed = _to_pixels(own + per_image(blended, tf.float32) * (tf.cast(others, tf.float32) - own))
    return tf.where(_in_boxes(images, boxes)[0], others, mixed)
