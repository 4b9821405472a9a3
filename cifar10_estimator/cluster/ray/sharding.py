"""Which actor holds which part of a run's state."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cifar10_estimator.errors import UserError
from cifar10_estimator.models.contract import Model, Values, trainable_shapes
from cifar10_estimator.optim.contract import Coupling
from cifar10_estimator.optim.transforms import Chain, OnWorker
from cifar10_estimator.optim.update import Update, blank, owner_of
from cifar10_estimator.towers.vectors import Vector


class Piece(NamedTuple):
    """The part of one array that a shard holds."""

    in_array: slice
    in_shard: slice
    shape: tuple[int, ...]  # the array's own if the piece is all of it; otherwise flat


def cuts_of(vector: Vector, shards: int, between_arrays: bool) -> list[int]:
    """Where shards begin and end, as evenly as can be. There are fewer shards if some would be empty."""
    cuts = [vector.size * number // shards for number in range(shards + 1)]
    if between_arrays:
        edges = [0, *(span.stop for span in vector.spans.values())]
        cuts = [min(edges, key=lambda edge: abs(edge - cut)) for cut in cuts]
    return sorted(set(cuts))


def pieces_of(vector: Vector, low: int, high: int) -> dict[str, Piece]:
    """Of the arrays that reach into the shard between two cuts."""
    pieces = {}
    for name, span in vector.spans.items():
        begin, end = max(span.start, low), min(span.stop, high)
        if begin < end:
            shape = vector.shapes[name] if slice(begin, end) == span else (end - begin,)
            pieces[name] = Piece(slice(begin - span.start, end - span.start), slice(begin - low, end - low), shape)
    return pieces


class Sharding:
    """The shards hold all that an update reads and writes. The driver holds the rest, which rarely changes.

    A trainable weight is cut, and each slot of its shape with it. Every shard has a copy of the other entries.
    """

    def __init__(self, model: Model, update: Update, shards: int) -> None:
        if update.coupling is Coupling.WHOLE_MODEL and shards > 1:
            raise UserError("This update needs the whole model in one place, so it cannot be sharded; use --ps=1.")
        self.update = dataclasses.replace(update, on_worker=OnWorker(Chain()), extensions=update.every_step)
        self._shapes = shapes = trainable_shapes(model)
        self.cuts = cuts_of(Vector(shapes), shards, between_arrays=update.coupling is not Coupling.ELEMENTWISE)
        self.pieces = [pieces_of(Vector(shapes), low, high) for low, high in itertools.pairwise(self.cuts)]
        others = self.update.init(blank(shapes))
        statistics = [name for name, spec in model.weights.items() if spec.is_statistic]
        self._owners = {name: owner_of(name, shapes) for name in (*shapes, *others)} | dict.fromkeys(statistics, "")
        self._cut = {
            *shapes,
            *(name for name, value in others.items() if value.shape == shapes.get(self._owners[name])),
        }
        self.shared = [name for name in others if not self._owners[name]]  # workers read these too

    def on_shard(self, number: int, values: Values) -> Values:
        pieces, own = self.pieces[number], {}
        for name, owner in self._owners.items():
            if name in self._cut and owner in pieces:
                own[name] = values[name].ravel()[pieces[owner].in_array].reshape(pieces[owner].shape)
            elif owner in pieces or not owner:
                own[name] = values[name]
        return own

    def on_driver(self, values: Values) -> Values:
        return {name: value for name, value in values.items() if name not in self._owners or name in self.shared}

    def join(self, shards: Sequence[Values]) -> Values:
        """Undoes `on_shard`, for the entries that the shards have given."""
        joined = {}
        for name, owner in self._owners.items():
            if parts := [shard[name] for shard in shards if name in shard]:
                is_cut = name in self._cut
                joined[name] = np.concatenate(parts, axis=None).reshape(self._shapes[owner]) if is_cut else parts[0]
        return joined
