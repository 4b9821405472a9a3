"""From --model's name to a Model."""

import functools
import inspect
import os
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cifar10_estimator.config import references
from cifar10_estimator.config.models import KERAS_APPLICATION, KERAS_FILE, MODELS, pretrained_record
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import Shape
from cifar10_estimator.errors import UserError
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.models.contract import Model
from cifar10_estimator.models.network import Gan, Network
from cifar10_estimator.models.pretrained import PretrainedModel
from cifar10_estimator.tasks.contract import Task


def _keras_model(
    config: Config, shape: Shape, task: Task, kept: Path | None, build: Callable[..., Any] | None = None
) -> Model:
    from cifar10_estimator.compat.keras import building
    from cifar10_estimator.models.keras import sources
    from cifar10_estimator.models.keras.adapter import KerasModel

    name, classes = config.model, task.outputs
    with building(config.seed or 0):
        if build:
            model = sources.built(name, build, shape, classes)
        elif kept and kept.is_file():
            model = sources.saved(kept)
        elif name.startswith(KERAS_APPLICATION):
            model = sources.application(name, shape, classes, config.keras_weights)
        else:
            model = sources.saved(Path(name).expanduser())
        return KerasModel(model, config, shape, task)


def create_model(config: Config, shape: Shape, task: Task, kept: Path | None = None) -> Model:
    """`kept` is where a job may have what `Model.keep_source` wrote."""
    name = config.model
    if name in MODELS:
        return model_of(pkgutil.resolve_name(MODELS[name].network)(config, shape, task.outputs), task)
    if config.pretrained:
        network = pkgutil.resolve_name(pretrained_record(config.pretrained).network)
        return PretrainedModel(network(config, shape, task.outputs), task)
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")  # before the user's module imports Keras
    if name.startswith(KERAS_APPLICATION) or name.endswith(KERAS_FILE):
        return _keras_model(config, shape, task, kept)
    found = references.load(name, "--model")
    if inspect.isroutine(found) or isinstance(found, functools.partial):
        return _keras_model(config, shape, task, None, found)
    if not (isinstance(found, type) and issubclass(found, Network | Gan)):
        raise UserError(
            f"{name} is not a network; subclass cifar10_estimator.Network or cifar10_estimator.Gan, or name a function "
            "of shape and num_classes that returns a Keras model."
        )
    if inspect.isabstract(found):
        raise UserError(f"{name} is incomplete; define {' and '.join(sorted(found.__abstractmethods__))}.")
    return model_of(found(config, shape, task.outputs), task)
