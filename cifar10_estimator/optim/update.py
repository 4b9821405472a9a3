"""The one update: pure functions of state and gradients. The Estimator, eager mode and Ray all call these."""

import functools
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.fields import flag_name
from cifar10_estimator.config.schema import UpdateSettings
from cifar10_estimator.config.tables import OPTIMIZERS, look_up
from cifar10_estimator.models.contract import Values, trainable_shapes
from cifar10_estimator.optim import loss_scaling, schedules
from cifar10_estimator.optim.averaging import update_moving_averages
from cifar10_estimator.optim.contract import (
    Coupling,
    GradientTransform,
    PeriodicExtension,
    RunOutline,
    State,
    Step,
    StepExtension,
    Tensors,
    Variant,
)
from cifar10_estimator.optim.transforms import (
    AddNoise,
    Chain,
    ClipByGlobalNorm,
    OnWorker,
    Scale,
    WeightDecay,
    joined_state,
)
from cifar10_estimator.optim.users import UsersTransform
from cifar10_estimator.towers.vectors import group_by_kind, squared_norm


class Prepared(NamedTuple):
    original: Tensors  # <variable>_ORG
    gradients: Tensors  # for the sum over workers
    scalars: Tensors
    state: Tensors  # this worker's own, anew


class Updated(NamedTuple):
    changes: Tensors  # the entries of the state that are new
    modified: Tensors  # <variable>_MODIFIED
    scalars: Tensors


@dataclass(frozen=True)
class Update:
    decay: WeightDecay
    on_worker: OnWorker
    on_sum: GradientTransform
    optimizer: GradientTransform
    extensions: Sequence[StepExtension]
    scales_loss: bool
    statistics_decay: float
    fixed_decays: Mapping[str, float]  # of the statistics that have one

    @property
    def coupling(self) -> Coupling:
        """Of `apply`, which is the part that is sharded."""
        return max(self.on_sum.coupling, self.optimizer.coupling)

    @property
    def periodic(self) -> list[PeriodicExtension]:
        return [extension for extension in self.extensions if isinstance(extension, PeriodicExtension)]

    @property
    def every_step(self) -> list[StepExtension]:
        return [extension for extension in self.extensions if not isinstance(extension, PeriodicExtension)]

    @property
    def variant(self) -> Variant:
        return next((extension for extension in self.extensions if isinstance(extension, Variant)), Variant())

    def init(self, weights: Values) -> Values:
        """All state besides the weights, given the trainable ones."""
        parts = [part.init(weights) for part in (self.on_worker, self.on_sum, self.optimizer)]
        parts += [extension.init(weights) for extension in self.extensions]
        return joined_state(*parts, loss_scaling.FIRST_STATE if self.scales_loss else {})

    def kind_of(self, weight: str, rank: int) -> Hashable:
        return tuple(part.kind_of(weight, rank) for part in (self.decay, self.on_worker, self.on_sum, self.optimizer))

    def tower_weights(self, state: State, names: Iterable[str]) -> Tensors:
        weights = {name: state[name] for name in names}
        for extension in self.extensions:
            weights = extension.transform_weights(weights, state)
        return weights

    def loss_scale(self, state: State) -> Tensor | None:
        return state[loss_scaling.SCALE] if self.scales_loss else None

    def _of_stored_weights(self, gradients: Tensors, state: State, weights: Tensors) -> Tensors:
        """Takes the towers' gradients back through `tower_weights`."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            used = self.tower_weights(state, weights)
        names = [name for name in weights if used[name] is not weights[name]]
        if not names:
            return gradients
        outputs, sources, upstream = ([each[name] for name in names] for each in (used, weights, gradients))
        return gradients | dict(zip(names, tape.gradient(outputs, sources, upstream)))

    def prepare(self, state: State, gradients: Tensors, step: Step) -> Prepared:
        """On each worker, from the average of its towers' gradients."""
        weights = {name: state[name] for name in gradients}
        original, _ = self.decay.update(self._of_stored_weights(gradients, state, weights), state, weights, step)
        prepared, own = self.on_worker.update(original, state, weights, step)
        return Prepared(original, prepared, {"gradient_norm/ORG": tf.sqrt(squared_norm(original.values()))}, own)

    def apply(
        self, state: State, gradients: Tensors, statistics: Tensors, step: Step, of_workers: Tensors | None = None
    ) -> Updated:
        """Once, from the workers' average: the new weights, slots and moving statistics.

        `of_workers` is the state that `prepare` gave. It joins the changes, unless the update is skipped.
        """
        weights = {name: state[name] for name in gradients}
        modified, changes = self.on_sum.update(gradients, state, weights, step)
        norm = step.global_norm(modified)
        moves, slots = self.optimizer.update(modified, state, weights, step)
        weights = {name: weight - moves[name] for name, weight in weights.items()}
        changes = (of_workers or {}) | changes | slots | weights
        for extension in self.every_step:
            changes |= extension.update(state, weights, step)
        if self.scales_loss:
            changes = loss_scaling.unless_overflowed(changes, state, norm)
        changes |= update_moving_averages(state, statistics, self.statistics_decay, step.number, self.fixed_decays)
        return Updated(changes, modified, {"gradient_norm/MODIFIED": norm})

    def scalars(self, state: State, steps_taken: Tensor) -> Tensors:
        scalars = {tag: value for each in self.extensions for tag, value in each.scalars(state, steps_taken).items()}
        return scalars | ({"loss_scale": self.loss_scale(state)} if self.scales_loss else {})


