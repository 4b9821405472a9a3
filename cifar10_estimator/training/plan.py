"""Everything that is settled before the first step. Only the code that puts a run together is given all of it."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config import references
from cifar10_estimator.config.choices import Execution, Subset
from cifar10_estimator.config.fields import flag_name
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.batching.batches import Batches, InputShard
from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.on_device.batches import DeviceBatches
from cifar10_estimator.data.opening import read_dataset
from cifar10_estimator.data.photos.cache import Room
from cifar10_estimator.data.subsets.unseen import Seen, Unseen, unseen_subsets
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import lineage, original, pretrained
from cifar10_estimator.jobs.directory import MODEL_FILE, JobDirectory
from cifar10_estimator.jobs.extensions import create_extensions
from cifar10_estimator.jobs.history import History
from cifar10_estimator.jobs.resuming import Job
from cifar10_estimator.jobs.warm_start import loaded_statistics
from cifar10_estimator.models.contract import Model, Values, rate_factors, trainable_shapes
from cifar10_estimator.models.loading import create_model
from cifar10_estimator.optim.contract import RunOutline, Step
from cifar10_estimator.optim.schedules import LearningRate
from cifar10_estimator.optim.update import NoiseSource, StatisticsDecay, Update, blank, make_update
from cifar10_estimator.probing.features import Caches, check_head, check_scaling
from cifar10_estimator.probing.probe import Probe
from cifar10_estimator.tasks.creating import create_task
from cifar10_estimator.towers.averaging import tower_rows
from cifar10_estimator.towers.devices import Devices, choose_devices, fitted_to, prepare_eager
from cifar10_estimator.towers.inference import Predictor, quick_predictor
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.strategy import Strategy

_MOST_PIXELS_FOR_INITIALISERS = 2**28
_USUAL_STEPS_PER_CALL = 100
_LEAST_GPU_PIXELS = 2**17
_LEAST_CACHED_EPOCHS, _GPU_SHARE = 1.5, 1 / 4


@dataclass(frozen=True)
class Plan:
    config: Config
    dataset: DataSet
    model: Model
    devices: Devices
    strategy: Strategy
    history: History
    job_dir: JobDirectory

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
            epochs and max(1, math.ceil(epochs * self.steps_per_epoch - self._extra_steps - 1e-9)),
        )
        return min(int(limit) for limit in limits if limit is not None)

    @property
    def epochs(self) -> float:
        """By the last step."""
        return (self.total_steps + self._extra_steps) / self.steps_per_epoch

    @cached_property
    def _shares_batch_norm(self) -> bool:
        return self.config.sync_batch_norm and any(spec.is_statistic for spec in self.model.weights.values())

    @cached_property
    def tower_rows(self) -> list[list[slice]]:
        """For each tower that has examples, its rows of the batch in each round of gradient accumulation."""
        # Shared batch norm needs a graph. One tower with the whole batch computes the same.
        is_joined = self._shares_batch_norm and self.devices.execution is not Execution.GRAPH
        return tower_rows(self.shard.size, self.config.accumulate_steps, 1 if is_joined else len(self.devices.towers))

    @property
    def tower_sizes(self) -> list[int]:
        return [sum(each.stop - each.start for each in own) for own in self.tower_rows]

    @property
    def synchronises_batch_norm(self) -> bool:
        return self._shares_batch_norm and len(self.tower_rows) > 1

    @property
    def towers_gather(self) -> bool:
        """Whether towers can pick their batch out of many. Outside XLA, a GPU would send all of them to the host."""
        return not self.devices.on_gpus or self.devices.xla

    @property
    def steps_per_call(self) -> int:
        """The most that a session takes at once."""
        if self.devices.execution is not Execution.GRAPH or not self.towers_gather:
            return 1
        wanted = self.config.steps_per_call or (_USUAL_STEPS_PER_CALL if self.devices.is_replicated else 1)
        return min(wanted, self.strategy.most_steps_per_call or wanted)

    @cached_property
    def compiles_update(self) -> bool:
        return self.devices.compiles_update(max(map(math.prod, trainable_shapes(self.model).values())))

    @cached_property
    def predictor(self) -> Predictor:
        """For every evaluation of the run. Most of a probe's time is inference."""
        kind = quick_predictor if self.config.fit_head else Predictor
        return kind(self.model, self.devices.local(), self._eval_batch_size)

    @property
    def _eval_batch_size(self) -> int:
        """On a few small images, a GPU takes longer to start than to work. Those get up to a training step's size."""
        small = len(self.devices.towers) * _LEAST_GPU_PIXELS // math.prod(self.dataset.spec.shape[:2])
        in_training = self.shard.size // self.config.accumulate_steps
        return max(self.config.eval_batch_size, min(small, in_training) * self.devices.on_gpus)

    @cached_property
    def validator(self) -> Predictor:
        if not self.config.validate_in_training_precision:
            return self.predictor
        return Predictor(self.model, self.devices.local(), self._eval_batch_size, self.devices.backend.dtype)

    @cached_property
    def _feature_caches(self) -> Caches:
        return {}

    def probe(self, weights: Values) -> Probe:
        return Probe(self.predictor, weights, self.config, self.dataset.spec, self._feature_caches)

    @cached_property
    def seen(self) -> Seen:
        """Only those who validate ask for it, as other workers may have no job directory."""
        config, dataset = self.config, self.dataset
        if (own := dataset.subsets[config.train_subset].digests) is None:
            return Seen()
        is_resumed = self.history.step and self.job_dir.is_ours
        earlier = (
            lineage.seen_by(self.job_dir, dataset) if is_resumed else lineage.inherited(config.warm_start_from, dataset)
        )
        return earlier | Seen(own)

    @cached_property
    def unseen(self) -> dict[str, Unseen]:
        """What is validated and tested on."""
        return unseen_subsets(self.dataset, self.seen)

    @cached_property
    def _validation(self) -> Examples:
        return self.dataset.in_memory(self.unseen[Subset.VALIDATION].examples, self._room_for_photos.memory / 4)

    def to_score(self, subset: str) -> Examples:
        return self._validation if subset == Subset.VALIDATION else self.unseen[subset].examples

    @cached_property
    def batches(self) -> Batches:
        config = self.config
        distort, room = config.use_distortion_for_training, self._room_for_photos
        return Batches(self.dataset, config.train_subset, self.shard, self.seed, distort, config, room)

    @cached_property
    def _room_for_photos(self) -> Room:
        """None for a run that is too short to come back to many of them."""
        most, epochs = self.config.photo_cache_gb, (self.total_steps - self.history.step) / self.steps_per_epoch
        return Room.of_machine(math.inf if most is None else most * 1e9) if epochs > _LEAST_CACHED_EPOCHS else Room()

    @cached_property
    def device_batches(self) -> DeviceBatches | None:
        """None where the host makes whole batches."""
        devices = self.devices
        if not (devices.are_apart and devices.xla and DeviceBatches.can_make(self.batches)):
            return None
        # The photos pass through the host's memory. Most of a GPU's is left for the step.
        share = devices.gpu_bytes * _GPU_SHARE if devices.on_gpus else math.inf
        return DeviceBatches(self.batches, self.config.cache_mb * 2**20, min(share, self._room_for_photos.memory))

    @cached_property
    def update(self) -> Update:
        config, run = self.config, RunOutline(self.model, self.total_steps, self.devices.backend.dtype)
        noise = NoiseSource(self.shard.part, self.shard.total)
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
        return rate_factors(self.model, self.config.head_lr_factor, self.config.layer_decay)

    @cached_property
    def _learning_rate(self) -> LearningRate:
        lengths = self.total_steps, self.steps_per_epoch, self.examples_per_step, self._extra_steps
        return LearningRate(self.config, *lengths, ends_by_epochs=self.total_steps != self.config.train_steps)

    def step_inputs(self, first: Tensor, count: int) -> Tensor:
        """The rates of `count` steps from `first` on, each at its number modulo `count`, and then the seed.

        As an update is given these, it need not be compiled again for another seed, schedule or length.
        """
        numbers = first + (np.arange(count) - first) % count if count > 1 else tf.cast([first], tf.int64)
        return tf.concat([tf.cast(self._learning_rate(numbers), tf.float64), [np.float64(self.seed)]], 0)

    def step(self, number: Tensor, inputs: Tensor | None = None) -> Step:
        """What the update is told of the step that follows `number` others."""
        if inputs is None:
            return Step(number, self._learning_rate(number), self.rate_factors, seed=self.seed)
        rate = tf.gather(inputs, number % (inputs.shape[0] - 1)) if inputs.shape[0] > 2 else inputs[0]
        return Step(number, tf.cast(rate, tf.float32), self.rate_factors, seed=tf.cast(inputs[-1], tf.int64))

    @property
    def job(self) -> Job:
        sizes, synchronous = self.strategy.batch_sizes, self.strategy.synchronous
        run = {"total_steps": self.total_steps, "batch_sizes": sizes, "synchronous": synchronous}
        history = replace(self.history, stretches=self.history.stretches_with(self.examples_per_step))
        return Job(
            self.job_dir, self.config, self.dataset, self.model, self.update.variant, run, history, lambda: self.seen
        )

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
    if config.fit_head:
        check_head(model)
    elif config.calibrate:
        check_scaling(model)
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


