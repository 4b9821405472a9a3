"""Which images went into a job's model, through all the jobs that it was warm-started from."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cifar10_estimator import console
from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.store import Store
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.opening import read_dataset
from cifar10_estimator.data.photos.images import files_under
from cifar10_estimator.data.subsets.copies import Listing
from cifar10_estimator.data.subsets.unseen import NO_DIGESTS, Seen
from cifar10_estimator.errors import UserError
from cifar10_estimator.hub import HUB
from cifar10_estimator.jobs import examples_file
from cifar10_estimator.jobs.directory import CONFIG_FILE, EXAMPLES_FILE, JobDirectory

FIXED_SUBSETS = "train", "validation"  # a job may be given other test examples
_WITHIN_JOB = r"((^|/)best)?((^|/)model\.ckpt-[^/]*)?$|/export/\w+/\d+/variables(/variables[^/]*)?$"


def parent_of(warm_start_from: str) -> JobDirectory | None:
    """The job whose checkpoint that is, if it is one of ours."""
    if not warm_start_from or warm_start_from.startswith(HUB):
        return None
    given = warm_start_from.rstrip("/")
    for place in (re.sub(_WITHIN_JOB, "", given), given):  # a job may itself be named best
        # The mirror of any other folder would download its files.
        if is_bucket(place) and "format_version" not in (Store(place).read(CONFIG_FILE) or ""):
            continue
        job_dir = JobDirectory(place)
        with contextlib.suppress(UserError):  # it is no job, or another program's
            job_dir.settings()
            return job_dir
    return None


def differing_subset(job_dir: JobDirectory, dataset: DataSet) -> str | None:
    """One that does not hold the job's examples. The first release recorded only their counts."""
    with job_dir.record() as record:
        counts, prints = (record["data"].get(key, {}) for key in ("counts", "fingerprints"))
    for name in FIXED_SUBSETS:
        count, fingerprint = len(dataset.subsets[name]), dataset.subsets[name].fingerprint()
        if (counts.get(name, count), prints.get(name, fingerprint)) != (count, fingerprint):
            return name
    return None


def as_divided_by(job_dir: JobDirectory, dataset: DataSet) -> DataSet | None:
    """With the job's own subsets and labels, if it is the job's data."""
    if (data := job_dir.settings()[1]).task != dataset.spec.task:
        return None
    dataset, draw = dataset.relabelled(data.class_names), job_dir.history().draw
    with contextlib.suppress(UserError):  # too few examples
        return None if differing_subset(job_dir, drawn := dataset.drawn(draw)) else drawn
    return None


def _earlier_states(job_dir: JobDirectory, dataset: DataSet) -> Iterator[DataSet]:
    """The data as it is, and as it was if all that happened since is that training images were added."""
    yield (dataset := dataset.relabelled(job_dir.settings()[1].class_names))
    pool, folder = dataset.given.get("train"), dataset.folder
    with job_dir.record() as record:
        counts = [record["data"].get("counts", {}).get(name, 0) for name in ("train", *dataset.to_hold_out)]
        is_checkable = "fingerprints" in record["data"]
    if pool and is_checkable and (added := len(dataset.readable(pool)) - sum(counts)) > 0:
        ages = [np.arange(len(pool))]
        with contextlib.suppress(OSError):
            statuses = [(folder / name).stat() for name in pool.ids] if folder else []
            ages += [np.array([getattr(each, time) for each in statuses]) for time in ("st_mtime", "st_ctime")] * bool(
                folder
            )
        for age in ages:
            oldest = np.sort(np.argsort(age, kind="stable")[:-added])
            yield dataclasses.replace(dataset, given=dataset.given | {"train": pool.select(oldest)})


def _possible_data(job_dir: JobDirectory, config: Config, at_hand: DataSet) -> Iterator[DataSet]:
    yield from _earlier_states(job_dir, at_hand)
    own = Path(config.data_dir)
    if next(files_under(own), None) and not (at_hand.folder and at_hand.folder.resolve() == own.resolve()):
        with contextlib.suppress(UserError):
            yield from _earlier_states(job_dir, read_dataset(config, config.model, None, job_dir.history().precedent))


def examples_of(job_dir: JobDirectory, at_hand: DataSet) -> tuple[Listing, np.ndarray] | None:
    """As `examples_file.read`. Earlier releases kept no list, so their data is found again by its fingerprints."""
    if (job_dir / EXAMPLES_FILE).is_file():
        return examples_file.read(job_dir / EXAMPLES_FILE)
    config = job_dir.settings()[0]
    for dataset in _possible_data(job_dir, config, at_hand):
        if (own := as_divided_by(job_dir, dataset)) and (listing := own.listing(own.subsets)):
            return listing, listing.digests[np.isin(listing.subsets, config.train_subset.split("+"))]
    return None


def seen_by(job_dir: JobDirectory, at_hand: DataSet, descendants: tuple[str, ...] = ()) -> Seen:
    """`at_hand` is the data that is about to be used, which is often the job's own."""
    config, seen = job_dir.settings()[0], Seen()
    with job_dir.record() as record:
        untraced = tuple(record.get("untraced", ()))
    if not config.synthetic:
        listing, trained = examples_of(job_dir, at_hand) or (None, NO_DIGESTS)
        validated = listing.digests[listing.subsets == "validation"] if listing else NO_DIGESTS
        seen = Seen(trained, validated, untraced if listing else (console.shown(job_dir.path.absolute()),))
    if (job_dir / EXAMPLES_FILE).is_file() or (name := console.shown(job_dir.path.resolve())) in descendants:
        return seen
    return seen | inherited(config.warm_start_from, at_hand, (*descendants, name))


def inherited(warm_start_from: str, at_hand: DataSet, descendants: tuple[str, ...] = ()) -> Seen:
    parent = parent_of(warm_start_from)
    return seen_by(parent, at_hand, descendants)._replace(validated=NO_DIGESTS) if parent else Seen()
