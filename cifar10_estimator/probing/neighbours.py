"""How unlike all training images an image is."""

import numpy as np

from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.grouping.looks import Embed
from cifar10_estimator.data.grouping.nearest import of_length_one
from cifar10_estimator.jobs.calibration import Familiar
from cifar10_estimator.models.classifying import EMBEDDINGS
from cifar10_estimator.models.contract import DEFAULT_SIGNATURE, Model
from cifar10_estimator.models.pretrained import PretrainedModel

_KEPT, _KEPT_OF_A_CLASS, _MOST_KEPT, VALIDATED = 1000, 10, 10_000, 200  # images
_MOST_CELLS = 2**25


def has_embeddings(model: Model) -> bool:
    return EMBEDDINGS in model.signatures[DEFAULT_SIGNATURE].outputs


def _distances_to_nearest(embeddings: np.ndarray, others: np.ndarray) -> np.ndarray:
    """On the unit sphere, by those features that the `others` have."""
    embeddings, others = embeddings[:, : others.shape[1]], of_length_one(others)
    chunks = np.array_split(of_length_one(embeddings), len(embeddings) * len(others) // _MOST_CELLS + 1)
    cosines = np.concatenate([(chunk @ others.T).max(1) for chunk in chunks])
    return np.sqrt((2 - 2 * cosines).clip(0))


def images_to_keep(outputs: int) -> int:
    return min(max(_KEPT, _KEPT_OF_A_CLASS * outputs), _MOST_KEPT)


def familiar_of(model: Model, embed: Embed, train: Examples, validation: Examples) -> Familiar | None:
    if not has_embeddings(model):
        return None
    drawn = np.random.default_rng(0).permutation(len(train))[: images_to_keep(model.task.outputs)]
    # What --rich-features adds is much alike in all images, and would hide how far a strange one lies.
    width = model.plain_width if isinstance(model, PretrainedModel) else None
    kept = of_length_one(embed(train.select(np.sort(drawn)))[:, :width]).astype(np.float16)
    distances = _distances_to_nearest(embed(validation.select(validation.spread(VALIDATED))), kept)
    return Familiar(kept, max(float(np.percentile(distances, 95)), 1e-3))


def unfamiliarity(familiar: Familiar, embeddings: np.ndarray) -> np.ndarray:
    """By the nearest training image (Sun et al. 2022, arXiv 2204.06507). One validation image in twenty passes 1."""
    return _distances_to_nearest(embeddings, familiar.embeddings) / familiar.usual
