"""The pipeline's parts for your own programs. Import them from `cifar10_estimator`."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cifar10_estimator.auto import run as auto
from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.compat import Estimator, EstimatorSpec
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import SUBSETS
from cifar10_estimator.data.inputs import from_pictures
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import resuming
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.adapters import ClassifierModel
from cifar10_estimator.models.contract import Model, Values
from cifar10_estimator.models.network import Network
from cifar10_estimator.tasks.multi_label import TAGS
from cifar10_estimator.tasks.single_label import CLASSES
from cifar10_estimator.tools.trained import TrainedModel
from cifar10_estimator.towers.devices import choose_devices, session_config
from cifar10_estimator.training import run
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.estimator import building
from cifar10_estimator.training.plan import checked_callbacks, make_plan
from cifar10_estimator.training.state import starting_values


def train(config: Config, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
    """Does what `main.py` does, on this machine, and returns what result.json holds."""
    if config.pinned:
        return auto.train(config, time.monotonic(), checked_callbacks(callbacks))
    return run.train(config, callbacks=checked_callbacks(callbacks))


def predict(job_dir: str | Path, images: Any, checkpoint: str | int = "latest") -> dict[str, np.ndarray]:
    """Classifies paths, Pillow images or uint8 arrays of any size: one, a list of them, or an array of many.

    It gives what an export does, with a row for each image in their order, and `labels`: the classes or tags by name.
    """
    trained = TrainedModel(JobDirectory(job_dir), str(checkpoint))
    shape: Any = getattr(images, "shape", ())
    is_one_array = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))
    pictures = [images] if is_one_array or isinstance(images, str | bytes | os.PathLike | Image.Image) else list(images)
    if not pictures:
        raise UserError("There is nothing to classify; pass at least one image.")
    batches = list(trained.predictions(from_pictures(pictures, trained.data)))
    found = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    names = np.array(trained.data.class_names)
    if TAGS in found:
        return found | {"labels": np.fromiter((names[own].tolist() for own in found[TAGS]), object)}
    return found | ({"labels": names[found[CLASSES]]} if CLASSES in found else {})


def make_estimator(config: Config) -> Estimator:
    """An Estimator on `config.job_dir`, which `evaluate`, `predict` and `export` can then read."""
    if not config.job_dir:
        raise UserError("There is nowhere to save the run; set job_dir.")
    if is_bucket(config.job_dir):
        raise UserError("An Estimator does not say when its last upload is due; give a local job_dir, or call train.")
    plan = make_plan(config)
    resuming.prepare(plan.job, ends_at_total_steps=False)
    return building.users_estimator(plan)


def make_model_fn(config: Config) -> Callable[..., EstimatorSpec]:
    """It takes {"image": uint8 [batch, rows, columns, channels]} and labels, and saves its own checkpoints."""
    return building.model_fn_of(make_plan(config))


def make_input_fn(config: Config, subset: str = "train") -> Callable[[], Any]:
    """`train` is endless, shuffled and augmented, from the global step on. `validation` and `eval` run once."""
    if subset not in SUBSETS:
        raise UserError(f"subset={subset!r} is not known; choose from train, validation, eval.")
    plan = make_plan(config, choose_devices(config, warn=False))
    return building.training_input_fn(plan) if subset == Subset.TRAIN else building.evaluation_input_fn(plan, subset)


def tower_devices(config: Config) -> list[str]:
    """One device for each tower: GPUs, or logical CPUs where there is none."""
    return list(choose_devices(config).towers)


def make_session_config(config: Config) -> Any:
    """The ConfigProto under which `tower_devices` exist."""
    return session_config(choose_devices(config, warn=False))


def _classifier(model: Model) -> Network:
    if not isinstance(model, ClassifierModel):
        kind = "Keras model; get it with `export --format=keras`" if model.task.best else "GAN; choose a classifier"
        raise UserError(f"{model.name} is a {kind}.")
    return model.architecture


def create_network(config: Config) -> tuple[Network, Values]:
    """A network for the config's data, and its first weights by name."""
    plan = make_plan(config, choose_devices(config, warn=False))
    return _classifier(plan.model), inference_weights(plan.model, starting_values(plan))


def load_model(job_dir: str | Path, checkpoint: str | int = "latest") -> tuple[Network, Values]:
    """A job's network, and its weights by name with any masks. `checkpoint` may be "best" or a step."""
    trained = TrainedModel(JobDirectory(job_dir), str(checkpoint))
    return _classifier(trained.model), trained.weights_with_masks()
