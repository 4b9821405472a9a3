"""Which records a conversion may replace: those of the same source, and those that it would only write again."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from cifar10_estimator.config.choices import DataSetKind, TaskKind
from cifar10_estimator.data.records import tfrecord
from cifar10_estimator.data.records.features import FeatureNames
from cifar10_estimator.data.records.manifest import Manifest
from cifar10_estimator.data.subsets.copies import Listing
from cifar10_estimator.data.subsets.splits import Draw
from cifar10_estimator.errors import UserError

OF_IMAGE_FILES = (DataSetKind.FOLDER, DataSetKind.PARQUET)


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


def _index(paths: Sequence[Path], task: str = TaskKind.SINGLE_LABEL) -> tfrecord.Index:
    each = (tfrecord.index(path, False, FeatureNames(task=task)) for path in paths)
    return tfrecord.Index(*map(np.concatenate, zip(*each)))


def drawn_by_position(data_dir: Path, previous: Manifest | None) -> Listing | None:
    """An earlier release's records of image files. Drawn again in that way, one more file would reshuffle them."""
    if previous and previous.dataset in OF_IMAGE_FILES and previous.draw is not Draw.BY_CONTENT:
        with suppress(UserError, IndexError):  # they are damaged
            old = {subset: _index([data_dir / name for name in names]) for subset, names in previous.files.items()}
            return Listing.of(
                {name: (own.ids, own.labels, own.digests) for name, own in old.items()}, previous.spec.class_names
            )
    return None


def _same_examples(old: tfrecord.Index, new: tfrecord.Index) -> bool:
    return np.array_equal(old.labels, new.labels) and np.array_equal(old.checksums, new.checksums)


def check_after(staging: Path, manifest: Manifest, previous: Manifest | None, unlisted: Sequence[Path]) -> None:
    """Once the new records are in `staging`."""
    data_dir, staged = staging.parent, {name for names in manifest.files.values() for name in names}
    listed = {name for names in previous.files.values() for name in names} if previous else set()
    for path in unlisted:
        is_equal = False
        with suppress(UserError):
            is_equal = path.name in staged and _same_examples(_index([path]), _index([staging / path.name]))
        if not is_equal:
            raise _of_another_source(data_dir, None)
    if previous and (in_the_way := sorted(name for name in staged - listed if (data_dir / name).exists())):
        raise _taken(data_dir, f"{in_the_way[0]}, which no conversion wrote")
    if not previous or previous.source == manifest.source:
        return
    new = {
        subset: _index([staging / name for name in names], manifest.spec.task)
        for subset, names in manifest.files.items()
    }
    for subset, names in previous.files.items():
        try:
            old = _index([data_dir / name for name in names], previous.spec.task)
        except UserError:
            continue  # they are damaged, which is a reason to convert again
        # The first release recorded no source. A folder that has grown still has most of its files' names.
        kept = np.isin(old.ids, np.concatenate([index.ids for index in new.values()])).mean()
        has_grown = previous.dataset in OF_IMAGE_FILES and kept > 0.5
        if not (has_grown or _same_examples(old, new[subset])):
            raise _of_another_source(data_dir, previous)
