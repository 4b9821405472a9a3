"""How long a run is, how its batch is shared out, and its rate at each step."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import Execution
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.batching.batches import InputShard
from cifar10_estimator.jobs.history import History
from cifar10_estimator.models.contract import Model, rate_factors
from cifar10_estimator.optim.contract import Step
from cifar10_estimator.optim.schedules import LearningRate
from cifar10_estimator.towers.averaging import tower_rows
from cifar10_estimator.towers.devices import Devices
from cifar10_estimator.training.strategy import Strategy


class Length(NamedTuple):
    total_steps: int
    examples_per_step: float
    steps_per_epoch: float
    extra_steps: float  # how much further the past steps went than they would have at this batch size
    steps_per_evaluation: int | None

    @property
    def epochs(self) -> float:
        """By the last step."""
        return (self.total_steps + self.extra_steps) / self.steps_per_epoch


def length_of(config: Config, examples: int, strategy: Strategy, history: History) -> Length:
    sizes = strategy.batch_sizes
    per_step = sum(sizes) / (1 if strategy.synchronous else len(sizes))
    per_epoch = examples / per_step
    extra_steps = history.extra_examples(per_step) / per_step
    limits = [] if config.train_steps is None else [config.train_steps]
    if config.train_epochs:
        limits.append(max(1, math.ceil(config.train_epochs * per_epoch - extra_steps - 1e-9)))
    per_evaluation = config.eval_every_steps
    if not per_evaluation and (config.eval_every_epochs or config.early_stopping_patience):
        per_evaluation = max(1, round((config.eval_every_epochs or 1) * per_epoch))
    is_paced = per_evaluation or config.eval_every_secs or config.save_checkpoints_steps
    if config.ends_with_best and not is_paced:  # else the clock, or a stop, would decide which checkpoints compete
        per_evaluation = max(1, min(limits))
    return Length(min(limits), per_step, per_epoch, extra_steps, per_evaluation)


class BatchSplit(NamedTuple):
    shard: InputShard  # this worker's part of each batch
    tower_rows: list[list[slice]]  # for each tower that has examples, its rows in each round of gradient accumulation
    synchronises_batch_norm: bool

    @property
    def tower_sizes(self) -> list[int]:
        return [sum(each.stop - each.start for each in own) for own in self.tower_rows]


def split_of(config: Config, model: Model, devices: Devices, strategy: Strategy, length: Length) -> BatchSplit:
    skipped = round(length.extra_steps * length.examples_per_step)
    shard = InputShard.of_worker(strategy.index, strategy.batch_sizes, strategy.synchronous, skipped)
    shares_norm = config.sync_batch_norm and any(spec.is_statistic for spec in model.weights.values())
    # Shared batch norm needs a graph. One tower with the whole batch computes the same.
    is_joined = shares_norm and devices.execution is not Execution.GRAPH
    rows = tower_rows(shard.size, config.accumulate_steps, 1 if is_joined else len(devices.towers))
    return BatchSplit(shard, rows, shares_norm and len(rows) > 1)


@dataclass(frozen=True)
class Rates:
    learning_rate: LearningRate
    factors: dict[str, float]  # by weight
    seed: int

    def inputs(self, first: Tensor, count: int) -> Tensor:
        """The rates of `count` steps from `first` on, each at its number modulo `count`, and then the seed.

        As an update is given these, it need not be compiled again for another seed, schedule or length.
        """
        numbers = first + (np.arange(count) - first) % count if count > 1 else tf.cast([first], tf.int64)
        return tf.concat([tf.cast(self.learning_rate(numbers), tf.float64), [np.float64(self.seed)]], 0)

    def step(self, number: Tensor, inputs: Tensor | None = None) -> Step:
        """What the update is told of the step that follows `number` others."""
        if inputs is None:
            return Step(number, self.learning_rate(number), self.factors, seed=self.seed)
        count = inputs.shape[0] - 1
        rate = tf.gather(inputs, number % count) if count > 1 else inputs[0]
        return Step(number, tf.cast(rate, tf.float32), self.factors, seed=tf.cast(inputs[-1], tf.int64))


def rates_of(config: Config, model: Model, length: Length) -> Rates:
    lengths = length.total_steps, length.steps_per_epoch, length.examples_per_step, length.extra_steps
    learning_rate = LearningRate(config, *lengths, ends_by_epochs=length.total_steps != config.train_steps)
    return Rates(learning_rate, rate_factors(model, config.head_lr_factor, config.layer_decay), config.seed or 0)
