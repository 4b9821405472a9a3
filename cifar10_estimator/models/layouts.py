"""Checks that a user's network computes the same in both data formats. GPUs use the one that a CPU never tries."""

import math

import numpy as np

from cifar10_estimator.data.contract import IMAGE, Batch
from cifar10_estimator.errors import first_line, where_raised
from cifar10_estimator.models.contract import Model, Role, Values, WeightSpec
from cifar10_estimator.models.plain import PlainModel
from cifar10_estimator.tasks.contract import LOGITS

_TOLERANCE = 1e-3  # of the largest logit


def _random(spec: WeightSpec, rng: np.random.Generator) -> np.ndarray:
    """Not the first values: zeros among those would hide whole branches."""
    values = rng.standard_normal(spec.shape, np.float32)
    if spec.role is Role.VARIANCE or len(spec.shape) < 2:
        return 0.5 + np.abs(values) / 4
    return values / np.float32(math.sqrt(math.prod(spec.shape[:-1])))


def random_pass(model: Model) -> tuple[Values, Batch]:
    """Weights and images on which a model's faults show."""
    rng = np.random.default_rng(0)
    weights = {name: _random(spec, rng) for name, spec in model.weights.items()}
    return weights, {IMAGE: rng.integers(0, 256, (2, *model.shape), np.uint8)}


def channels_first_fault(model: Model) -> str:
    """What goes wrong with the channels first; empty if nothing does."""
    weights, batch = random_pass(model)
    try:
        last, first = (PlainModel(model, channels_first)(weights, batch)[LOGITS] for channels_first in (False, True))
    except Exception as error:  # the network is the user's own code
        return f"it fails{where_raised(error)} ({type(error).__name__}: {first_line(error)})"
    return "it gives other logits" if np.abs(first - last).max() > _TOLERANCE * np.abs(last).max() else ""
