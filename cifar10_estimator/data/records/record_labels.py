"""The labels of a set of records, for any task."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.config.schema import DataSettings
from cifar10_estimator.data import labels
from cifar10_estimator.data.contract import Shape
from cifar10_estimator.data.label_kinds import KINDS
from cifar10_estimator.data.labels import MOST_CLASSES, Cells
from cifar10_estimator.data.records import record_folder
from cifar10_estimator.data.records.manifest import Manifest
from cifar10_estimator.data.records.record_files import RecordFiles
from cifar10_estimator.errors import UserError

_FIX = "check its labels, --label-feature and --labels-offset"
Values = Mapping[str, Sequence[Sequence[Any]]]  # by subset and by record


def _tags(values: Values, names: Sequence[str], offset: int, may_be_hot: bool) -> tuple[Sequence[str], Values]:
    """Records list their tags by name or by number, or have a 0 or a 1 for every tag."""
    rows = [own for each in values.values() for own in each]
    flat, lengths = {value for own in rows for value in own}, set(map(len, rows))
    if any(isinstance(value, str) for value in flat):
        split = labels.tag_splitter({str(own[0]) for own in rows if own}) if max(lengths) == 1 else None
        named = {name: [split(str(own[0])) if split and own else own for own in each] for name, each in values.items()}
        return names or labels.sorted_classes(str(tag) for each in named.values() for own in each for tag in own), named
    if may_be_hot and len(lengths) == 1 and flat <= {0, 1}:
        count, offset = lengths.pop(), 0
        values = {name: [np.flatnonzero(own).tolist() for own in each] for name, each in values.items()}
    else:
        count = max((int(value) + 1 for value in flat if abs(value) <= MOST_CLASSES), default=0)
    names = names or list(map(str, range(offset, count)))
    by_number = dict(enumerate(names, offset))
    return names, {name: [[by_number.get(n, n) for n in own] for own in each] for name, each in values.items()}


def labels_of(
    root: Path,
    manifest: Manifest | None,
    files: dict[str, RecordFiles],
    task: str,
    shape: Shape,
    settings: DataSettings,
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """The names, and each subset's labels."""
    feature, offset, train = settings.label_feature, settings.labels_offset, files["train"]
    if train.is_unlabelled:
        raise UserError(f"{train.describe(0)} has no label; name its feature with --label-feature.")
    names: Sequence[str] = manifest.spec.class_names[offset:] if manifest else ()
    if task == TaskKind.SINGLE_LABEL:
        names = names if manifest else record_folder.class_names(root, files, shape, feature, offset)
        KINDS[task].check_count(names, root, _FIX)
        return tuple(names), {subset: own.checked_labels(offset, names) for subset, own in files.items()}
    values: Values = {subset: own.label_values() for subset, own in files.items()}
    width, features = len(values["train"][0]), (feature or "label").split(",")
    names = names or (features if len(features) > 1 else record_folder.listed_names(root, feature, offset))
    if task == TaskKind.MULTI_LABEL:
        names, values = _tags(values, names, offset, may_be_hot=not manifest)
    elif len(names) != width:
        names = features if width == 1 else [f"{features[0]}_{number}" for number in range(width)]
    KINDS[task].check_count(names, root, _FIX)

    def encoded(subset: str) -> np.ndarray:
        cells: list[Cells] = [tuple(map(str, own)) for own in values[subset]]
        return KINDS[task].encoded(cells, names, files[subset].describe)

    return tuple(names), {subset: encoded(subset) for subset in files}
