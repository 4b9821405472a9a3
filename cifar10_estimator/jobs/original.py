"""A job directory of the TensorFlow 1 example, which records no settings: they are read off its checkpoint."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.buckets import storage
from cifar10_estimator.buckets.mirror import fill
from cifar10_estimator.compat import read_saved_graph
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.records.manifest import CIFAR10_CLASSES, CIFAR10_SHAPE
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import checkpoints, foreign
from cifar10_estimator.jobs.directory import CONFIG_FILE, JobDirectory
from cifar10_estimator.jobs.extensions import KEEP_MASKS
from cifar10_estimator.models.contract import Model, Values

logger = logging.getLogger(__name__)

UNUSED_CLASS = "unused"  # the example has one logit more than it has classes
_LEAST_FUSED_EPSILON = np.float32(1.001e-5)  # TensorFlow 1 raised the usual 1e-5 to this
_FLAGS_FOR = {
    "momentum": "--optimizer=momentum",
    "adam_m": "--optimizer=adam",
    "adam_v": "--optimizer=adam",
    "average": "its --moving-average-decay",
}


def _read_off_graph(checkpoint: Path, convolutions: int) -> dict[str, Any]:
    """The graph is saved beside a checkpoint, unless it has been deleted."""
    fill([path := Path(f"{checkpoint}.meta")])
    nodes = read_saved_graph(path.read_bytes()) if path.is_file() else []
    tower = [node for node in nodes if node.name.startswith("resnet/tower_0/")]
    if tower and (activations := sum(node.op == "Relu" for node in tower)) != convolutions:
        raise UserError(
            f"{checkpoint} is of an edited network, with {activations} ReLUs where the original has {convolutions}; "
            "use its own script, with `run`."
        )
    epsilons = {np.float32(node.attr["epsilon"].f) for node in tower if re.fullmatch(r"FusedBatchNorm(V\d)?", node.op)}
    epsilons.discard(_LEAST_FUSED_EPSILON)
    return {"batch_norm_epsilon": float(str(max(epsilons)))} if epsilons else {}


def resnet_settings(checkpoint: Path, stored: Values) -> dict[str, Any]:
    names = foreign.usual_names(stored)
    convolutions = sum(bool(re.fullmatch(r"resnet/conv2d(_\d+)?/kernel", name)) for name in names)
    if convolutions % 6 != 1 or convolutions < 7 or "resnet/dense/kernel" not in names:
        raise UserError(
            f"{checkpoint.parent} has no {CONFIG_FILE}, and its checkpoints are not of the TensorFlow 1 example's "
            "ResNet; give the folder of a training run, or use its own script, with `run`."
        )
    return {"num_layers": convolutions + 1, **_read_off_graph(checkpoint, convolutions)}


def data_spec(stored: Values, names: tuple[str, ...] | None = None) -> DataSpec:
    """Every logit is kept, so that the probabilities are the original's. Ten unnamed classes are CIFAR-10's."""
    logits = foreign.usual_names(stored)["resnet/dense/kernel"].shape[-1]
    names = names or (CIFAR10_CLASSES if logits in (10, 11) else tuple(map(str, range(logits))))
    if logits not in (len(names), len(names) + 1):
        raise UserError(f"The model has {logits} logits, and the data {len(names)} classes; correct --data-dir.")
    return DataSpec(CIFAR10_SHAPE, (*names, UNUSED_CLASS)[:logits])


def without_unused(names: tuple[str, ...]) -> tuple[str, ...]:
    return names[:-1] if names[-1] == UNUSED_CLASS else names


# --resume-from


def _newest(given: str) -> tuple[Path, Values]:
    folder = storage.source_of(given)
    if (folder / CONFIG_FILE).exists():
        raise UserError(f"--resume-from={given} is not a TensorFlow 1 job; give it, or a copy of it, as --job-dir.")
    if not (newest := checkpoints.newest_whole(folder)):
        raise UserError(f"--resume-from={given} holds no checkpoint; give the folder that has the model.ckpt files.")
    return newest


def _settings_of_source(config: Config, job_dir: JobDirectory) -> dict[str, Any]:
    if job_dir.is_ours and job_dir.saved_steps():  # the source may be gone by now
        before = job_dir.settings()[0]
        if not before.resume_from:
            raise UserError(f"{job_dir} holds a run of its own; choose a new --job-dir, or drop --resume-from.")
        return {name: getattr(before, name) for name in ("num_layers", "batch_norm_epsilon", *KEEP_MASKS)}
    checkpoint, stored = _newest(config.resume_from)
    masks = KEEP_MASKS if any(name.endswith("/mask") for name in stored) else {}
    return masks | (resnet_settings(checkpoint, stored) if config.model == "resnet" else {})


def with_settings_of_source(config: Config, job_dir: JobDirectory) -> Config:
    """Under --resume-from, they take the place of defaults."""
    found = _settings_of_source(config, job_dir) if config.resume_from else {}
    if found.get("num_layers", config.num_layers) != config.num_layers != Config.num_layers:
        raise UserError(
            f"{config.resume_from} has {found['num_layers']} layers; drop --num-layers={config.num_layers}."
        )
    return dataclasses.replace(config, **{n: v for n, v in found.items() if getattr(config, n) == getattr(Config, n)})


def state_of_source(given: str, model: Model, own_slots: set[str]) -> Values:
    """Its step, weights, statistics, slots and masks. `own_slots` are the kinds that this run keeps."""
    checkpoint, stored = _newest(given)
    values, slots = foreign.translate(model, stored, checkpoint)
    for slot in sorted(slot for slot in slots if foreign.SLOTS.get(slot) not in own_slots):
        fix = f"add {_FLAGS_FOR[foreign.SLOTS[slot]]}, or " if slot in foreign.SLOTS else ""
        raise UserError(
            f"{checkpoint} has {slot} slots, which this run would lose; {fix}take its weights alone with "
            "--warm-start-from."
        )
    return values
