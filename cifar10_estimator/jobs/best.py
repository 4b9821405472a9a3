"""The best checkpoint so far, and the choice of a checkpoint by name."""

import contextlib
from pathlib import Path
from typing import Any

from cifar10_estimator.errors import UserError
from cifar10_estimator.files import read_json, write_json
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.models.contract import Values
from cifar10_estimator.optim.contract import Variant
from cifar10_estimator.tasks.contract import Metric

BEST, LATEST = "best", "latest"
_MOST_RETRIES = 5


def read_best(job_dir: JobDirectory) -> dict[str, Any] | None:
    path = job_dir / BEST / "best.json"
    if job_dir.backlog.is_open and job_dir.coming_best:
        return job_dir.coming_best
    return read_json(path, "delete it") if path.exists() else None


def beats_best(job_dir: JobDirectory, step: int, value: float, metric: Metric, variant: Variant) -> bool:
    """A checkpoint is no rival if it is from before the variant settled, or of another kind of model."""
    best = read_best(job_dir)
    if step < variant.settled_step:
        return False
    if not best or best["global_step"] < variant.settled_step:
        return True
    same_kind = "".join(key for key, each in best.items() if each is True) == variant.label
    return not same_kind or metric.beats(value, best[f"validation_{metric.name}"])


def best_entry(step: int, value: float, metric: Metric, variant: Variant) -> dict[str, Any]:
    return {"global_step": step, f"validation_{metric.name}": value} | ({variant.label: True} if variant.label else {})


def record_best(job_dir: JobDirectory, entry: dict[str, Any]) -> None:
    """Call it once that step's checkpoint is in the folder; the one before is then removed."""
    write_json(job_dir / BEST / "best.json", entry)
    checkpoints.keep_only(job_dir / BEST, [entry["global_step"]])


def choose_checkpoint(job_dir: JobDirectory, choice: str) -> tuple[Path, Values]:
    """`choice` is latest, best or a step. If a running job removes the checkpoint meanwhile, it chooses again."""
    for _ in range(_MOST_RETRIES):
        with contextlib.suppress(FileNotFoundError):
            return _choose(job_dir, choice)
    return _choose(job_dir, choice)


def _choose(job_dir: JobDirectory, choice: str) -> tuple[Path, Values]:
    best = read_best(job_dir)
    if choice == LATEST or not job_dir.saved_steps():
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
    kept = ", ".join(map(str, job_dir.saved_steps()))
    raise UserError(f"{job_dir} has no checkpoint of step {step}; choose best, or one of {kept}.")
