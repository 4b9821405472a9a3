"""What augmentations are made of. Each takes a whole batch of images, as a tensor, and is a gather or element-wise."""

from cifar10_estimator.compat import Tensor, tf


def per_image(values: Tensor, dtype: object) -> Tensor:
    return tf.cast(values, dtype)[:, None, None, None]


def to_pixels(values: Tensor) -> Tensor:
    return tf.cast(tf.clip_by_value(tf.math.rint(values), 0, 255), tf.uint8)


def pixels_at(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each image's own. The places are int64 [images, rows or 1, columns or 1], and lie within the image."""
    count, height, width, channels = images.shape
    firsts = tf.range(count, dtype=tf.int64)[:, None, None] * height
    return tf.gather(tf.reshape(images, [-1, channels]), (firsts + rows) * width + columns)


def mirror(images: Tensor, chosen: Tensor) -> Tensor:
    return tf.where(per_image(chosen, tf.bool), tf.reverse(images, [2]), images)


def turn(images: Tensor, by_half: Tensor, by_quarter: Tensor | None) -> Tensor:
    """Only square images can be turned by a quarter."""
    images = tf.where(per_image(by_half, tf.bool), tf.reverse(images, [1, 2]), images)
    if by_quarter is None:
        return images
    return tf.where(per_image(by_quarter, tf.bool), tf.reverse(tf.transpose(images, [0, 2, 1, 3]), [1]), images)


def shift(images: Tensor, down: Tensor, across: Tensor, reflect: bool) -> Tensor:
    """Takes each pixel from that many places further on. Beyond the edge is black, or the image's reflection."""
    height, width = images.shape[1:3]
    rows = tf.range(height, dtype=tf.int64)[:, None] + down[:, None, None]
    columns = tf.range(width, dtype=tf.int64) + across[:, None, None]
    shifted = pixels_at(images, _reflected(rows, height), _reflected(columns, width))
    if reflect:
        return shifted
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return tf.where(is_inside[..., None], shifted, tf.zeros([], tf.uint8))


def _reflected(places: Tensor, length: int) -> Tensor:
    last = length - 1
    return tf.maximum(last - tf.abs(last - tf.abs(places)), 0)
