"""Checks that a user's network computes the same in both data formats. GPUs use the one that a CPU never tries."""

import math

import numpy as np

from cifar10_estimator.compat import cpu_session, tf, v1
from cifar10_estimator.data.contract import IMAGE
from cifar10_estimator.errors import first_line, where_raised
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.classification import LOGITS
from cifar10_estimator.models.contract import Context, Model, Role, WeightSpec

_TOLERANCE = 1e-3  # of the largest logit


def _random(spec: WeightSpec, rng: np.random.Generator) -> np.ndarray:
    """Not the first values: zeros among those would hide whole branches."""
    values = rng.standard_normal(spec.shape, np.float32)
    if spec.role is Role.VARIANCE or len(spec.shape) < 2:
        return 0.5 + np.abs(values) / 4
    return values / np.float32(math.sqrt(math.prod(spec.shape[:-1])))


def channels_first_fault(model: Model) -> str:
    """What goes wrong with the channels first; empty if nothing does."""
    rng = np.random.default_rng(0)
    with tf.Graph().as_default():
        weights = {name: v1.placeholder(spec.dtype, spec.shape) for name, spec in model.weights.items()}
        batch = {IMAGE: tf.constant(rng.integers(0, 256, (2, *model.shape), np.uint8))}
        try:
            logits = [model.apply(weights, batch, Context(Backend(first))).outputs[LOGITS] for first in (False, True)]
            with cpu_session(plain=True) as session:
                last, first = session.run(logits, {weights[n]: _random(s, rng) for n, s in model.weights.items()})
        except Exception as error:  # the network is the user's own code
            return f"it fails{where_raised(error)} ({type(error).__name__}: {first_line(error)})"
    return "it gives other logits" if np.abs(first - last).max() > _TOLERANCE * np.abs(last).max() else ""
