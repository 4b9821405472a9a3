"""The job directory: whose it is, who is using it, and what its config.json says."""

import contextlib
import dataclasses
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cifar10_estimator import files
from cifar10_estimator.config.parsing import parse_settings
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.dataset import DataSpec
from cifar10_estimator.data.splits import Draw
from cifar10_estimator.errors import UserError, listed
from cifar10_estimator.files import read_json
from cifar10_estimator.jobs import checkpoints, storage
from cifar10_estimator.jobs.history import History, Stretch

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
MODEL_FILE = "initial-model.keras"
EXAMPLES_FILE, SAMPLE_FILE = "examples-used.csv", "export-check.png"
_LOCK = ".lock"
OUTCOMES = ("best", "export", "result.json", "training.json", "report.json", "samples.png")
_WRITTEN = re.compile(
    "|".join(
        [
            *map(re.escape, (*OUTCOMES, MODEL_FILE, EXAMPLES_FILE, SAMPLE_FILE)),
            r"mistakes-\w+\.png|checkpoint|damaged|\.saving|.*\.(index|ckpt)|model\.ckpt-.*",
        ]
    )
)


def refuse_anothers(job_dir: Path) -> None:
    """A folder is ours once it has our config.json. Until then, it may hold nothing that a run would write over."""
    if job_dir.is_file():
        raise UserError(f"--job-dir={job_dir} is a file; give a folder.")
    if (job_dir / CONFIG_FILE).exists():
        read_job(job_dir)
        return
    taken = sorted(path.name for path in job_dir.glob("*") if _WRITTEN.fullmatch(path.name) and has_content(path))
    if (job_dir / _LOCK).is_file() and not re.fullmatch(r"(process \d+ on .*)?", files.read_text(job_dir / _LOCK)):
        taken.append(_LOCK)
    if (job_dir / CONFIG_FILE).exists():  # a run that has just started wrote them
        return
    if any(name.endswith((".index", ".ckpt")) for name in taken):
        raise UserError(
            f"{job_dir} holds another program's checkpoints; choose a new --job-dir and add "
            f"--resume-from={job_dir} to go on from them, or --warm-start-from={job_dir} for their weights alone."
        )
    if taken:
        raise UserError(f"{job_dir} holds another program's {listed(taken)}; choose a new --job-dir.")


def has_content(path: Path) -> bool:
    return not path.is_dir() or any(path.iterdir())


@contextlib.contextmanager
def in_use(job_dir: Path) -> Iterator[None]:
    """Keeps other runs out."""
    refuse_anothers(job_dir)
    job_dir.mkdir(parents=True, exist_ok=True)
    lock = job_dir / _LOCK
    with contextlib.ExitStack() as held:
        for attempts_left in reversed(range(5)):  # `is_in_use` holds the lock for a moment
            try:
                descriptor = held.enter_context(files.locked(lock, wait=False))
                break
            except BlockingIOError:
                if not attempts_left:
                    user = files.read_text(lock)
                    raise UserError(f"{job_dir} is in use by {user}; stop that, or choose another --job-dir.") from None
                time.sleep(0.07)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield


def is_in_use(job_dir: Path) -> bool:
    if not (job_dir / _LOCK).exists():
        return False
    try:
        with files.locked(job_dir / _LOCK, wait=False):
            return False
    except BlockingIOError:
        return True


@contextlib.contextmanager
def stored_record(job_dir: Path) -> Iterator[dict[str, Any]]:
    """config.json. An entry that the block misses in it is reported as the file's fault."""
    path, fix = job_dir / CONFIG_FILE, "restore it, or choose another --job-dir"
    if not path.is_file():
        raise UserError(f"{job_dir} has no {CONFIG_FILE}; give --job-dir the folder of a training run.")
    try:
        yield read_json(path, fix, FORMAT_VERSION)
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is incomplete ({error}); {fix}.") from None


def read_job(job_dir: Path) -> tuple[Config, DataSpec]:
    with stored_record(job_dir) as stored:
        config, data = Config(**parse_settings(stored["config"] | {"job_dir": str(job_dir)})), stored["data"]
        return config, DataSpec(tuple(data["shape"]), tuple(data["class_names"]), data["crop_fraction"])


def read_run(job_dir: Path) -> dict[str, Any]:
    """The last run's `Job.run`."""
    with stored_record(job_dir) as stored:
        return stored["run"]


def record_stop(job_dir: Path, step: int) -> None:
    """Tells an evaluator that a callback ended the run before its last step."""
    if not (job_dir / CONFIG_FILE).is_file():  # the user's own Estimator
        return
    with stored_record(job_dir) as stored:
        files.write_json(job_dir / CONFIG_FILE, stored | {"run": stored["run"] | {"stopped_at": step}})


def read_history(job_dir: Path) -> History:
    steps = checkpoints.saved_steps(job_dir)
    if not (steps and (job_dir / CONFIG_FILE).is_file()):
        return History()
    with stored_record(job_dir) as stored:
        if "history" in stored:
            return History.from_json(stored["history"], steps[-1])
        # The first release kept none.
        sizes = stored.get("run", {}).get("batch_sizes") or [stored["config"]["train_batch_size"]]
        per_step = sum(sizes) / (1 if stored.get("run", {}).get("synchronous", True) else len(sizes))
        return History(steps[-1], (Stretch(0, 0, per_step),), frozenset(), Draw.SPREAD)


def with_seed(config: Config) -> Config:
    """A run that was given no seed draws one, and keeps it when it resumes."""
    if config.seed is not None:
        return config
    job_dir = storage.folder_of(config.job_dir)
    seed = read_job(job_dir)[0].seed if (job_dir / CONFIG_FILE).is_file() else None
    return dataclasses.replace(config, seed=secrets.randbelow(2**31) if seed is None else seed)


def data_differences(before: DataSpec, now: DataSpec) -> list[str]:
    if before.shape != now.shape:
        return [f"its images are {before.shape}, not {now.shape}"]
    if len(before.class_names) != len(now.class_names):
        return [f"it has {len(before.class_names)} classes, not {len(now.class_names)}"]
    renamed = [(old, new) for old, new in zip(before.class_names, now.class_names) if old != new]
    # Records without names number their classes, which agrees with any names.
    named = [(old, new) for old, new in renamed if not (old.isdecimal() or new.isdecimal())]
    return [f"it has the class {old}, not {new}" for old, new in named[:1]]
