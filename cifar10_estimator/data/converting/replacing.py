"""Which records a conversion may replace: those of the same source, and those that it would only write again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cifar10_estimator.config.choices import OF_IMAGE_FILES, DataSetKind, TaskKind
from cifar10_estimator.data.contract import SUBSETS
from cifar10_estimator.data.index import Index
from cifar10_estimator.data.records import tfrecord
from cifar10_estimator.data.records.features import FeatureNames
from cifar10_estimator.data.records.manifest import Manifest
from cifar10_estimator.data.sources.records import Records
from cifar10_estimator.data.sources.source import ReadOptions
from cifar10_estimator.errors import UserError


def _taken(data_dir: Path, held: str) -> UserError:
    return UserError(f"{data_dir} already holds {held}; choose another --data-dir, or delete those first.")


def _of_another_source(data_dir: Path, previous: Manifest | None) -> UserError:
    return _taken(data_dir, f"records of {previous.source}" if previous and previous.source else "other records")


def check_before(
    data_dir: Path, previous: Manifest | None, unlisted: Sequence[Path], dataset: str, source: str
) -> None:
    """`unlisted` are the records of a folder without a manifest. Only the original's CIFAR-10 may turn out equal."""
    if previous and previous.dataset != dataset:
        raise _taken(data_dir, f"{previous.dataset} records")
    is_other_folder = previous and dataset in OF_IMAGE_FILES and previous.source not in (None, source)
    if is_other_folder or (unlisted and dataset != DataSetKind.CIFAR10):
        raise _of_another_source(data_dir, previous)


def _scan(paths: Sequence[Path], task: str = TaskKind.SINGLE_LABEL) -> tfrecord.Scan:
    return tfrecord.Scan.joined(tfrecord.scan(path, FeatureNames(task=task)) for path in paths)


def earlier_index(data_dir: Path, previous: Manifest | None, now: Index) -> Index | None:
    """Of the records that are about to be replaced, so that their images can keep their subsets."""
    if not previous or all(map(now.has, SUBSETS)):
        return None
    try:
        earlier = Records(data_dir, ReadOptions()).index
    except UserError:  # they are damaged, which is a reason to convert again
        return None
    if previous.dataset not in OF_IMAGE_FILES:
        return earlier
    # A file is also known by its name, as it may have been edited.
    digests = dict(zip(now.ids, now.digests.tolist()))
    renewed = [digests.get(name, digest) for name, digest in zip(earlier.ids, earlier.digests.tolist())]
    return replace(earlier, digests=np.array(renewed, np.uint64))


def _same_examples(old: tfrecord.Scan, new: tfrecord.Scan) -> bool:
    return np.array_equal(old.labels, new.labels) and np.array_equal(old.checksums, new.checksums)


def _is_written_again(path: Path, staging: Path) -> bool:
    try:
        return _same_examples(_scan([path]), _scan([staging / path.name]))
    except UserError:  # it is damaged, or has no counterpart
        return False


def _is_of_same_source(data_dir: Path, previous: Manifest, staging: Path, manifest: Manifest) -> bool:
    """By the examples, where the sources' paths do not show it."""
    new = {
        subset: _scan([staging / name for name in names], manifest.spec.task)
        for subset, names in manifest.files.items()
    }
    new_ids = {name for scan in new.values() for name in scan.ids}
    for subset, names in previous.files.items():
        try:
            old = _scan([data_dir / name for name in names], previous.spec.task)
        except UserError:  # they are damaged
            continue
        # A folder that has grown still has most of its files' names.
        has_grown = previous.dataset in OF_IMAGE_FILES and np.mean([name in new_ids for name in old.ids]) > 0.5
        if not (has_grown or _same_examples(old, new[subset])):
            return False
    return True


def check_after(staging: Path, manifest: Manifest, previous: Manifest | None, unlisted: Sequence[Path]) -> None:
    """Once the new records are in `staging`."""
    data_dir = staging.parent
    if not all(_is_written_again(path, staging) for path in unlisted):
        raise _of_another_source(data_dir, None)
    if not previous:
        return
    if in_the_way := [name for name in manifest.file_names - previous.file_names if (data_dir / name).exists()]:
        raise _taken(data_dir, f"{min(in_the_way)}, which no conversion wrote")
    if previous.source != manifest.source and not _is_of_same_source(data_dir, previous, staging, manifest):
        raise _of_another_source(data_dir, previous)
