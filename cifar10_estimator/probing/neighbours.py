"""What an image's nearest training images say: that it is unlike them all, or that it is one of them again."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from cifar10_estimator.data.examples import Examples
from cifar10_estimator.jobs.calibration import Familiar
from cifar10_estimator.models.classifying import EMBEDDINGS
from cifar10_estimator.models.contract import DEFAULT_SIGNATURE, Model

logger = logging.getLogger(__name__)

Embed = Callable[[Examples], np.ndarray]

_KEPT, _KEPT_OF_A_CLASS, _MOST_KEPT, VALIDATED = 1000, 10, 10_000, 200  # images
_MOST_CELLS = 2**25
# A near-duplicate is this much nearer than the next few training images, and its thumbnail correlates this well.
_NEIGHBOURS, _NEARER, _THUMBNAIL, _LEAST_CORRELATION = 5, 0.5, (16, 16), 0.995
_MOST_LISTED = 10


def has_embeddings(model: Model) -> bool:
    return EMBEDDINGS in model.signatures[DEFAULT_SIGNATURE].outputs


def _of_length_one(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def _nearest(embeddings: np.ndarray, others: np.ndarray, count: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """For each, the position of the nearest other, and the distance of the nearest `count`, on the unit sphere."""
    positions, distances, others, count = [], [], _of_length_one(others), min(count, len(others))
    for chunk in np.array_split(_of_length_one(embeddings), len(embeddings) * len(others) // _MOST_CELLS + 1):
        squares = 2 - 2 * chunk @ others.T
        positions.append(squares.argmin(1))
        distances.append(np.sort(np.partition(squares, count - 1)[:, :count]))
    return np.concatenate(positions), np.sqrt(np.concatenate(distances).clip(0))


def images_to_keep(outputs: int) -> int:
    return min(max(_KEPT, _KEPT_OF_A_CLASS * outputs), _MOST_KEPT)


def familiar_of(model: Model, embed: Embed, train: Examples, validation: Examples) -> Familiar | None:
    if not has_embeddings(model):
        return None
    drawn = np.random.default_rng(0).permutation(len(train))[: images_to_keep(model.task.outputs)]
    kept = _of_length_one(embed(train.select(np.sort(drawn)))).astype(np.float16)
    _, distances = _nearest(embed(validation.select(validation.spread(VALIDATED))), kept)
    return Familiar(kept, max(float(np.percentile(distances, 95)), 1e-3))


def unfamiliarity(familiar: Familiar, embeddings: np.ndarray) -> np.ndarray:
    """By the nearest training image (Sun et al. 2022, arXiv 2204.06507). One validation image in twenty passes 1."""
    return _nearest(embeddings, familiar.embeddings)[1][:, 0] / familiar.usual


def _thumbnails(examples: Examples, positions: np.ndarray) -> np.ndarray:
    images = (image for batch in examples.select(positions).batches(64) for image in batch.mean(3, np.float32))
    rows = np.array(
        [np.asarray(Image.fromarray(each).resize(_THUMBNAIL, Image.Resampling.BOX)).ravel() for each in images]
    )
    return _of_length_one(rows - rows.mean(1, keepdims=True))


def near_duplicates(examples: Examples, train: Examples, embed: Embed) -> list[tuple[int, int]]:
    """The positions of held-out images, each with that of the training image which it all but repeats."""
    positions, distances = _nearest(embed(examples), embed(train), _NEIGHBOURS)
    if not len(close := np.flatnonzero(distances[:, 0] <= _NEARER * distances[:, -1])):
        return []
    correlations = np.sum(_thumbnails(examples, close) * _thumbnails(train, positions[close]), 1)
    return [(position, int(positions[position])) for position in close[correlations >= _LEAST_CORRELATION].tolist()]


def warn_of_near_duplicates(pairs: Sequence[tuple[int, int]], examples: Examples, train: Examples, kind: str) -> None:
    if pairs:
        heading = (
            f"{len(pairs):,} of the {len(examples):,} {kind} images are near-duplicates of training images, so the "
            "score may be too high; remove them, or keep them together with --group-column:"
        )
        lines = [f"{examples.ids[own]} is like {train.ids[other]}" for own, other in pairs[:_MOST_LISTED]]
        if len(pairs) > _MOST_LISTED:
            lines.append(f"and {len(pairs) - _MOST_LISTED:,} more, which `evaluate --report` shows")
        logger.warning("\n  ".join([heading, *lines]))
