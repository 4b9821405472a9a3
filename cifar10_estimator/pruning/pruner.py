"""Masks as training state: which weights have one, and their update after a step."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.errors import UserError, nearest
from cifar10_estimator.models.base import Model, weight_specs
from cifar10_estimator.pruning import masks
from cifar10_estimator.pruning.channels import Link, find_links
from cifar10_estimator.pruning.settings import PruningSettings


def mask_name(weight: str) -> str:
    return f"{weight}/mask"


def _matching(model: Model, pattern: str, names: Iterable[str], setting: str) -> list[str]:
    foreign = model.foreign_names()
    spellings = {name: (name, name.replace("/kernel", "/weights"), foreign.get(name, "")) for name in names}
    matches = [name for name, known in spellings.items() if any(pattern in spelling for spelling in known)]
    if not matches and setting == "weight_sparsity_map":
        raise UserError(
            f"--pruning_hparams: {pattern} in {setting} matches no prunable weight; "
            f"did you mean {nearest(pattern, spellings)}?"
        )
    return matches


class Pruner:
    def __init__(self, settings: PruningSettings, model: Model) -> None:
        self.settings, self._specs = settings, weight_specs(model)
        structure = settings.sparsity_structure
        links = find_links(model) if structure == "channel" else []
        kernels = [name for name, spec in self._specs.items() if spec.kind == "kernel"]
        if structure == "channel":
            kernels = [link.producer for link in links]
        elif structure == "2:4":
            kernels = [name for name in kernels if self._specs[name].shape[-2] % 4 == 0]

        self.targets = dict.fromkeys(kernels, settings.target_sparsity)
        self.unmatched = []
        # The longest pattern is the most specific, and wins.
        for pattern, target in sorted(settings.layer_targets().items(), key=lambda item: len(item[0])):
            if kernels:
                self.targets |= dict.fromkeys(_matching(model, pattern, kernels, "weight_sparsity_map"), target)
        for pattern in filter(None, (entry.strip("'\"") for entry in settings.do_not_prune)):
            matches = _matching(model, pattern, self._specs, "do_not_prune")
            self.unmatched += [] if matches else [pattern]
            self.targets = {name: target for name, target in self.targets.items() if name not in matches}
        if not self.targets:
            raise UserError(f"--model={model.config.model} has no layer left for {structure} pruning; change it.")
        self._links = [link for link in links if link.producer in self.targets]
        self.masked = [
            name for name in self._specs if name in self.targets or any(link.consumer == name for link in self._links)
        ]

    def initial_state(self) -> dict[str, dict[str, np.ndarray]]:
        """The variables that go with each weight."""
        state = {}
        for name in self.masked:
            state[name] = {
                mask_name(name): np.broadcast_to(np.float32(1), self._specs[name].shape),
                f"{name}/sparsity": np.zeros((), np.float32),
                f"{name}/threshold": np.zeros((), np.float32),
            }
        for link in self._links:
            state[link.producer][link.mask_name] = np.ones(self._specs[link.producer].shape[-1], np.float32)
        return state

    def is_due(self, step: Tensor) -> Tensor:
        begin, end = self.settings.begin_pruning_step, self.settings.end_pruning_step
        due = (step >= begin) & tf.equal((step - begin) % self.settings.pruning_frequency, 0)
        return due & (step <= end) if end >= 0 else due

    def warnings(self, last_step: int) -> list[str]:
        settings = self.settings
        found = [f"do_not_prune's {pattern} matches no weight." for pattern in self.unmatched]
        end = last_step if settings.end_pruning_step < 0 else min(last_step, settings.end_pruning_step)
        last_update = end - (end - settings.begin_pruning_step) % settings.pruning_frequency
        if last_update < max(1, settings.begin_pruning_step):
            found.append("no mask update falls within this run; lower begin_pruning_step or train for longer.")
        elif last_update < settings.sparsity_function_end_step:
            found.append(
                f"the pruning schedule cannot finish: it ends at step {settings.sparsity_function_end_step:,}, and "
                f"masks last change at step {last_update:,}; lower sparsity_function_end_step or train for longer."
            )
        return found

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

    def next_state(self, values: Mapping[str, Tensor], step: Tensor) -> dict[str, Tensor]:
        settings, state = self.settings, {}
        links = {link.producer: link for link in self._links}
        for name, target in self.targets.items():
            sparsity, threshold = masks.scheduled_sparsity(settings, step, target), f"{name}/threshold"
            with tf.device(getattr(values[name], "device", None)):
                if name in links:
                    scores = self._channel_scores(links[name], values)
                    state[links[name].mask_name], state[threshold] = masks.channel_mask(scores, sparsity)
                elif settings.sparsity_structure == "2:4":
                    state[mask_name(name)], state[threshold] = masks.two_of_four_mask(values[name], sparsity)
                else:
                    state[mask_name(name)], state[threshold] = masks.magnitude_mask(
                        values[name], sparsity, values[threshold], settings
                    )
        for link in self._links:
            kept, consumer_shape = state[link.mask_name], self._specs[link.consumer].shape
            rows = tf.tile(kept, [consumer_shape[-2] // kept.shape[0]])[:, None]
            for name, factor in ((link.producer, kept), (link.consumer, rows)):
                state[mask_name(name)] = state.get(mask_name(name), tf.ones(self._specs[name].shape)) * factor
        return state | {f"{name}/sparsity": 1 - tf.reduce_mean(state[mask_name(name)]) for name in self.masked}

    def update(self, variables: Mapping[str, Any], step: Tensor) -> Tensor:
        """`step` is the number of steps taken, this one included."""

        def assign() -> Tensor:
            state = self.next_state(variables, step)
            with tf.control_dependencies([variables[n].assign(value, read_value=False) for n, value in state.items()]):
                return tf.identity(step)

        return tf.cond(self.is_due(step), assign, lambda: tf.identity(step))

    def scalars(self, variables: Mapping[str, Any], step: Tensor) -> dict[str, Tensor]:
        prefix, sizes = self.settings.name, {name: np.prod(self._specs[name].shape) for name in self.masked}
        scalars = {f"{prefix}/target": masks.scheduled_sparsity(self.settings, step, self.settings.target_sparsity)}
        layers = {name: tf.identity(variables[f"{name}/sparsity"]) for name in self.masked}
        total = sum(sizes.values())
        scalars[f"{prefix}/sparsity"] = tf.add_n([layers[name] * float(sizes[name] / total) for name in layers])
        scalars |= {f"{prefix}_sparsity/{name}": value for name, value in layers.items()}
        curves = {t: masks.scheduled_sparsity(self.settings, step, t) for t in set(self.targets.values())}
        for name, target in self.targets.items():
            scalars[f"{prefix}_target/{name}"] = curves[target]
            scalars[f"{prefix}_threshold/{name}"] = tf.identity(variables[f"{name}/threshold"])
        return scalars
