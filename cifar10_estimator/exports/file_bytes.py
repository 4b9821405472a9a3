"""A PNG or JPEG file's headers, read by plain TensorFlow ops."""

import numpy as np

from cifar10_estimator.compat import Tensor, tf

ABSENT = -1


class File:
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
        return tf.where(place < self.size, place + 8, ABSENT)

    def jpeg_segment(self, marker: bytes, beginning: bytes) -> Tensor:
        """Where the first segment with that marker goes on after such a beginning."""

        def is_it(at: Tensor) -> Tensor:
            return self.has(at, marker) & self.has(at + 4, beginning)

        (place,) = tf.while_loop(
            lambda at: self.has(at, b"\xff") & ~self.has(at, b"\xff\xda") & ~is_it(at),  # up to the pixels
            lambda at: [at + tf.where(self.has(at, b"\xff\xff"), tf.constant(1, tf.int64), 2 + self.number(at + 2, 2))],
            [tf.constant(2, tf.int64)],
        )
        return tf.where(is_it(place), place + 4 + len(beginning), ABSENT)

    def rest(self, place: Tensor) -> Tensor:
        return self.content[tf.where(place > ABSENT, place, self.size) :]
