"""First weights from another checkpoint: ours, the TensorFlow 1 example's, TF-slim's, or PyTorch's."""

import functools
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cifar10_estimator.buckets import storage
from cifar10_estimator.config.schema import WarmStartSettings
from cifar10_estimator.data.labels import class_numbers
from cifar10_estimator.errors import UserError, listed
from cifar10_estimator.jobs import checkpoints, foreign, pretrained
from cifar10_estimator.jobs.best import BEST, final_step
from cifar10_estimator.jobs.directory import parent_of
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.contract import Model, Role, Values

logger = logging.getLogger(__name__)

_listed = functools.partial(listed, most=8)


def _prefix(given: str) -> Path:
    path = Path(re.sub(storage.CHECKPOINT_FILE, "", str(storage.source_of(given))))
    if not path.is_dir():
        if path.is_file() or Path(f"{path}.index").is_file():
            return path
    elif (parent := parent_of(given)) and parent.path == path and (step := final_step(parent)) is not None:
        return checkpoints.prefix(path / BEST, step)
    elif steps := checkpoints.saved_steps(path):
        return checkpoints.prefix(path, steps[-1])
    elif found := sorted([*path.glob("*.ckpt"), *(index.with_suffix("") for index in path.glob("*.index"))]):
        return found[-1]
    raise UserError(
        f"--warm-start-from={given} holds no checkpoint; give a job directory, a checkpoint's prefix or a "
        ".safetensors file."
    )


def _read(checkpoint: str, model: Model) -> tuple[Values, bool]:
    """TensorFlow 1 kept a weight's old value under its mask. Also returns whether there were such masks."""
    stored = foreign.usual_names(checkpoints.read(checkpoint))
    spellings = model.foreign_names()
    kernels = [
        spellings[name] for name, spec in model.weights.items() if spec.role is Role.KERNEL and name in spellings
    ]
    masks = {name: mask for name in kernels if name in stored and (mask := foreign.beside(stored, name, "mask"))}
    return stored | {name: stored[name] * stored[mask] for name, mask in masks.items()}, bool(masks)


class _Match(NamedTuple):
    source: str
    loaded: Values
    absent: list[str]
    left_out: list[str]
    head_note: str  # what the user is told of it
    new_classes: dict[str, np.ndarray]  # by weight of the head: which of its classes start fresh
    was_masked: bool


def _check_same_network(model: Model, settings: WarmStartSettings, stored: Values, absent: list[str]) -> None:
    """A deeper or a shallower network's weights would load, and be of little use."""
    theirs = model.foreign_names()
    known = {theirs.get(name, name) for name in model.weights}
    differing = [*sorted(set(stored) - known), *absent]
    if differing and not (settings.warm_start_include or settings.warm_start_exclude):
        raise UserError(
            f"{settings.warm_start_from} holds another network than --model={model.name}: only one of them has "
            f"{listed(differing, 3)}; correct --model, or choose what to load with --warm-start-include."
        )


def _head_note(names: Sequence[str], old_names: Sequence[str], numbers: np.ndarray) -> str:
    new = np.array(names)[numbers < 0].tolist()
    dropped = np.delete(old_names, numbers[numbers >= 0]).tolist()
    if len(new) == len(names):
        return "The head knows none of these classes, so it starts fresh."
    changes = "".join(f"; {what}: {_listed(own)}" for what, own in (("new", new), ("dropped", dropped)) if own)
    return f"The head keeps {len(names) - len(new):,} classes, by name{changes}." if changes else ""


