"""Weights, gradients and slots travel as a few long vectors, not as hundreds of small tensors."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.contract import Values

LARGE = 2**19  # numbers, or 2 MiB: enough to hide a transfer's latency


@dataclass(frozen=True)
class Vector:
    """Named arrays end to end. It goes by its first member's name, and a lone member keeps its shape."""

    shapes: Mapping[str, tuple[int, ...]]
    dtype: Any = np.float32
    is_merged: bool = True  # an update then sees it as one large entry, and not by its members

    @property
    def first(self) -> str:
        return next(iter(self.shapes))

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[self.first] if len(self.shapes) == 1 else (self.size,)

    @property
    def spans(self) -> dict[str, slice]:
        ends = itertools.accumulate(self.sizes)
        return {name: slice(end - size, end) for name, size, end in zip(self.shapes, self.sizes, ends)}

    def join(self, values: Mapping[str, Tensor]) -> Tensor:
        return values[self.first] if len(self.shapes) == 1 else concatenated(values[name] for name in self.shapes)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.shapes, in_shapes(vector, list(self.shapes.values()))))

    def join_arrays(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([values[name] for name in self.shapes], axis=None).reshape(self.shape)

    def split_arrays(self, vector: np.ndarray) -> Values:
        return {name: np.ravel(vector)[span].reshape(self.shapes[name]) for name, span in self.spans.items()}


def concatenated(tensors: Iterable[Tensor]) -> Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def in_shapes(vector: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """Undoes `concatenated`."""
    pieces = tf.split(vector, list(map(math.prod, shapes))) if len(shapes) > 1 else [vector]
    return [piece if piece.shape == shape else tf.reshape(piece, shape) for piece, shape in zip(pieces, shapes)]


def group_by_kind(
    shapes: Mapping[str, tuple[int, ...]], kind_of: Callable[[str], Hashable], most: float = LARGE
) -> list[Vector]:
    """Arrays of one kind share a vector, up to `most` numbers. A larger one is alone, so it is never copied."""
    groups: list[dict[str, tuple[int, ...]]] = []
    filling: dict[Hashable, dict[str, tuple[int, ...]]] = {}
    for name, shape in shapes.items():
        kind, size = kind_of(name), math.prod(shape)
        if size >= most:
            groups.append({name: shape})
        elif kind in filling and Vector(filling[kind]).size + size <= most:
            filling[kind][name] = shape
        else:
            filling[kind] = {name: shape}
            groups.append(filling[kind])
    return [Vector(group) for group in groups]


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    return tf.device(tensor.device) if tensor.device else contextlib.nullcontext()


def squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    by_device = defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor)
    halves = []
    for own in by_device.values():
        with on_device_of(own[0]):  # only one number leaves each device
            halves.append(tf.reduce_sum([tf.nn.l2_loss(tensor) for tensor in own]))
    return 2 * tf.reduce_sum(halves) if halves else tf.constant(0.0)
