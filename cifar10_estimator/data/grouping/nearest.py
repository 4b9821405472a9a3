"""Each row's nearest other rows, in a time that grows about as their number does."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_EXACT, _LEAF, _TREES = 8192, 2048, 4
_ROWS_AT_ONCE, _SAMPLED = 1024, 256


class Neighbours(NamedTuple):
    """[rows, neighbours], from the nearest on."""

    rows: np.ndarray
    distances: np.ndarray  # one minus the cosine


def to_length_one(rows: np.ndarray) -> np.ndarray:
    """In place."""
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-12)[:, None]
    return rows


def of_length_one(rows: np.ndarray) -> np.ndarray:
    return to_length_one(rows.astype(np.float32))


def _least(rows: np.ndarray, distances: np.ndarray, count: int) -> Neighbours:
    kept = np.argpartition(distances, count - 1)[:, :count]
    kept = np.take_along_axis(kept, np.argsort(np.take_along_axis(distances, kept, 1), kind="stable"), 1)
    return Neighbours(np.take_along_axis(rows, kept, 1), np.take_along_axis(distances, kept, 1))


def _joined(one: Neighbours, other: Neighbours) -> Neighbours:
    """A neighbour that both have counts once."""
    rows, distances = np.hstack([one.rows, other.rows]), np.hstack([one.distances, other.distances])
    order = np.argsort(rows, kind="stable")
    rows, distances = np.take_along_axis(rows, order, 1), np.take_along_axis(distances, order, 1)
    distances[:, 1:][rows[:, 1:] == rows[:, :-1]] = np.inf
    return _least(rows, distances, one.rows.shape[1])


def _leaves(vectors: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halves the rows along a direction in which they vary much. Near rows mostly stay together."""
    if len(rows) <= _LEAF:
        yield rows
        return
    sample = vectors[rng.choice(rows, _SAMPLED)]
    sample -= sample.mean(0)
    direction = sample.T @ (sample @ sample[0])
    chunks = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
    order = np.argsort(np.concatenate([vectors[chunk] @ direction for chunk in chunks]), kind="stable")
    for half in np.array_split(rows[order], 2):
        yield from _leaves(vectors, half, rng)


def nearest(vectors: np.ndarray, count: int) -> Neighbours:
    """`vectors` have length one. Among many, each is compared only with those that share a leaf of a few trees."""
    everything, count = np.arange(len(vectors), dtype=np.int32), min(count, len(vectors) - 1)
    found = Neighbours(np.full((len(vectors), count), -1, np.int32), np.full((len(vectors), count), np.inf, np.float32))
    leaves, rng = [everything], np.random.default_rng(0)
    if len(vectors) > _EXACT:
        leaves = [leaf for _ in range(_TREES) for leaf in _leaves(vectors, everything, rng)]
    for leaf in leaves:
        others = vectors[leaf]
        for start in range(0, len(leaf), _ROWS_AT_ONCE):
            own = leaf[start : start + _ROWS_AT_ONCE]
            distances = np.maximum(1 - vectors[own] @ others.T, 0)
            distances[np.arange(len(own)), start + np.arange(len(own))] = np.inf
            in_leaf = _least(np.broadcast_to(leaf, distances.shape), distances, count)
            found.rows[own], found.distances[own] = _joined(Neighbours(found.rows[own], found.distances[own]), in_leaf)
    return found
