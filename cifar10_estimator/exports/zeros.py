"""Counts the zeros that an export holds, layer by layer."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cifar10_estimator.exports.litert_file import stored_kernels
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.models.contract import Model, Values
from cifar10_estimator.pruning.pruner import Pruner
from cifar10_estimator.pruning.settings import Structure, parse_pruning

# By name, as a frozen statistic has the role of any frozen weight.
_STATISTICS = "/moving_mean", "/moving_variance", "/ma_mu"


class Zeros(NamedTuple):
    nonzero_weights: int
    # For each layer that was pruned: its target, and the share of its weights that are zero, or of its channels cut.
    layers: dict[str, dict[str, float]]


def _named(found: list[np.ndarray], kernels: Values) -> Values:
    """LiteRT drops the names and folds batch norm in, so a kernel is known by its shape and its zeros."""
    named, unclaimed = {}, dict(kernels)
    for stored in found:
        fitting = [
            name
            for name, own in unclaimed.items()
            if own.squeeze().shape == stored.squeeze().shape and not stored.squeeze()[own.squeeze() == 0].any()
        ]
        if fitting:
            name = min(fitting, key=lambda name: np.count_nonzero(kernels[name]))
            named[name] = stored
            del unclaimed[name]
    return named


def count_zeros(model: Model, exported: Values, pruning_hparams: str, export: Path) -> Zeros:
    specs = model.weights
    weights = {name: value for name, value in exported.items() if not name.endswith(_STATISTICS)}
    if export.is_dir():
        stored = checkpoints.read(export / "variables" / "variables")
    else:
        kernels = {name: value for name, value in weights.items() if value.ndim > 1}
        stored = _named(list(stored_kernels(export.read_bytes())), kernels)
    nonzero = {name: int(np.count_nonzero(stored.get(name, value))) for name, value in weights.items()}
    settings = parse_pruning(pruning_hparams)
    targets = Pruner(settings, model, total_steps=1).targets if settings else {}

    def kept(name: str) -> float:
        if settings and settings.sparsity_structure == Structure.CHANNEL:
            return stored[name].shape[-1] / specs[name].shape[-1]
        return nonzero[name] / math.prod(specs[name].shape)

    layers = {name: {"target": targets[name], "sparsity": 1 - kept(name)} for name in targets if name in stored}
    return Zeros(sum(nonzero.values()), layers)
