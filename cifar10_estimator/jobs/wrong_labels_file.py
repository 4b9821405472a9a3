"""The job's list of likely wrong labels. People may edit its CSV file, so the report reads a copy of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from cifar10_estimator.arrays import npz
from cifar10_estimator.data.index import text_column
from cifar10_estimator.files import write_csv
from cifar10_estimator.jobs.arrays_file import read_arrays
from cifar10_estimator.jobs.directory import DOUBTS_FILE, WRONG_LABELS_FILE, JobDirectory


class Doubted(NamedTuple):
    id: str
    subset: str
    label: str
    suggested: str
    doubt: float  # from 0 to 1


def write(job_dir: JobDirectory, rows: Sequence[Doubted]) -> None:
    write_csv(job_dir / WRONG_LABELS_FILE, list(Doubted._fields), ([*row[:-1], f"{row.doubt:.6f}"] for row in rows))
    columns = {name: text_column([getattr(row, name) for row in rows]) for name in Doubted._fields}
    npz.write(job_dir / DOUBTS_FILE, columns)


def read(job_dir: JobDirectory) -> list[Doubted] | None:
    columns = read_arrays(job_dir / DOUBTS_FILE, Doubted._fields, "run the job's command again, which rewrites it")
    if columns is None:
        return None
    return list(map(Doubted, *(columns[name] for name in Doubted._fields)))
