"""Ordinary TensorFlow checkpoints, written from and read into NumPy arrays."""

import contextlib
import logging
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cifar10_estimator.buckets.mirror import fill
from cifar10_estimator.compat import cpu_session, plain_file_errors, tf, v1
from cifar10_estimator.errors import UserError, first_line
from cifar10_estimator.files import flush_to_disk, plain_path, replacing
from cifar10_estimator.models.contract import Values
from cifar10_estimator.towers.variables import GLOBAL_STEP

logger = logging.getLogger(__name__)

_STEM = "model.ckpt"


class Damaged(UserError):
    pass


def prefix(folder: Path, step: int) -> Path:
    return folder / f"{_STEM}-{step}"


def saved_steps(folder: Path) -> list[int]:
    """The index file is moved into place last, so only finished checkpoints are listed."""
    matches = (re.fullmatch(rf"{_STEM}-(\d+)\.index", path.name) for path in folder.glob(f"{_STEM}-*"))
    return sorted(int(match[1]) for match in matches if match)


def what_is_kept(folder: Path) -> str:
    """For the message of a run that fails."""
    steps = saved_steps(folder)
    return f"the checkpoint of step {steps[-1]} is kept" if steps else "nothing was saved"


def _files(checkpoint: Path) -> list[Path]:
    """Its data, then its index."""
    own = re.compile(rf"{re.escape(checkpoint.name)}(\.(index|data-\d+-of-\d+))?")
    return sorted(
        (path for path in checkpoint.parent.iterdir() if own.fullmatch(path.name)), key=lambda path: path.name
    )


def _load(checkpoint: Path) -> Values:
    with tempfile.TemporaryDirectory() as scratch:  # TensorFlow would take a name such as run[1] for a pattern
        for path in _files(checkpoint):
            Path(scratch, "linked" + path.name.removeprefix(checkpoint.name)).symlink_to(path.absolute())
        reader = tf.train.load_checkpoint(f"{scratch}/linked")
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def read(checkpoint: Path | str) -> Values:
    """Raises Damaged only where its files can be read and are wrong. Otherwise it is the system's error."""
    checkpoint = Path(checkpoint)
    failures = (tf.errors.OpError, ValueError, RuntimeError, IndexError)
    fill(_files(checkpoint))
    with contextlib.suppress(*failures):
        return _load(checkpoint)
    for path in {checkpoint if checkpoint.is_file() else Path(f"{checkpoint}.index"), *_files(checkpoint)}:
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    try:
        return _load(checkpoint)
    except failures as error:
        reason = re.sub(r"\S*/linked", checkpoint.name.replace("\\", "/"), first_line(error))
        raise Damaged(f"The checkpoint {checkpoint} is damaged ({reason}); choose another.") from None


def publish(folder: Path) -> None:
    """Writes the `checkpoint` file, by which Estimator finds the latest one."""
    names = [prefix(folder, step).name for step in saved_steps(folder)]
    if not names:
        (folder / "checkpoint").unlink(missing_ok=True)
        return
    with replacing(folder / "checkpoint") as scratch:
        lines = [f'model_checkpoint_path: "{names[-1]}"', *(f'all_model_checkpoint_paths: "{n}"' for n in names)]
        scratch.write_text("\n".join(lines) + "\n")


def keep_only(folder: Path, steps: list[int]) -> None:
    for step in set(saved_steps(folder)) - set(steps):
        for path in reversed(_files(prefix(folder, step))):
            path.unlink()
    publish(folder)


def write_tensors(checkpoint: Path, values: Mapping[str, np.ndarray]) -> None:
    with tf.Graph().as_default(), tf.device("/device:CPU:0"):
        feeds = {v1.placeholder(np.asarray(value).dtype): value for value in values.values()}
        target = str(plain_path(checkpoint.parent) / checkpoint.name)
        slices = [""] * len(values)
        save = tf.raw_ops.SaveV2(prefix=target, tensor_names=list(values), shape_and_slices=slices, tensors=list(feeds))
        with cpu_session(plain=True) as session:
            session.run(save, feeds)


def write(folder: Path, values: Mapping[str, np.ndarray], keep: int) -> Path:
    target, staging = prefix(folder, int(values[GLOBAL_STEP])), folder / ".saving"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        with plain_file_errors(target):
            write_tensors(staging / target.name, values)
        for path in _files(staging / target.name):
            flush_to_disk(path)
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(staging)
    publish(folder)
    keep_only(folder, saved_steps(folder)[-keep:])
    return target


def link(source: Path, folder: Path, values: Mapping[str, np.ndarray]) -> None:
    """Gives `folder` the checkpoint of `source` that holds these values, with no second copy where links are allowed.

    They are hard links, so either folder may drop its own.
    """
    checkpoint = prefix(source, int(values[GLOBAL_STEP]))
    folder.mkdir(exist_ok=True)
    with contextlib.suppress(OSError):
        for path in (paths := _files(checkpoint)):
            (folder / path.name).unlink(missing_ok=True)
            (folder / path.name).hardlink_to(path)
        if paths and paths[-1].suffix == ".index":
            publish(folder)
            return
    write(folder, values, keep=0)


def newest_whole(folder: Path, set_aside: bool = False) -> tuple[Path, Values] | None:
    """Passes over damaged checkpoints. `set_aside` moves them to `damaged/`, out of a new run's way."""
    for step in reversed(saved_steps(folder)):
        try:
            return prefix(folder, step), read(prefix(folder, step))
        except Damaged:
            logger.warning(f"the checkpoint of step {step} is damaged; falling back to the one before.")
            if set_aside:
                (folder / "damaged").mkdir(exist_ok=True)
                for path in _files(prefix(folder, step)):
                    path.replace(folder / "damaged" / path.name)
    return None
