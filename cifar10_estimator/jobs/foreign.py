"""A TensorFlow 1 checkpoint's variables, under our names."""

import re
from typing import NamedTuple

import numpy as np

from cifar10_estimator.errors import UserError
from cifar10_estimator.models.contract import Model, Role, Values, mask_name

# What tf.train's optimisers call a weight's slots, and what we do.
SLOTS = {"Momentum": "momentum", "Adam": "adam_m", "Adam_1": "adam_v", "ExponentialMovingAverage": "average"}
# tf.contrib's masked layers name a ResNet's variables in their own way.
_SPELLINGS = {
    r"//": "/",
    r"^resnet/(?:Conv|masked_conv2d)(_\d+)?/": r"resnet/conv2d\1/",
    r"^resnet/(?:fully_connected|masked_fully_connected)/": "resnet/dense/",
    r"^(resnet/\w+)/weights\b": r"\1/kernel",
    r"^(resnet/\w+)/biases\b": r"\1/bias",
}


def usual_names(stored: Values) -> Values:
    renamed: Values = {}
    for name, value in stored.items():
        for theirs, usual in _SPELLINGS.items():
            name = re.sub(theirs, usual, name)
        if name in renamed:
            raise UserError(
                f"The checkpoint has two kinds of layer that would both be {name}; use its own script, with `run`."
            )
        renamed[name] = value
    return renamed


def fitted(value: np.ndarray, shape: tuple[int, ...], foreign_name: str) -> np.ndarray | None:
    if foreign_name.startswith("resnet/dense/") and (value.shape[-1], shape[-1]) == (11, 10):
        value = value[..., :10]  # the TensorFlow 1 example has a logit that no label uses
    if value.ndim == 4 and len(shape) == 2:
        value = value.reshape(-1, value.shape[-1])  # slim stores VGG's dense layers as convolutions
    return value.astype(np.float32) if value.shape == shape else None


def beside(stored: Values, kernel: str, leaf: str) -> str | None:
    """The name of a kernel's mask or threshold, which is its layer's and not its own."""
    return next((name for scope in (kernel, kernel.rpartition("/")[0]) if (name := f"{scope}/{leaf}") in stored), None)


class Translated(NamedTuple):
    values: Values
    slots: set[str]  # the kinds that the weights have there, known to us or not


def translate(model: Model, stored: Values, source: object) -> Translated:
    """All of it, or an error: a network with other weights than the model's would compute something else."""
    stored, spellings = usual_names(stored), model.foreign_names()
    values = {"global_step": np.asarray(stored.get("global_step", 0), np.int64)}
    used = set()

    def misfit(reason: str) -> UserError:
        return UserError(f"{source} holds another network than {model.name}: {reason}; use its own script, with `run`.")

    def take(ours: str, theirs: str, shape: tuple[int, ...]) -> None:
        if theirs not in stored:
            raise misfit(f"it has no {theirs}")
        if (value := fitted(stored[theirs], shape, theirs if shape else "")) is None:
            raise misfit(f"{theirs} is {stored[theirs].shape}, not {shape}")
        values[ours] = value
        used.add(theirs)

    slots: set[str] = set()
    for name, spec in model.weights.items():
        take(name, theirs := spellings.get(name, name), spec.shape)
        if spec.role is Role.KERNEL and (mask := beside(stored, theirs, "mask")):
            take(mask_name(name), mask, spec.shape)
            values[f"{name}/sparsity"] = np.float32(1) - values[mask_name(name)].mean()
            if threshold := beside(stored, theirs, "threshold"):
                take(f"{name}/threshold", threshold, ())
        for other in [other for other in stored if other.startswith(f"{theirs}/") and other not in used]:
            slots.add(slot := other.removeprefix(f"{theirs}/"))
            used.add(other)
            if slot in SLOTS:
                take(f"{name}/{SLOTS[slot]}", other, spec.shape)
    if others := [name for name in stored.keys() - used if stored[name].ndim]:
        raise misfit(f"it also has {min(others)}")
    return Translated(values, slots)
