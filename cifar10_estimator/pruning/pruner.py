"""Pruning as a step extension: which weights have a mask, and how masks change after a step."""

import bisect
import logging
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.errors import UserError, did_you_mean
from cifar10_estimator.models.contract import Model, Role, Values, mask_name, masks_in
from cifar10_estimator.optim.contract import PeriodicExtension, State, Step, Tensors, Variant
from cifar10_estimator.pruning import masks
from cifar10_estimator.pruning.channels import Link, find_links
from cifar10_estimator.pruning.settings import PruningSettings, Structure
from cifar10_estimator.towers.variables import GLOBAL_STEP
from cifar10_estimator.towers.vectors import on_device_of

logger = logging.getLogger(__name__)

_T = TypeVar("_T")


def _matching(model: Model, pattern: str, names: Iterable[str]) -> list[str]:
    foreign = model.foreign_names()
    spellings = {name: (name, name.replace("/kernel", "/weights"), foreign.get(name, name)) for name in names}
    return [name for name, known in spellings.items() if any(pattern in s or re.search(pattern, s) for s in known)]


def _by_layer(model: Model, kernels: list[str], default: _T, patterns: Mapping[str, _T], setting: str) -> dict[str, _T]:
    if not kernels:
        return {}
    values = dict.fromkeys(kernels, default)
    # The longest pattern is the most specific, and wins.
    for pattern in sorted(patterns, key=len):
        matches = _matching(model, pattern, kernels)
        if not matches:
            raise UserError(
                f"--pruning_hparams: {pattern} in {setting} matches no prunable weight; "
                f"{did_you_mean(pattern, kernels, f'their names look like {kernels[-1]}')}"
            )
        values |= dict.fromkeys(matches, patterns[pattern])
    return values


def masked(weights: Values, stored: Values) -> Values:
    """With zeros where a checkpoint's masks have them."""
    return weights | {
        name: (tf if tf.is_tensor(mask) else np).where(mask > 0, weights[name], 0.0)
        for name, mask in masks_in(stored, weights).items()
    }