def _match(model: Model, settings: WarmStartSettings, names: Sequence[str]) -> _Match:
    file = pretrained.find(settings.warm_start_from)
    specs = model.weights
    theirs = model.foreign_names()
    source = settings.warm_start_from if file else str(_prefix(settings.warm_start_from))
    stored, was_masked = (model.rearranged(pretrained.read(file)), False) if file else _read(source, model)
    ours = {} if file else inference_weights(model, stored)
    loaded, absent, left_out, head_note, new_classes, head = {}, [], [], "", {}, model.head
    parent = parent_of(settings.warm_start_from)
    old_names = parent.settings()[1].class_names if parent else ()
    numbers = class_numbers(names, old_names)
    for name, spec in specs.items():
        spellings = (name, theirs.get(name, name))
        included = any(re.search(settings.warm_start_include, spelling) for spelling in spellings)
        excluded = settings.warm_start_exclude and any(re.search(settings.warm_start_exclude, s) for s in spellings)
        value = ours.get(name, stored.get(spellings[1]))
        value = value if value is None else model.resized(name, value)
        if excluded or not included:
            left_out.append(name)
        elif value is None and file and name in head:
            head_note = "It has no head, so that starts fresh."
        elif value is None:
            absent.append(name)
        elif name in head and (value.shape, spec.shape[-1:]) == ((*spec.shape[:-1], len(old_names)), (len(names),)):
            head_note = _head_note(names, old_names, numbers)
            if numbers.max() >= 0:
                loaded[name], new_classes[name] = value[..., numbers], numbers < 0
        elif name in head and parent and spec.shape[-1:] == (1,) and numbers.tolist() != [0, 1]:
            head_note = "The head's one logit is of other classes, so it starts fresh."
        elif (fitted := foreign.fitted(value, spec.shape, "" if name in ours else spellings[1])) is not None:
            loaded[name] = fitted
        elif name in head and value.ndim and value.size // value.shape[-1] == math.prod(spec.shape[:-1]):
            head_note = (
                f"The head has {value.shape[-1]:,} classes there and {spec.shape[-1]:,} here, so it starts fresh."
            )
        elif name in head and model.pretrained:
            head_note = "The head there takes other features, so it starts fresh."
        elif file:
            raise UserError(f"{spellings[1]} in {source} is of another size than in {model.name}; correct --model.")
        else:
            raise UserError(
                f"{name} has shape {value.shape} in {source} and {spec.shape} here; match the model, "
                f"or add --warm-start-exclude={name.rpartition('/')[0]}."
            )
    if file:
        _check_same_network(model, settings, stored, absent)
    if not loaded:
        raise UserError(
            f"Nothing in {source} matches this model and the --warm-start patterns; it holds {_listed(sorted(stored))}."
        )
    return _Match(source, loaded, absent, left_out, head_note, new_classes, was_masked)


def loaded_statistics(model: Model, settings: WarmStartSettings, class_names: Sequence[str]) -> frozenset[str]:
    """The moving statistics that `warm_start`, or --resume-from, will give."""
    statistics = frozenset(name for name, spec in model.weights.items() if spec.is_statistic)
    if settings.resume_from:
        return statistics
    return statistics.intersection(_match(model, settings, class_names).loaded if settings.warm_start_from else ())


def warm_start(
    model: Model, settings: WarmStartSettings, class_names: Sequence[str], fresh: Values, quietly: bool = False
) -> Values:
    """`fresh` are the weights that the model would otherwise start with."""
    source, loaded, absent, left_out, head_note, new_classes, was_masked = _match(model, settings, class_names)
    said = [f"Warm start from {source}: loaded {len(loaded)} of {len(model.weights)} variables.", head_note]
    for reason, names in (("Left out by pattern", left_out), ("Not in the checkpoint", absent)):
        said.append(f"{reason}: {listed(names, 3)}." if names else "")
    if was_masked:
        said.append("Its masked weights start at zero, and may grow; --resume-from would keep the masks.")
    if model.pretrained and source == model.pretrained.weights:
        said.append(f"The weights' licence is {model.pretrained.licence or 'not stated with them'}.")
    logger.log(logging.DEBUG if quietly else logging.INFO, " ".join(filter(None, said)))
    if settings.warm_start_exclude and not (left_out or quietly):
        logger.warning(f"--warm-start-exclude={settings.warm_start_exclude} matches no variable.")
    return loaded | {name: np.where(is_new, fresh[name], loaded[name]) for name, is_new in new_classes.items()}