class StatisticsDecay(NamedTuple):
    usual: float
    loaded: Collection[str]  # the statistics that a warm start gave


class NoiseSource(NamedTuple):
    stream: int  # asynchronous workers each have their own
    examples: int  # in the sum that gets the noise


def _noise(settings: UpdateSettings, source: NoiseSource, shapes: Mapping[str, tuple[int, ...]]) -> AddNoise:
    size = settings.noise_multiplier * (settings.per_example_clip or 0)
    scale = schedules.gradient_scale(settings.gradient_scale)
    draws = group_by_kind(shapes, lambda name: None)
    return AddNoise(lambda step: size * scale(step) / source.examples, source.stream << 16, draws)


def blank(shapes: Mapping[str, tuple[int, ...]]) -> Values:
    """Weights that take no memory, for learning the names and shapes of the state that goes with them."""
    return {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}


def _optimizer(settings: UpdateSettings) -> Any:
    if ":" in settings.optimizer:
        return UsersTransform(settings.optimizer, "--optimizer", momentum=settings.momentum)
    return look_up(OPTIMIZERS, settings.optimizer, "--optimizer")(settings.momentum)


def make_update(
    settings: UpdateSettings,
    run: RunOutline,
    extensions: Sequence[StepExtension],
    noise: NoiseSource,
    statistics: StatisticsDecay,
    worker: tuple[int, int] = (0, 1),
) -> Update:
    """`worker` is this one's index, and how many there are."""
    specs = run.model.weights
    shapes = trainable_shapes(run.model)
    optimizer = _optimizer(settings)
    decayed = {name for name in shapes if settings.weight_decay and re.search(settings.weight_decay_pattern, name)}
    learning = {name for name in decayed if specs[name].has_gradient}
    decay, decoupled = functools.partial(schedules.weight_decay, settings), optimizer.decouples_weight_decay

    def users(setting: str) -> list[GradientTransform]:
        return [
            UsersTransform(each, flag_name(setting), run.dtype == tf.float16) for each in getattr(settings, setting)
        ]

    scale = Scale(schedules.gradient_scale(settings.gradient_scale)) if settings.gradient_scale != 1 else None
    on_worker = Chain(scale, *users("worker_transforms"))
    update = Update(
        decay=WeightDecay(() if decoupled else learning, decay),
        on_worker=OnWorker(on_worker, list(on_worker.init(blank(shapes))), *worker),
        on_sum=Chain(
            _noise(settings, noise, shapes) if settings.noise_multiplier else None,
            *users("gradient_transforms"),
            ClipByGlobalNorm(settings.clip_gradient_norm) if settings.clip_gradient_norm else None,
        ),
        optimizer=Chain(optimizer, WeightDecay(learning, decay, decoupled=True) if decoupled else None),
        extensions=extensions,
        scales_loss=run.dtype == tf.float16,
        statistics_decay=statistics.usual,
        fixed_decays=dict.fromkeys(statistics.loaded, statistics.usual)
        | {name: spec.decay for name, spec in specs.items() if spec.decay is not None},
    )
    joined_state(dict.fromkeys(specs, np.zeros(())), update.init(blank(shapes)))  # raises if a name is taken twice
    return update


def owner_of(name: str, weights: Collection[str]) -> str:
    """The weight that an entry of the state is, or is a slot of. Empty for an entry of the whole run."""
    while name and name not in weights:
        name = name.rpartition("/")[0]
    return name
