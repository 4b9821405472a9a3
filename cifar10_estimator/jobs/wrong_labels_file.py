"""The job's list of likely wrong labels, for people and for the report."""

import csv
import io
from collections.abc import Sequence
from typing import NamedTuple

from cifar10_estimator.buckets.mirror import fill
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import as_written, read_text, write_csv
from cifar10_estimator.jobs.directory import WRONG_LABELS_FILE, JobDirectory


class Doubted(NamedTuple):
    id: str
    subset: str
    label: str
    suggested: str
    doubt: float  # from 0 to 1


def write(job_dir: JobDirectory, rows: Sequence[Doubted]) -> None:
    write_csv(job_dir / WRONG_LABELS_FILE, list(Doubted._fields), ([*row[:-1], f"{row.doubt:.6f}"] for row in rows))


def read(job_dir: JobDirectory) -> list[Doubted] | None:
    path = job_dir / WRONG_LABELS_FILE
    if not path.is_file():
        return None
    fill([path])
    damaged = UserError(f"{path} is not as the job wrote it; run the job's command again, which rewrites it.")
    try:
        header, *rows = filter(any, csv.reader(io.StringIO(read_text(path))))
        doubted = [
            Doubted(as_written(name), subset, as_written(label), as_written(suggested), float(doubt))
            for name, subset, label, suggested, doubt in rows
        ]
    except (csv.Error, ValueError):
        raise damaged from None
    if tuple(header) != Doubted._fields:
        raise damaged
    return sorted(doubted, key=lambda row: -row.doubt)  # a spreadsheet may have saved it in another order
