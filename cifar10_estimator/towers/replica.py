"""One copy of the state, as a step reads and writes it."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any, cast

from cifar10_estimator.compat import Tensor, tf, v1
from cifar10_estimator.towers.vectors import Vector, on_device_of

Layout = Mapping[str, Vector]  # all of the state, by each vector's name
Handles = Mapping[str, Tensor]  # of one replica's variables, by the same names


class Replica(Mapping[str, Tensor]):
    """Each variable is read once, when it is first asked for.

    Handles, unlike variables, can be a traced function's arguments, so one trace serves every replica.
    """

    def __init__(self, layout: Layout, handles: Handles, merged: bool) -> None:
        """If `merged`, a merged vector's name gives all of it, and its other members are absent."""
        self._layout, self._handles = layout, handles
        self._whole = {first for first, vector in layout.items() if merged and vector.is_merged}
        self._vector_of: dict[str, str] = {}
        for first, vector in layout.items():
            self._vector_of |= {first: first} if first in self._whole else dict.fromkeys(vector.shapes, first)
        self._entries: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._entries:
            first = self._vector_of[name]
            vector, handle = self._layout[first], self._handles[first]
            with on_device_of(handle):
                value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=vector.dtype)
            value.set_shape(vector.shape)
            self._entries |= {first: value} if first in self._whole else vector.split(value)
        return self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._vector_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._vector_of)

    def __len__(self) -> int:
        return len(self._vector_of)

    def write(self, changes: dict[str, Tensor], contended: bool = False) -> list[Any]:
        """Returns the ops that write, which follow every read. If `contended`, other workers write meanwhile."""
        values = {}
        for first in dict.fromkeys(self._vector_of[name] for name in changes):
            is_whole = first in self._whole
            latest = ChainMap(changes, cast(dict[str, Tensor], self))
            values[first] = changes[first] if is_whole else self._layout[first].join(latest)
        writes = []
        for first, value in values.items():
            handle = self._handles[first]
            with (
                on_device_of(handle),
                tf.control_dependencies([self._entries[first]] if first in self._entries else []),
            ):
                if contended and self._layout[first].shape:  # so that another worker's update in between is kept
                    writes.append(tf.raw_ops.AssignAddVariableOp(resource=handle, value=value - self[first]))
                else:
                    writes.append(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
        return writes


def _beside_largest_input(op: Any) -> str:
    placed = [x for x in op.inputs if x.device]
    return op.device or (max(placed, key=lambda x: x.shape.num_elements() or 0).device if placed else "")


def is_spread(handles: Handles) -> bool:
    return len({handle.device for handle in handles.values()}) > 1


def beside(handles: Handles) -> contextlib.AbstractContextManager[Any]:
    """Places ops where a replica lives. If it is spread, each goes to its data, and only numbers cross between."""
    if not is_spread(handles):
        return on_device_of(next(iter(handles.values())))
    return contextlib.nullcontext() if tf.executing_eagerly() else v1.device(_beside_largest_input)
