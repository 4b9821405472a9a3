"""export-check.png: a few of a job's images, one above another, on which exports are checked without the data."""

import numpy as np
from PIL import Image

from cifar10_estimator.buckets.mirror import fill
from cifar10_estimator.data.contract import Shape
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import replacing
from cifar10_estimator.jobs.directory import SAMPLE_FILE, JobDirectory

_IMAGES = 4


def sample_of(examples: Examples) -> np.ndarray:
    return examples.read(examples.spread(_IMAGES))


def write_sample(job_dir: JobDirectory, examples: Examples) -> None:
    column = np.concatenate(sample_of(examples))
    with replacing(job_dir / SAMPLE_FILE) as scratch:
        Image.fromarray(column[..., 0] if column.shape[2] == 1 else column).save(scratch, "PNG")


def read_sample(job_dir: JobDirectory, shape: Shape) -> np.ndarray | None:
    """None if the job has none."""
    path = job_dir / SAMPLE_FILE
    if not path.is_file():
        return None
    fill([path])
    try:
        with Image.open(path, formats=["PNG"]) as column:
            return np.asarray(column, np.uint8).reshape(-1, *shape)
    except (Image.UnidentifiedImageError, ValueError):
        raise UserError(f"{path} is not as the job wrote it; delete it.") from None
