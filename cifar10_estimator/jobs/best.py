"""The best checkpoint so far, and the choice of a checkpoint by name."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cifar10_estimator.config.schema import Config
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import read_json, write_json
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.models.contract import Values
from cifar10_estimator.optim.contract import Variant
from cifar10_estimator.tasks.contract import Metric, Task

FINAL, BEST, LATEST = "final", "best", "latest"
_MOST_RETRIES = 5


def _checked(entry: dict[str, Any], path: Path) -> dict[str, Any]:
    scores = [value for key, value in entry.items() if key.startswith("validation_")]
    are_numbers = all(type(value) in (int, float) for value in scores)
    if not (type(entry.get("global_step")) is int and entry["global_step"] >= 0 and scores and are_numbers):
        raise UserError(f"{path} is not as the job wrote it; restore it, or delete it.")
    return entry


def read_best(job_dir: JobDirectory) -> dict[str, Any] | None:
    path = job_dir / BEST / "best.json"
    if job_dir.backlog.is_open and job_dir.coming_best:
        return job_dir.coming_best
    return _checked(read_json(path, "restore it, or delete it"), path) if path.exists() else None


def best_entry(step: int, metrics: Mapping[str, Any], task: Task, variant: Variant) -> dict[str, Any]:
    scores = {f"validation_{metric.name}": float(metrics[metric.name]) for metric in task.deciding}
    return {"global_step": step, **scores} | ({variant.label: True} if variant.label else {})


def deciding_score(entry: dict[str, Any], task: Task) -> tuple[Metric, float] | None:
    """The first of the task's deciding metrics that the entry has, and its value."""
    for metric in task.deciding:
        if f"validation_{metric.name}" in entry:
            return metric, entry[f"validation_{metric.name}"]
    return None


def beats_best(job_dir: JobDirectory, entry: dict[str, Any], task: Task, variant: Variant) -> bool:
    """A checkpoint is no rival if it is from before the variant settled, or of another kind of model."""
    best = read_best(job_dir)
    if entry["global_step"] < variant.settled_step:
        return False
    if not best or best["global_step"] < variant.settled_step or not (standing := deciding_score(best, task)):
        return True
    metric, value = standing
    same_kind = "".join(key for key, each in best.items() if each is True) == variant.label
    return not same_kind or metric.beats(entry[f"validation_{metric.name}"], value)


def ends_with_best(config: Config) -> bool:
    return config.ends_with_best or bool(config.early_stopping_patience)


def final_step(job_dir: JobDirectory) -> int | None:
    """Of the job's model, where that is its best checkpoint and not its latest. Only `best/` may be left of a run."""
    if not job_dir.is_ours or (job_dir.saved_steps() and not ends_with_best(job_dir.settings()[0])):
        return None
    best = read_best(job_dir)
    return best["global_step"] if best else None


def record_best(job_dir: JobDirectory, entry: dict[str, Any]) -> None:
    """Call it once that step's checkpoint is in the folder; the one before is then removed."""
    write_json(job_dir / BEST / "best.json", entry)
    checkpoints.keep_only(job_dir / BEST, [entry["global_step"]])


def choose_checkpoint(job_dir: JobDirectory, choice: str) -> tuple[Path, Values]:
    """`choice` is as --checkpoint takes it. If a running job removes the checkpoint meanwhile, it chooses again."""
    for _ in range(_MOST_RETRIES):
        with contextlib.suppress(FileNotFoundError):
            return _choose(job_dir, choice)
    return _choose(job_dir, choice)


def _choose(job_dir: JobDirectory, choice: str) -> tuple[Path, Values]:
    if choice == FINAL or (choice == LATEST and not job_dir.saved_steps()):
        choice = LATEST if final_step(job_dir) is None else BEST
    best = None if choice == LATEST else read_best(job_dir)
    if choice == LATEST or not (best or job_dir.saved_steps()):
        if newest := checkpoints.newest_whole(job_dir.path):
            return newest
        raise UserError(f"{job_dir} has no checkpoint yet; train first.")
    if choice == BEST and not best:
        raise UserError(f"{job_dir} has not been validated yet, so it has no best checkpoint; drop --checkpoint.")
    step = best["global_step"] if best and choice == BEST else int(choice)
    for folder in (job_dir / BEST, job_dir.path):
        if step in checkpoints.saved_steps(folder):
            return checkpoints.prefix(folder, step), checkpoints.read(checkpoints.prefix(folder, step))
    if best != read_best(job_dir):
        return _choose(job_dir, choice)
    if choice == BEST:
        raise UserError(f"{job_dir / BEST} has no checkpoint of step {step}; restore it, or delete its best.json.")
    kept = ", ".join(map(str, job_dir.saved_steps()))
    raise UserError(f"{job_dir} has no checkpoint of step {step}; choose best, or one of {kept}.")
