"""Everything that is settled before the first step. Only the code that puts a run together is given all of it."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from cifar10_estimator.compat import Tensor
from cifar10_estimator.config import references
from cifar10_estimator.config.choices import Execution, Subset
from cifar10_estimator.config.fields import Trait, flag_name
from cifar10_estimator.config.schema import FIELDS, Config, settings_with
from cifar10_estimator.data.batches import Batches, InputShard
from cifar10_estimator.data.dataset import DataSet, open_dataset
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.unseen import Seen, Unseen, unseen_subsets
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import lineage, original, storage
from cifar10_estimator.jobs.directory import CONFIG_FILE, MODEL_FILE, read_history
from cifar10_estimator.jobs.extensions import create_extensions
from cifar10_estimator.jobs.history import History
from cifar10_estimator.jobs.resuming import Job
from cifar10_estimator.jobs.warm_start import loaded_statistics
from cifar10_estimator.models.classification import Loss
from cifar10_estimator.models.contract import Model, Values, head_of, trainable_shapes
from cifar10_estimator.models.loading import create_model
from cifar10_estimator.optim.contract import RunOutline, Step
from cifar10_estimator.optim.schedules import LearningRate
from cifar10_estimator.optim.update import NoiseSource, StatisticsDecay, Update, blank, make_update
from cifar10_estimator.towers.devices import Devices, choose_devices, fitted_to, prepare_eager
from cifar10_estimator.towers.inference import Classifier
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.strategy import Strategy

_MOST_PIXELS_FOR_INITIALISERS = 2**28


@dataclass(frozen=True)
class Plan:
    config: Config
    dataset: DataSet
    model: Model
    devices: Devices
    strategy: Strategy
    history: History

    @property
    def job_dir(self) -> Path:
        return storage.folder_of(self.config.job_dir)

    @property
    def seed(self) -> int:
        return self.config.seed or 0

    @cached_property
    def shard(self) -> InputShard:
        strategy, skipped = self.strategy, round(self.history.extra_examples(self.examples_per_step))
        return InputShard.of_worker(strategy.index, strategy.batch_sizes, strategy.synchronous, skipped)

    @property
    def examples_per_step(self) -> float:
        sizes = self.strategy.batch_sizes
        return sum(sizes) / (1 if self.strategy.synchronous else len(sizes))

    @property
    def steps_per_epoch(self) -> float:
        return len(self.dataset.subsets[self.config.train_subset]) / self.examples_per_step

    @property
    def steps_per_evaluation(self) -> int | None:
        config = self.config
        epochs = config.eval_every_epochs or (1 if config.early_stopping_patience else 0)
        return config.eval_every_steps or (max(1, round(epochs * self.steps_per_epoch)) if epochs else None)

    @property
    def _extra_steps(self) -> float:
        return self.history.extra_examples(self.examples_per_step) / self.examples_per_step

    @property
    def total_steps(self) -> int:
        epochs = self.config.train_epochs
        limits = (
            self.config.train_steps,
            epochs and math.ceil(epochs * self.steps_per_epoch - self._extra_steps - 1e-9),
        )
        return max(1, min(int(limit) for limit in limits if limit is not None))

    @property
    def epochs(self) -> float:
        """By the last step."""
        return (self.total_steps + self._extra_steps) / self.steps_per_epoch

    @property
    def needs_single_steps(self) -> str:
        """What keeps the run from training/replicated/, which takes many steps a call; empty if nothing does."""
        config, devices = self.config, self.devices
        obstacles = {
            "a cluster": bool(self.strategy.name),
            "--eager": devices.execution is not Execution.GRAPH,
            f"--variable-strategy={devices.variable_strategy}": not devices.is_replicated,
            "--sync-batch-norm": config.sync_batch_norm and len(devices.towers) > 1,
            "a tower without examples": self.shard.size // config.accumulate_steps < len(devices.towers),
        }
        return next((obstacle for obstacle, applies in obstacles.items() if applies), "")

    @cached_property
    def classifier(self) -> Classifier:
        """For every evaluation of the run."""
        return Classifier(self.model, len(self.dataset.spec.class_names), self.devices.local())

    @cached_property
    def seen(self) -> Seen:
        """Only those who validate ask for it, as other workers may have no job directory."""
        config, dataset = self.config, self.dataset
        if (own := dataset.subsets[config.train_subset].digests) is None:
            return Seen()
        is_resumed = self.history.step and (self.job_dir / CONFIG_FILE).is_file()
        earlier = (
            lineage.seen_by(self.job_dir, dataset) if is_resumed else lineage.inherited(config.warm_start_from, dataset)
        )
        return earlier | Seen(own)

    @cached_property
    def unseen(self) -> dict[str, Unseen]:
        """What is validated and tested on."""
        return unseen_subsets(self.dataset, self.seen)

    @cached_property
    def validation(self) -> Examples:
        return self.dataset.in_memory(self.unseen[Subset.VALIDATION].examples)

    @cached_property
    def batches(self) -> Batches:
        config = self.config
        return Batches(
            self.dataset, config.train_subset, self.shard, self.seed, config.use_distortion_for_training, config
        )

    @cached_property
    def update(self) -> Update:
        config, run = self.config, RunOutline(self.model, self.total_steps, self.devices.backend.dtype)
        noise = NoiseSource(self.seed, self.shard.part, self.shard.total)
        statistics = StatisticsDecay(config.batch_norm_decay, self.history.loaded_statistics or ())
        worker = self.strategy.index, len(self.strategy.batch_sizes)
        return make_update(config, run, create_extensions(config, run), noise, statistics, worker)

    @cached_property
    def callbacks(self) -> list[Callback]:
        """The user's, from the settings. In a cluster they are the chief's alone."""
        names = self.config.callbacks if self.strategy.is_chief else ()
        return checked_callbacks([references.instance(name, "--callbacks", Callback) for name in names])

    @cached_property
    def resumed_state(self) -> Values | None:
        """What --resume-from holds."""
        if not self.config.resume_from:
            return None
        slots = {name.rpartition("/")[2] for name in self.update.init(blank(trainable_shapes(self.model)))}
        return original.state_of_source(self.config.resume_from, self.model, slots)

    @cached_property
    def rate_factors(self) -> dict[str, float]:
        head = dict.fromkeys(head_of(self.model), self.config.head_lr_factor)
        return {name: spec.rate * head.get(name, 1) for name, spec in self.model.weights.items()}

    def step(self, number: Tensor) -> Step:
        """What the update is told of the step that follows `number` others."""
        lengths = self.total_steps, self.steps_per_epoch, self.examples_per_step, self._extra_steps
        rate = LearningRate(self.config, *lengths, ends_by_epochs=self.total_steps != self.config.train_steps)
        return Step(number, rate(number), self.rate_factors)

    @property
    def job(self) -> Job:
        sizes, synchronous = self.strategy.batch_sizes, self.strategy.synchronous
        run = {"total_steps": self.total_steps, "batch_sizes": sizes, "synchronous": synchronous}
        history = replace(self.history, stretches=self.history.stretches_with(self.examples_per_step))
        return Job(self.config, self.dataset, self.model, self.update.extensions, run, history, lambda: self.seen)

    def training_images(self) -> Iterator[np.ndarray]:
        """The training set in batches that each span it; of a very large one, a sample."""
        examples, pixels = self.dataset.subsets[self.config.train_subset], math.prod(self.dataset.spec.shape)
        count = math.ceil(len(examples) * pixels / 2**22)
        for first in range(min(count, len(examples), _MOST_PIXELS_FOR_INITIALISERS // 2**22)):
            yield examples.read(np.arange(first, len(examples), count))


def checked_callbacks(callbacks: Sequence[Callback]) -> list[Callback]:
    for callback in callbacks:
        if Callback not in type(callback).__mro__:
            raise UserError(f"{callback!r} is not a callback; pass an instance of a subclass of Callback.")
    return list(callbacks)


def _check_fit(config: Config, model: Model) -> None:
    names = list(model.weights)
    for setting in ("weight_decay_pattern", "param_histograms", "freeze"):
        pattern = getattr(config, setting)
        if names and not any(re.search(pattern, name) for name in names):
            raise UserError(
                f"{flag_name(setting)}={pattern} matches no variable; names look like {names[0]} and {names[-1]}."
            )
    for objective in model.objectives:
        if not trainable_shapes(model, objective.prefix):
            fix = f"narrow --freeze={config.freeze}" if config.freeze else "make some of them trainable"
            raise UserError(f"--model={model.name} has no weights to train; {fix}.")
    for setting in settings_with(Trait.NEEDS_LABELS) if model.is_gan else ():
        if getattr(config, setting) != FIELDS[setting].default:
            raise UserError(f"{flag_name(setting)} is for classifiers; drop it.")


def make_plan(
    config: Config,
    devices: Devices | None = None,
    strategy: Strategy | None = None,
    dataset: DataSet | None = None,
    history: History | None = None,
) -> Plan:
    """Give `history` where the job directory may be another machine's."""
    references.refuse_while_importing(config.model)
    config, job_dir = original.with_settings_of_source(config), storage.folder_of(config.job_dir)
    history = history or (read_history(job_dir) if config.job_dir else History())
    dataset, is_new = dataset or open_dataset(config, config.model, history.draw), history.loaded_statistics is None
    parent = lineage.parent_of(config.warm_start_from) if is_new else None
    if parent and (same := lineage.as_divided_by(parent, dataset)):  # so that its held-out images stay held out
        history = replace(history, draw=same.draw)
    dataset = dataset if dataset.draw is history.draw else dataset.drawn(history.draw)
    if (
        dataset.folder
        and config.job_dir
        and Path(config.job_dir).resolve().is_relative_to(Path(config.data_dir).resolve())
    ):
        raise UserError(f"The job's pictures would become a class of {config.data_dir}; put --job-dir outside it.")
    devices = devices or choose_devices(config)  # before a Keras model's variables open them
    if devices.execution is not Execution.GRAPH:
        prepare_eager(devices)
    (shape, names), kept = (dataset.spec.shape, dataset.spec.class_names), job_dir / MODEL_FILE
    loss = Loss.create(config, dataset.subsets[config.train_subset].labels, names)
    model = create_model(config, shape, len(names), loss, kept if history.step else None)
    _check_fit(config, model)
    if is_new:
        history = replace(history, loaded_statistics=loaded_statistics(model, config, names))
    plan = Plan(
        config, dataset, model, fitted_to(model, devices), strategy or Strategy([config.train_batch_size]), history
    )
    plan.update, plan.callbacks, is_new and plan.resumed_state  # noqa: B018 (they raise before the job is touched)
    return plan
