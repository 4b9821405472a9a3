"""examples-used.csv: each image's subset, and whether the model has been trained on it."""

import csv
import io
import itertools
import re
from pathlib import Path

import numpy as np

from cifar10_estimator.buckets.mirror import fill
from cifar10_estimator.data.contract import SUBSETS
from cifar10_estimator.data.subsets.copies import Listing
from cifar10_estimator.errors import UserError, listed
from cifar10_estimator.files import as_written, read_text, write_csv

_HEADER = ["id", "subset", "label", "trained_on", "copy_of", "digest"]
_DIGEST = re.compile(r"sha256:[0-9a-f]{16}")  # with the prefix, a spreadsheet never takes one for a number


def write(path: Path, listing: Listing, trained: np.ndarray) -> None:
    """A training image of an earlier job gets a row with no id, once the data no longer has it."""
    originals, is_trained = listing.originals(), np.isin(listing.digests, trained)
    copy_of = [listing.name_of(first) if first != own else "" for own, first in enumerate(originals.tolist())]
    columns = listing.ids, listing.subsets, listing.labels, np.where(is_trained, "yes", "no")
    earlier = (("", "", "", "yes", "", digest) for digest in np.setdiff1d(trained, listing.digests).tolist())
    rows = itertools.chain(zip(*(column.tolist() for column in columns), copy_of, listing.digests.tolist()), earlier)
    write_csv(path, _HEADER, ((*row[:-1], f"sha256:{row[-1]:016x}") for row in rows))


def _is_whole(row: list[str]) -> bool:
    is_known = len(row) == len(_HEADER) and row[1] in ("", *SUBSETS) and row[3] in ("yes", "no")
    return is_known and bool(_DIGEST.fullmatch(row[5]))


def read(path: Path) -> tuple[Listing, np.ndarray]:
    """The job's examples, and the digests of all that it has been trained on."""
    fill([path])
    try:
        header, *rows = filter(any, csv.reader(io.StringIO(read_text(path))))
    except (csv.Error, ValueError):
        header, rows = [], []
    if header != _HEADER or not rows or not all(map(_is_whole, rows)):
        raise UserError(f"{path} is not as the job wrote it; restore it, or delete it.")
    ids, subsets, labels, trained_on = (np.array([as_written(row[n]) for row in rows], object) for n in range(4))
    digests = np.array([int(row[5].partition(":")[2], 16) for row in rows], np.uint64)
    return Listing(*(column[subsets != ""] for column in (subsets, ids, labels, digests))), digests[trained_on == "yes"]


def changes(before: Listing, now: Listing) -> str:
    """Which images differ, by name. Empty where none does."""
    old, new = ({row[3]: row for row in zip(*(column.tolist() for column in each))} for each in (before, now))
    old_names, new_names = ({row[3]: each.name_of(at) for at, row in enumerate(zip(*each))} for each in (before, now))
    added, gone = (
        [names[key] for key in names if key not in others] for names, others in ((new_names, old), (old_names, new))
    )
    altered, kept = set(added) & set(gone), [key for key in new if key in old]
    kinds = {
        "added": [name for name in added if name not in altered],
        "removed": [name for name in gone if name not in altered],
        "changed": sorted(altered),
        "relabelled or in another subset": [new_names[key] for key in kept if old[key][::2] != new[key][::2]],
    }
    if not any(kinds.values()):  # a record's position also changes when another is added
        kinds["renamed or copied"] = sorted(set(now.ids.tolist()) ^ set(before.ids.tolist()))
    return "; ".join(f"{kind}: {listed(names)}" for kind, names in kinds.items() if names)
