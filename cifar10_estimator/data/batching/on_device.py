"""Gathers and augments a batch where a tower runs, from images that stay there. It gives augment.py's very pixels."""

from collections.abc import Callable

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.data.batching import augment
from cifar10_estimator.data.batching.augment import LEFT, MIRROR, TOP, Augmentation
from cifar10_estimator.data.batching.batches import ALTERNATING, COMMON, POSITION
from cifar10_estimator.data.contract import Batch

# (all images, a batch's choices as Batches.choices gives them) → the batch's images
Gather = Callable[[Tensor, Batch], Tensor]


def _sources(length: int, draw: Tensor, most: int, mirrored: Tensor | None = None) -> Tensor:
    """Along one axis, where each example's pixels come from. That may be up to `most` outside the image."""
    places = tf.range(length, dtype=tf.int64)[None]
    if mirrored is not None:
        places = tf.where(mirrored[:, None], length - 1 - places, places)
    return places + tf.cast(draw * (2 * most + 1), tf.int64)[:, None] - most


def _shift(images: Tensor, choices: Batch, most: int, mirrored: Tensor | None, reflect: bool = False) -> Tensor:
    _, height, width, channels = images.shape
    rows = _sources(height, choices[COMMON][:, TOP], most)[:, :, None]
    columns = _sources(width, choices[COMMON][:, LEFT], most, mirrored)[:, None, :]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)

    def reflected(places: Tensor, length: int) -> Tensor:
        return tf.maximum(length - 1 - tf.abs(length - 1 - tf.abs(places)), 0)

    # One gather of pixels does it all, which XLA fuses into whatever reads the batch.
    pixels = (choices[POSITION][:, None, None] * height + reflected(rows, height)) * width + reflected(columns, width)
    shifted = tf.gather(tf.reshape(images, [-1, channels]), pixels)
    return shifted if reflect else tf.where(inside[..., None], shifted, tf.zeros([], tf.uint8))


def _unchanged(images: Tensor, choices: Batch) -> Tensor:
    return tf.gather(images, choices[POSITION])


def _crop(images: Tensor, choices: Batch) -> Tensor:
    return _shift(images, choices, augment.margin(images), None)


def _crop_flip(images: Tensor, choices: Batch) -> Tensor:
    return _shift(images, choices, augment.margin(images), choices[COMMON][:, MIRROR] < 0.5)


def _alternating_flip(images: Tensor, choices: Batch) -> Tensor:
    return _shift(images, choices, augment.half_margin(images), choices[ALTERNATING], reflect=True)


# Any other augmentation runs on the host. One that computes with floats would round differently on each device.
GATHERS: dict[Augmentation, Gather] = {
    augment.unchanged: _unchanged,
    augment.crop: _crop,
    augment.crop_flip: _crop_flip,
    augment.alternating_flip: _alternating_flip,
}
