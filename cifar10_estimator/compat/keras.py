"""Keras on TensorFlow, and every use of a private name of Keras's."""

import contextlib
import importlib
import os
import random
from collections.abc import Iterator
from typing import Any

from cifar10_estimator.compat import Tensor, quietly, tf
from cifar10_estimator.errors import UserError

_WRONG_BACKEND = UserError("Keras models train on TensorFlow here; set KERAS_BACKEND=tensorflow.")
if os.environ.setdefault("KERAS_BACKEND", "tensorflow") != "tensorflow":
    raise _WRONG_BACKEND
with quietly():
    keras: Any = importlib.import_module("keras")
if keras.config.backend() != "tensorflow":
    raise _WRONG_BACKEND


@contextlib.contextmanager
def building(seed: int) -> Iterator[None]:
    """Layers that are made in here get the same names and first weights in any process, and stay off the GPUs."""
    shared, names = importlib.import_module("keras.src.backend.common.global_state"), "object_name_uids"
    counts, drawn = shared.get_global_attribute(names), random.getstate()
    shared.set_global_attribute(names, None)
    random.seed(seed)
    try:
        with tf.device("/device:CPU:0"):
            yield
    finally:
        shared.set_global_attribute(names, counts)
        random.setstate(drawn)


def inner_layers(layer: Any) -> list[Any]:
    return layer._layers


def own_weights(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def augments_images(layer: Any) -> bool:
    return any(kind.__name__ == "BaseImagePreprocessingLayer" for kind in type(layer).__mro__)


def seed_states(layers: list[Any]) -> list[Any]:
    """The last is that of the random ops that name no generator."""
    with tf.device("/device:CPU:0"):
        shared = importlib.import_module("keras.src.random.seed_generator").global_seed_generator()
    return [generator.state for layer in layers for generator in layer._seed_generators] + [shared.state]


def has_mask(x: Tensor) -> bool:
    return getattr(x, "_keras_mask", None) is not None


def before_activation(output: Tensor) -> Tensor | None:
    """What Keras's softmax or sigmoid was given."""
    return getattr(output, "_keras_logits", None)
