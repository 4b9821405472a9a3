"""How alike an image and its nearest neighbours are, against images of other subjects.

No fixed distance would suit both tiles and faces. So each is divided by the distance at which strangers begin.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cifar10_estimator.data.grouping.nearest import Neighbours, nearest, to_length_one

_NEIGHBOURS = 30  # the last is taken for a stranger
# In a long video even that is none. So strangers begin no nearer than this share of the distance to its classmates.
_LEAST_OF_EMBEDDINGS, _LEAST_OF_THUMBNAILS, _CLASSMATES = 0.4, 0.05, 16
_UNLIKE_THUMBNAILS = 0.2  # those that are further apart show nothing, however far the strangers are
_MIDDLE = 0.6  # of a thumbnail's half side: the deviation of its pixels' weights
_ROUNDING = 1e-5  # so that it does not tell apart images that all look the same
_ROWS_AT_ONCE = 256

Distances = Callable[[np.ndarray, np.ndarray], np.ndarray]  # some rows, and others [rows, count] for each


class Likeness(NamedTuple):
    """[images, neighbours], from the nearest on."""

    rows: np.ndarray
    ratios: np.ndarray  # 0 for the same image, and about 1 for a stranger


def classmates(classes: np.ndarray, count: int) -> np.ndarray:
    """For each image, so many others of its class, drawn at random. One that has none gets itself."""
    order = np.argsort(classes, kind="stable")
    sizes = np.bincount(classes)
    starts, own_sizes = (np.cumsum(sizes) - sizes)[classes, None], sizes[classes, None]
    places = np.argsort(order)[:, None] - starts
    steps = np.random.default_rng(0).integers(1, np.maximum(2, own_sizes), (len(classes), count))
    return order[starts + (places + steps) % own_sizes]


def _measured(distances: Distances, others: np.ndarray) -> np.ndarray:
    chunks = np.array_split(np.arange(len(others)), len(others) // _ROWS_AT_ONCE + 1)
    return np.concatenate([distances(rows, others[rows]) for rows in chunks]).clip(0)


def _strangers(near: Neighbours, distances: Distances, classes: np.ndarray, least: float) -> np.ndarray:
    """For each image, the distance at which they begin."""
    # In a small class the stranger must be nearer, or the whole class would pass for one subject.
    rank = np.clip(np.bincount(classes)[classes] // 2, 2, _NEIGHBOURS).clip(max=near.rows.shape[1])
    of_neighbour = near.distances[np.arange(len(classes)), rank - 1]
    of_class = np.median(_measured(distances, classmates(classes, _CLASSMATES)), 1)
    return np.maximum(of_neighbour, least * of_class)


def _against(strangers: np.ndarray, near: Neighbours) -> Likeness:
    of_pairs = np.minimum(strangers[:, None], strangers[near.rows])
    return Likeness(near.rows, (near.distances + _ROUNDING) / (of_pairs + _ROUNDING))


def _centred(rows: np.ndarray) -> np.ndarray:
    return to_length_one(np.subtract(rows, rows.mean(0), dtype=np.float32))


def by_embeddings(embeddings: np.ndarray, classes: np.ndarray) -> Likeness:
    vectors = _centred(embeddings)

    def distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        return 1 - (vectors[others] @ vectors[rows, :, None])[..., 0]

    near = nearest(vectors, _NEIGHBOURS)
    return _against(_strangers(near, distances, classes, _LEAST_OF_EMBEDDINGS), near)


def _however_turned(thumbnails: np.ndarray) -> np.ndarray:
    """Vectors that no mirror or quarter turn changes: the sizes of each colour's cosine waves."""
    side = thumbnails.shape[1]
    waves = np.cos(np.pi / side * np.outer(np.arange(side), np.arange(side) + 0.5)).astype(np.float32)
    sizes = np.sqrt(np.abs(waves @ thumbnails.transpose(0, 3, 1, 2) @ waves.T))
    rows, columns = np.triu_indices(side)
    across, down = sizes[..., rows, columns], sizes[..., columns, rows]
    return np.concatenate([across + down, np.abs(across - down)], 2).reshape(len(thumbnails), -1)


def _patterns(thumbnails: np.ndarray) -> np.ndarray:
    """Without each colour's mean. The middle counts most, as crops and tilts change it least."""
    across = np.exp(-np.square(np.linspace(-1, 1, thumbnails.shape[1], dtype=np.float32) / _MIDDLE) / 2)
    weights = np.outer(across, across)[..., None]
    corner = thumbnails[:, :1, :1].astype(np.float32)  # taken off first, so that a blank image is exactly zero
    patterns = thumbnails - corner
    patterns -= np.einsum("nrkc,rko->nc", patterns, weights / weights.sum())[:, None, None]
    patterns *= weights
    return patterns


def by_thumbnails(thumbnails: np.ndarray, classes: np.ndarray) -> Likeness:
    """They are square. Brightness, contrast, tint, mirrors and quarter turns make no difference."""
    vectors = to_length_one(_patterns(thumbnails).reshape(len(thumbnails), -1))
    squares = vectors.reshape(thumbnails.shape)

    def distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        own = squares[rows]
        views = [np.rot90(each, turns, (1, 2)) for each in (own, own[:, :, ::-1]) for turns in range(4)]
        return 1 - (vectors[others] @ np.stack(views, -1).reshape(len(rows), -1, len(views))).max(2)

    chunks = np.array_split(squares, len(squares) // _ROWS_AT_ONCE + 1)
    candidates = nearest(_centred(np.concatenate(list(map(_however_turned, chunks)))), 3 * _NEIGHBOURS).rows
    measured = _measured(distances, candidates)
    order = np.argsort(measured, kind="stable")[:, :_NEIGHBOURS]
    near = Neighbours(np.take_along_axis(candidates, order, 1), np.take_along_axis(measured, order, 1))
    return _against(np.minimum(_strangers(near, distances, classes, _LEAST_OF_THUMBNAILS), _UNLIKE_THUMBNAILS), near)