def make_plan(
    config: Config,
    devices: Devices | None = None,
    strategy: Strategy | None = None,
    dataset: DataSet | None = None,
    history: History | None = None,
    job_dir: JobDirectory | None = None,
) -> Plan:
    """Give `history` where the job directory may be another machine's."""
    references.refuse_while_importing(config.model)
    if config.pinned:
        raise UserError(
            "--recipe=auto makes its choice in `train`, on one machine; run it there, and use the flags that it prints."
        )
    job_dir = job_dir or JobDirectory(config.job_dir)
    config = original.with_settings_of_source(config, job_dir)
    history = history or (job_dir.history() if config.job_dir else History())
    if not dataset or dataset.is_as_released != history.precedent.is_released:
        dataset = read_dataset(config, config.model, None, history.precedent).drawn(history.draw)
    is_new = history.loaded_statistics is None
    parent = lineage.parent_of(config.warm_start_from) if is_new else None
    if parent and (same := lineage.as_divided_by(parent, dataset)):  # so that its held-out images stay held out
        history = replace(history, draw=same.draw)
    dataset = dataset if dataset.draw is history.draw else dataset.drawn(history.draw)
    if dataset.folder and config.job_dir and job_dir.path.resolve().is_relative_to(dataset.folder.resolve()):
        raise UserError(f"The job's pictures would become a class of {config.data_dir}; put --job-dir outside it.")
    devices = devices or choose_devices(config)  # before a Keras model's variables open them
    if devices.execution is not Execution.GRAPH:
        prepare_eager(devices)
    (shape, names), kept = (dataset.spec.shape, dataset.spec.class_names), job_dir / MODEL_FILE
    task = create_task(dataset.spec, config, dataset.subsets[config.train_subset].labels)
    model = create_model(config, shape, task, kept if history.step else None)
    _check_fit(config, model)
    if is_new:
        pretrained.check_source(config.warm_start_from, model)
        history = replace(history, loaded_statistics=loaded_statistics(model, config, names))
    strategy = strategy or Strategy([config.train_batch_size])
    plan = Plan(config, dataset, model, fitted_to(model, devices), strategy, history, job_dir)
    plan.update, plan.callbacks, is_new and plan.resumed_state  # noqa: B018 (they raise before the job is touched)
    return plan
