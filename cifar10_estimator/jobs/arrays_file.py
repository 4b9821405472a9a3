"""Reads an .npz file that a job may have written."""

from collections.abc import Iterable
from pathlib import Path

from cifar10_estimator.arrays import npz
from cifar10_estimator.buckets.mirror import fill
from cifar10_estimator.errors import UserError


def read_arrays(path: Path, required: Iterable[str], fix: str) -> npz.Arrays | None:
    """None if there is no such file. `fix` is what the user can do about a damaged one."""
    if not path.is_file():
        return None
    fill([path])
    try:
        return npz.read(path, required)
    except npz.Damaged:
        raise UserError(f"{path} is not as the job wrote it; {fix}.") from None
