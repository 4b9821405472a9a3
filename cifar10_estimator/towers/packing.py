"""Weights and gradients travel as a few flat buckets, not as hundreds of small tensors."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from cifar10_estimator.compat import Tensor, tf

BUCKET_FLOATS = 2**19  # 2 MiB: large enough to hide a transfer's latency


@dataclass(frozen=True)
class Bucket:
    shapes: dict[str, tuple[int, ...]]

    @property
    def first(self) -> str:
        return next(iter(self.shapes))

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    def pack(self, value_of: Callable[[str], Tensor]) -> Tensor:
        return tf.concat([tf.reshape(value_of(name), [-1]) for name in self.shapes], 0)

    def unpack(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = tf.split(flat, self.sizes) if len(self.shapes) > 1 else [flat]
        return {
            name: piece if len(shape) == 1 else tf.reshape(piece, shape)
            for (name, shape), piece in zip(self.shapes.items(), pieces)
        }


def make_buckets(shapes: Mapping[str, tuple[int, ...]], group_of: Callable[[str], Hashable]) -> list[Bucket]:
    """Only variables of one group share a bucket. A large one is alone, so it is never copied."""
    buckets: list[Bucket] = []
    filling: dict[Hashable, Bucket] = {}
    for name, shape in shapes.items():
        group, size = group_of(name), math.prod(shape)
        if size >= BUCKET_FLOATS:
            buckets.append(Bucket({name: shape}))
        elif group in filling and sum(filling[group].sizes) + size <= BUCKET_FLOATS:
            filling[group].shapes[name] = shape
        else:
            filling[group] = Bucket({name: shape})
            buckets.append(filling[group])
    return buckets


def unpack_all(buckets: Sequence[Bucket], flats: Sequence[Tensor]) -> dict[str, Tensor]:
    return {name: value for bucket, flat in zip(buckets, flats) for name, value in bucket.unpack(flat).items()}


def squared_norm(flats: Sequence[Tensor]) -> Tensor:
    halves = []
    for flat in flats:
        with tf.device(flat.device or None):  # only a number leaves the bucket's device
            halves.append(tf.nn.l2_loss(flat))
    return 2 * tf.add_n(halves)
