"""The pipeline's parts for your own programs. Import them from `cifar10_estimator`."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.auto import run as auto
from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.compat import Estimator, EstimatorSpec
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.config.job_options import check_job
from cifar10_estimator.config.parsing import checked_path
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import SUBSETS
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import resuming
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.adapters import ClassifierModel
from cifar10_estimator.models.contract import Model, Values
from cifar10_estimator.models.network import Network
from cifar10_estimator.tools import own_arrays
from cifar10_estimator.tools.job import TrainedJob
from cifar10_estimator.towers.devices import choose_devices, session_config
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.estimator import building
from cifar10_estimator.training.plan import job_of, make_plan
from cifar10_estimator.training.trainer import Trainer, checked_callbacks


def train(
    config: Config,
    callbacks: Sequence[Callback] = (),
    images: Any = None,
    labels: Any = None,
    validation: tuple[Any, Any] | None = None,
    test: tuple[Any, Any] | None = None,
) -> dict[str, Any]:
    """Does what `main.py` does, on this machine, and returns what result.json holds.

    `images` and their `labels` take the place of the config's data. `validation` and `test` are such pairs too, and
    each is held out of the images if it is not given.
    """
    started = time.monotonic()
    if hasattr(callbacks, "shape"):
        raise UserError("Give the arrays by name, as in train(config, images=images, labels=labels).")
    callbacks = checked_callbacks(callbacks)
    if images is None and labels is None and validation is None and test is None:
        return auto.train(config, started, callbacks)
    for name, pair in {"validation": validation, "test": test}.items():
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise UserError(f"{name} is not a pair; give {name}=(images, labels).")
    given = {"train": (images, labels), "validation": validation, "eval": test}
    with own_arrays.packed(config, {name: pair for name, pair in given.items() if pair is not None}) as on_arrays:
        return auto.train(on_arrays, started, callbacks)


def open_job(job_dir: str | Path, checkpoint: str | int = "final", **settings: Any) -> TrainedJob:
    """Loads a job's model, to evaluate, predict and export with. `checkpoint` may be "latest", "best" or a step.

    The settings are those that the commands take, such as `num_gpus`, `precision`, and `model` for code of your own.
    """
    check_job(checked_path("--job-dir", str(job_dir)), str(checkpoint))
    return TrainedJob(JobDirectory(job_dir), str(checkpoint), **settings)


def predict(
    job_dir: str | Path, images: Any, checkpoint: str | int = "final", **settings: Any
) -> dict[str, np.ndarray]:
    """`open_job` and its `predict` in one call."""
    with open_job(job_dir, checkpoint, **settings) as job:
        return job.predict(images)


def make_estimator(config: Config) -> Estimator:
    """An Estimator on `config.job_dir`, which `evaluate`, `predict` and `export` can then read."""
    if not config.job_dir:
        raise UserError("There is nowhere to save the run; set job_dir.")
    if is_bucket(config.job_dir):
        raise UserError("An Estimator does not say when its last upload is due; give a local job_dir, or call train.")
    trainer = Trainer(make_plan(config))
    resuming.prepare(job_of(trainer.plan), ends_at_total_steps=False)
    return building.users_estimator(trainer)


def make_model_fn(config: Config) -> Callable[..., EstimatorSpec]:
    """It takes {"image": uint8 [batch, rows, columns, channels]} and labels, and saves its own checkpoints."""
    return building.model_fn_of(Trainer(make_plan(config)))


def make_input_fn(config: Config, subset: str = "train") -> Callable[[], Any]:
    """`train` is endless, shuffled and augmented, from the global step on. `validation` and `eval` run once."""
    if subset not in SUBSETS:
        raise UserError(f"subset={subset!r} is not known; choose from train, validation, eval.")
    trainer = Trainer(make_plan(config, choose_devices(config, warn=False)))
    if subset == Subset.TRAIN:
        return building.training_input_fn(trainer)
    return building.evaluation_input_fn(trainer, subset)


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
    with contextlib.closing(Trainer(plan)) as trainer:
        return _classifier(plan.model), inference_weights(plan.model, trainer.starting_values())


def load_model(job_dir: str | Path, checkpoint: str | int = "final", **settings: Any) -> tuple[Network, Values]:
    """A job's network, and its weights by name with any masks. It takes what `open_job` does."""
    trained = open_job(job_dir, checkpoint, **settings).trained
    return _classifier(trained.model), trained.weights_with_masks()