class Pruner(PeriodicExtension, Variant):
    label = "pruned"

    def __init__(self, settings: PruningSettings, model: Model, total_steps: int) -> None:
        self.settings = settings = settings.for_run(total_steps)
        self._specs, self._total_steps = model.weights, total_steps
        structure = Structure(settings.sparsity_structure)
        links = find_links(model) if structure is Structure.CHANNEL else []
        kernels = [name for name, spec in self._specs.items() if spec.role is Role.KERNEL]
        if structure is Structure.CHANNEL:
            kernels = [link.producer for link in links]
        elif structure is Structure.TWO_OF_FOUR:
            kernels = [name for name in kernels if self._specs[name].shape[-2] % 4 == 0]

        targets, blocks = settings.layer_targets(), settings.layer_blocks()
        self.targets = _by_layer(model, kernels, settings.target_sparsity, targets, "weight_sparsity_map")
        self._blocks = _by_layer(model, kernels, settings.block, blocks, "block_dims_map")
        self._unmatched = []
        for pattern in settings.dense_layers():
            matches = _matching(model, pattern, self._specs)
            self._unmatched += [] if matches else [pattern]
            self.targets = {name: target for name, target in self.targets.items() if name not in matches}
        if not self.targets:
            raise UserError(f"--model={model.name} has no layer left for {structure} pruning; change it.")
        self._links = [link for link in links if link.producer in self.targets]
        self.masked = [
            name for name in self._specs if name in self.targets or any(link.consumer == name for link in self._links)
        ]
        # A denser model is no rival of a pruned one, so the contest for `best` opens once the last weights have gone.
        updates = self._updates
        finished = updates[bisect.bisect_left(updates, settings.sparsity_function_end_step) :]
        self.settled_step = finished[0] if finished else updates[-1] if updates else 0

    def init(self, weights: Values) -> Values:
        state = {}
        for name in self.masked:
            state[mask_name(name)] = np.broadcast_to(np.float32(1), weights[name].shape)
            state[f"{name}/sparsity"] = state[f"{name}/threshold"] = np.zeros((), np.float32)
        return state | {link.mask_name: np.ones(weights[link.producer].shape[-1], np.float32) for link in self._links}

    def transform_weights(self, weights: Tensors, state: State) -> Tensors:
        return weights | {name: weights[name] * mask for name, mask in masks_in(state, weights).items()}

    def is_due(self, steps_taken: Tensor) -> Tensor:
        step, begin, end = steps_taken, self.settings.begin_pruning_step, self.settings.end_pruning_step
        due = (step >= begin) & tf.equal((step - begin) % self.settings.pruning_frequency, 0)
        return due & (step <= end) if end >= 0 else due

    @property
    def _updates(self) -> range:
        """The steps after which masks change."""
        settings, last_step = self.settings, self._total_steps
        end = last_step if settings.end_pruning_step < 0 else min(last_step, settings.end_pruning_step)
        return range(settings.begin_pruning_step or settings.pruning_frequency, end + 1, settings.pruning_frequency)

    def warnings(self, resumed: Values | None) -> list[str]:
        updates, end = self._updates, self.settings.sparsity_function_end_step
        found = [f"do_not_prune's {pattern} matches no weight." for pattern in self._unmatched]
        if not updates and self.settings.end_pruning_step:  # at 0, it asks that the masks stay
            found.append(
                "no mask update falls within this run; lower begin_pruning_step or pruning_frequency, "
                "or train for longer."
            )
        elif updates and updates[-1] < end:
            stopped = updates[-1] + updates.step <= self._total_steps
            found.append(
                f"the pruning schedule cannot finish: it ends at step {end:,}, and masks last change at step "
                f"{updates[-1]:,}; lower sparsity_function_end_step or "
                f"{'raise end_pruning_step' if stopped else 'train for longer'}."
            )
        if resumed is not None and not masks_in(resumed, self._specs):
            found += self._dense_start_warnings(int(resumed[GLOBAL_STEP]))
        return found

    def _dense_start_warnings(self, step: int) -> list[str]:
        """The schedule counts global steps, so a dense job that resumes at `step` may be past part of it."""
        updates, begin = self._updates, self.settings.sparsity_function_begin_step
        fix = "move the schedule later, or give this job as --warm-start-from to a new one."
        if updates and updates[-1] <= step:
            return [f"nothing will be pruned: masks last change at step {updates[-1]:,}, and the job is past it; {fix}"]
        if begin < step:
            return [
                f"sparsity will jump: its schedule began at step {begin:,}, and the job is dense at {step:,}; {fix}"
            ]
        return []

    def _channel_scores(self, link: Link, values: Mapping[str, Tensor]) -> Tensor:
        """How much each channel can move the next layer. A channel that is gone stays gone."""
        channels = self._specs[link.producer].shape[-1]
        rows = tf.reshape(values[link.consumer], [-1, channels, self._specs[link.consumer].shape[-1]])
        scores = tf.sqrt(tf.reduce_sum(tf.square(rows), [0, 2]))
        for name in link.vectors:
            if name.endswith(("/gamma", "/input_scale")):
                scores *= tf.abs(values[name])
        if not any(name.endswith(("/moving_variance", "/input_scale")) for name in link.vectors):
            scores *= tf.norm(tf.reshape(values[link.producer], [-1, channels]), axis=0)  # else normalised away
        return tf.where(values[link.mask_name] > 0, scores, -1.0)

    def _next_state(self, values: State, step: Tensor) -> Tensors:
        settings, state = self.settings, {}
        links = {link.producer: link for link in self._links}
        for name, target in self.targets.items():
            sparsity = masks.scheduled_sparsity(settings, step, target)
            threshold = f"{name}/threshold"
            with on_device_of(values[name]):
                if name in links:
                    scores = self._channel_scores(links[name], values)
                    state[links[name].mask_name], state[threshold] = masks.channel_mask(scores, sparsity)
                elif settings.sparsity_structure == Structure.TWO_OF_FOUR:
                    state[mask_name(name)], state[threshold] = masks.two_of_four_mask(values[name], sparsity)
                else:
                    state[mask_name(name)], state[threshold] = masks.magnitude_mask(
                        values[name], sparsity, values[threshold], self._blocks[name], settings
                    )
        for link in self._links:
            kept, consumer_shape = state[link.mask_name], self._specs[link.consumer].shape
            rows = tf.tile(kept, [consumer_shape[-2] // kept.shape[0]])[:, None]
            for name, factor in ((link.producer, kept), (link.consumer, rows)):
                state[mask_name(name)] = state.get(mask_name(name), tf.ones(self._specs[name].shape)) * factor
        return state | {f"{name}/sparsity": 1 - tf.reduce_mean(state[mask_name(name)]) for name in self.masked}

    def update(self, state: State, weights: Tensors, step: Step) -> Tensors:
        return self._next_state(state, step.number + 1)

    def scalars(self, state: State, steps_taken: Tensor) -> Tensors:
        step, prefix = steps_taken, self.settings.name
        sizes = {name: np.prod(self._specs[name].shape) for name in self.masked}
        scalars = {f"{prefix}/target": masks.scheduled_sparsity(self.settings, step, self.settings.target_sparsity)}
        layers = {name: state[f"{name}/sparsity"] for name in self.masked}
        total = sum(sizes.values())
        scalars[f"{prefix}/sparsity"] = tf.reduce_sum([layers[name] * float(sizes[name] / total) for name in layers])
        scalars |= {f"{prefix}_sparsity/{name}": value for name, value in layers.items()}
        curves = {t: masks.scheduled_sparsity(self.settings, step, t) for t in set(self.targets.values())}
        for name, target in self.targets.items():
            scalars[f"{prefix}_target/{name}"] = curves[target]
            scalars[f"{prefix}_threshold/{name}"] = state[f"{name}/threshold"]
        return scalars

    def results(self, weights: Values) -> dict[str, float]:
        zeros = sum(int(np.sum(weights[name] == 0)) for name in self.masked)
        sparsity = zeros / sum(weights[name].size for name in self.masked)
        logger.info(f"{sparsity:.2%} of the pruned layers' weights are zero.")
        return {"sparsity": sparsity}
