"""index.npz: the job's index with all that it settled about its data, and the images that went into its model."""

import json
from typing import NamedTuple

import numpy as np

from cifar10_estimator.arrays import npz
from cifar10_estimator.buckets.mirror import fill
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.index import COLUMNS, Index, text_column
from cifar10_estimator.data.settled import Settled
from cifar10_estimator.data.subsets.unseen import Seen
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs.directory import INDEX_FILE, JobDirectory


class Kept(NamedTuple):
    settled: Settled | None  # None if the job's images cannot be told
    seen: Seen


def write(job_dir: JobDirectory, settled: Settled, seen: Seen) -> None:
    index = settled.index
    notes = {
        "spec": settled.spec.to_json(),
        "drawn": index.drawn,
        "pixel_settings": settled.pixel_settings,
        "reading": settled.reading,
        "unreadable": settled.unreadable,
        "untraced": seen.untraced,
    }
    columns = {name: getattr(index, name) for name in COLUMNS}
    npz.write(job_dir / INDEX_FILE, columns | {"trained": seen.trained, "notes": text_column([json.dumps(notes)])})


def with_validated(trained: np.ndarray, index: Index, untraced: tuple[str, ...]) -> Seen:
    return Seen(trained, index.digests[index.rows_of("validation")], untraced)


def read(job_dir: JobDirectory) -> Kept | None:
    path = job_dir / INDEX_FILE
    if not path.is_file():
        return None
    fill([path])
    try:
        stored = npz.read(path, [*COLUMNS, "trained", "notes"])
    except npz.Damaged:
        raise UserError(f"{path} is not as the job wrote it; restore it, or delete it.") from None
    notes = json.loads(stored["notes"][0])
    spec = DataSpec.from_json(notes["spec"])
    index = Index(spec.kind, spec.class_names, drawn=tuple(notes["drawn"]), **{name: stored[name] for name in COLUMNS})
    settled = Settled(index, spec, notes["pixel_settings"], notes["reading"], tuple(notes["unreadable"]))
    return Kept(settled, with_validated(stored["trained"], index, tuple(notes["untraced"])))
