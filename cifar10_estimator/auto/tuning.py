"""The settings of fine-tuning: of the last blocks after a probe, or of a whole network."""

import math
import re
from typing import Any

from cifar10_estimator.models.contract import Model, layers_of
from cifar10_estimator.training.plan import Plan

_ENOUGH_EPOCHS, _ENOUGH_STEPS, _MOST_EPOCHS = 12, 600, 40
_WARMUP_SHARE, _LEAST_WARMUP = 0.2, 3
_LEAST_STEPS = 100
_CPU_BATCH = 16
_LAST_BLOCKS_RATE = 2  # times the model's own
# A whole network learns more of small details from a head that knows nothing yet.
_FROM_FRESH_HEAD: dict[str, Any] = {"fit_head": False, "rich_features": False, "head_lr_factor": 10}


def most_steps(examples: int, batch_size: int) -> int:
    """More would only overfit."""
    epoch = examples / batch_size
    return math.ceil(min(max(_ENOUGH_EPOCHS * epoch, _ENOUGH_STEPS), _MOST_EPOCHS * epoch))


def all_but_last_third(model: Model) -> str:
    """The pattern for --freeze."""
    layers = [each.removeprefix("backbone/") for each in dict.fromkeys(layers_of(model.weights).values())]
    blocks = [layer for layer in layers if re.search(r"block\d+$", layer)]
    first_trained = blocks[-math.ceil(len(blocks) / 3)]
    return f"backbone/({'|'.join(layers[: layers.index(first_trained)])})/"


def _batch_size(plan: Plan, pinned: tuple[str, ...], examples: int) -> int:
    """GPUs want large batches, but a small set needs enough steps."""
    if "train_batch_size" in pinned:
        return plan.config.train_batch_size
    towers = len(plan.devices.towers)
    return max(_CPU_BATCH, towers, min(32 * towers, examples // 256 * 8) if plan.devices.on_gpus else 0)


def most_epochs(plan: Plan, pinned: tuple[str, ...], examples: int) -> float:
    batch = _batch_size(plan, pinned, examples)
    return most_steps(examples, batch) * batch / examples


def least_epochs(plan: Plan, pinned: tuple[str, ...], examples: int) -> float:
    """After a probe. Fewer hardly change it, and another candidate makes better use of their time."""
    wanted = max(1, _LEAST_STEPS * _batch_size(plan, pinned, examples) / examples)
    return min(wanted, most_epochs(plan, pinned, examples))


def settings_for(plan: Plan, pinned: tuple[str, ...], freeze: str, examples: int, epochs: float) -> dict[str, Any]:
    """`plan` is the backbone's probe."""
    batch = _batch_size(plan, pinned, examples)
    steps = min(most_steps(examples, batch), math.ceil(epochs * examples / batch))
    steps = plan.length.total_steps if "train_steps" in pinned else steps
    rate = plan.config.learning_rate * (batch / _CPU_BATCH) ** 0.5 * (_LAST_BLOCKS_RATE if freeze else 1)
    return ({} if freeze else _FROM_FRESH_HEAD) | {
        "freeze": freeze,
        "train_batch_size": batch,
        "train_steps": steps,
        "warmup_steps": max(_LEAST_WARMUP, round(_WARMUP_SHARE * steps)),
        "learning_rate": float(f"{rate:.2g}"),
        "label_smoothing": 0.1,  # without it, the probe's head leaves hardly any loss to learn from
    }
