"""The labels of a set of records, for any task."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.config.schema import DataSettings
from cifar10_estimator.data import labels, marks
from cifar10_estimator.data.contract import Shape
from cifar10_estimator.data.label_kinds import KINDS
from cifar10_estimator.data.labels import MOST_CLASSES, Cells
from cifar10_estimator.data.records import record_folder
from cifar10_estimator.data.records.manifest import Manifest
from cifar10_estimator.data.records.record_files import RecordFiles
from cifar10_estimator.data.records.tfrecord import REMAKE
from cifar10_estimator.data.tag_lists import tag_splitter
from cifar10_estimator.errors import UserError

_FIX = "check its labels, --label-feature and --labels-offset"
Values = Mapping[str, Sequence[Sequence[Any]]]  # by subset and by record


def _are_marks(rows: Sequence[Sequence[Any]]) -> bool:
    """Whether every record has a yes or a no for every tag."""
    if len(set(map(len, rows))) != 1 or any(isinstance(value, str) for own in rows for value in own):
        return False
    return marks.are_marks(np.array(rows, float))


def _marked_tags(values: Values) -> dict[str, np.ndarray]:
    tags = marks.tags_of(np.array([own for each in values.values() for own in each], float))
    return dict(zip(values, np.split(tags, np.cumsum([len(each) for each in values.values()]))))


def _listed_tags(values: Values, names: Sequence[str], offset: int) -> tuple[Sequence[str], Values]:
    """The names, and each record's tags by name. Records list them by name or by number."""
    rows = [own for each in values.values() for own in each]
    flat = {value for own in rows for value in own}
    if any(isinstance(value, str) for value in flat):
        split = tag_splitter({str(own[0]) for own in rows if own}) if max(map(len, rows)) == 1 else None
        named = {name: [split(str(own[0])) if split and own else own for own in each] for name, each in values.items()}
        return names or labels.sorted_classes(str(tag) for each in named.values() for own in each for tag in own), named
    count = max((int(value) + 1 for value in flat if abs(value) <= MOST_CLASSES), default=0)
    names = names or list(map(str, range(offset, count)))
    by_number = dict(enumerate(names, offset))
    return names, {name: [[by_number.get(n, n) for n in own] for own in each] for name, each in values.items()}


def _converted_tags(files: RecordFiles, count: int) -> np.ndarray:
    """It undoes `LabelKind.in_record`."""
    tags = np.full((len(files), count), marks.ABSENT, np.uint8)
    for position, numbers in enumerate(files.label_values()):
        for number in numbers:
            if number not in range(-count, count):
                raise UserError(f"{files.describe(position)} has the tag {number}, which the manifest lacks; {REMAKE}.")
            if number < 0:
                tags[position, -1 - int(number)] = marks.UNKNOWN
            else:
                tags[position, int(number)] = marks.PRESENT
    return tags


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
    if task == TaskKind.MULTI_LABEL and manifest:
        names = manifest.spec.class_names
        return names, {subset: _converted_tags(own, len(names)) for subset, own in files.items()}

    values: Values = {subset: own.label_values() for subset, own in files.items()}
    width, features = len(values["train"][0]), (feature or "label").split(",")
    names = names or (features if len(features) > 1 else record_folder.listed_names(root, feature, offset))
    if task == TaskKind.MULTI_LABEL and _are_marks([own for each in values.values() for own in each]):
        names = names or list(map(str, range(width)))
        if len(names) < width:
            raise UserError(f"{train.describe(0)} has {width} tags, and labels.txt names {len(names)}; name them all.")
        KINDS[task].check_count(names, root, _FIX)
        padding = (0, 0), (0, len(names) - width)
        return tuple(names), {subset: np.pad(own, padding) for subset, own in _marked_tags(values).items()}
    if task == TaskKind.MULTI_LABEL:
        names, values = _listed_tags(values, names, offset)
    elif len(names) != width:
        names = features if width == 1 else [f"{features[0]}_{number}" for number in range(width)]
    KINDS[task].check_count(names, root, _FIX)

    def encoded(subset: str) -> np.ndarray:
        cells: list[Cells] = [tuple(map(str, own)) for own in values[subset]]
        return KINDS[task].encoded(cells, names, files[subset].describe)

    return tuple(names), {subset: encoded(subset) for subset in files}
