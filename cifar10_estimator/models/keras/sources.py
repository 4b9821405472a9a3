"""The three ways to a Keras model: a name in keras.applications, a .keras file, or the user's function."""

import inspect
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.compat.keras import keras
from cifar10_estimator.config.models import KERAS_APPLICATION
from cifar10_estimator.data.contract import Shape
from cifar10_estimator.errors import UserError, as_users_fault, did_you_mean

_IMAGENET_DEVIATIONS = 0.229, 0.224, 0.225


def _preprocessed(x: Any, preprocess: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Each application scales its colours, and some reverse them. As layers, that is saved with the model."""
    black, *primaries = preprocess(255 * np.eye(4, 3, -1, np.float32)[None, None])[0, 0]
    matrix = (np.array(primaries, np.float64) - black) / 255
    if not matrix[0, 0]:
        x = keras.ops.flip(x, axis=-1)
    return keras.layers.Rescaling(matrix.sum(0).tolist(), black.tolist(), name="preprocessing")(x)


def _mend_efficientnet(backbone: Any) -> None:
    """The published weights hold ImageNet's deviations as variances. Keras allows for that only in its download."""
    (layer,) = (each for each in backbone.layers if isinstance(each, keras.layers.Normalization))
    if np.allclose(layer.adapt_variance, _IMAGENET_DEVIATIONS, atol=1e-4):
        layer.adapt_variance.assign(np.square(layer.adapt_variance))
        layer.finalize_state()


def application(model: str, shape: Shape, classes: int, weights: str) -> Any:
    given = model.removeprefix(KERAS_APPLICATION)
    makers = dict(inspect.getmembers(keras.applications, inspect.isfunction))
    name = next((name for name in makers if name.lower() == given.lower().replace("_", "")), None)
    if name is None:
        advice = did_you_mean(given, makers, f"choose from {', '.join(makers)}")
        raise UserError(f"keras.applications has no {given}; {advice}")
    source = {"imagenet": "imagenet", "none": None}.get(weights.lower(), str(Path(weights).expanduser()))
    if source not in ("imagenet", None) and not Path(source).is_file():
        raise UserError(f"--keras-weights={weights} does not exist; give imagenet, none or a file of weights.")
    fix = "check --image-size and, if its weights cannot be downloaded, give --keras-weights a file or none"
    with as_users_fault(f"--model={model} cannot be built", fix), warnings.catch_warnings(action="ignore"):
        backbone = makers[name](include_top=False, weights=source, input_shape=(*shape[:2], 3))
    if source not in ("imagenet", None) and re.fullmatch(r"EfficientNetB\d", name):
        _mend_efficientnet(backbone)
    backbone.name = "backbone"  # not as an argument: some choose their layers and weights by it
    x = pixels = keras.Input(shape, name="pixels")
    x = x if shape[2] == 3 else keras.layers.Concatenate()([x] * 3)
    x = backbone(_preprocessed(x, sys.modules[makers[name].__module__].preprocess_input))
    x = keras.layers.GlobalAveragePooling2D()(x)
    return keras.Model(pixels, keras.layers.Dense(classes, name="logits")(x))


def saved(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"--model={path} does not exist; correct the path.")
    fix = "save it again or, if it has lambdas or layers of your own, give --model a function that loads it"
    with as_users_fault(f"{path} cannot be loaded in safe mode", fix):
        return keras.saving.load_model(path, compile=False, safe_mode=True)


def built(model: str, function: Callable[[Shape, int], Any], shape: Shape, classes: int) -> Any:
    with as_users_fault(f"--model={model} fails", "correct it; it is called as build(shape, num_classes)"):
        found = function(shape, classes)
    if not isinstance(found, keras.Model):
        raise UserError(f"--model={model} returns a {type(found).__name__}; make it return a Keras 3 model.")
    return found
