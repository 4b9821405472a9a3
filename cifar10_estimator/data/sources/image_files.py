"""What the readers of image files share: from each file's label as text to a Source."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cifar10_estimator.config.choices import AUTO, Resize, TaskKind
from cifar10_estimator.data import labels
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.labels import Cells
from cifar10_estimator.data.photos import colours, images
from cifar10_estimator.data.sources.source import AS_THEY_ARE, LARGEST_KEPT_SIDE, RawSubset, ReadOptions, Source
from cifar10_estimator.data.subsets.copies import group_digests
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)

_DEFAULT_SIDE = 64


class Entry(NamedTuple):
    id: str
    cells: Cells
    group: str


class Part(NamedTuple):
    """One subset, by example."""

    ids: list[str]
    labels: np.ndarray
    groups: np.ndarray | None


class Found(NamedTuple):
    class_names: tuple[str, ...]
    subsets: dict[str, Part]
    content: Callable[[str], bytes]  # of the file with this id


def _without(entries: Sequence[Entry], excluded: set[str], task: str) -> list[Entry]:
    if task == TaskKind.MULTI_LABEL:
        return [each._replace(cells=tuple(tag for tag in each.cells if tag not in excluded)) for each in entries]
    return [each for each in entries if excluded.isdisjoint(each.cells)]


def _check_trained(source: Path, entries: Mapping[str, Sequence[Entry]], names: Sequence[str]) -> None:
    trained = {name for entry in entries["train"] for name in entry.cells}
    for entry in (entry for own in entries.values() for entry in own if not trained.issuperset(entry.cells)):
        fix = f"; {advice}" if (advice := labels.advice_on(names)) else "; add some, or give it to --exclude-labels"
        raise UserError(f"The class {entry.cells[0]} of {source / entry.id} has no training images{fix}.")


def labelled(
    source: Path,
    entries: Mapping[str, Sequence[Entry]],
    options: ReadOptions,
    content: Callable[[str], bytes],
    listed_names: Sequence[str] = (),
) -> Found:
    """`listed_names` are the classes or columns in their order, where the source lists them."""
    task, are_numbers = options.task, options.task == TaskKind.REGRESSION
    names = listed_names or labels.sorted_classes(n for own in entries.values() for each in own for n in each.cells)
    given = options.settings.exclude_labels
    excluded = labels.excluded(given, set(names), options.is_for_training and not are_numbers)
    entries = {subset: kept for subset, own in entries.items() if (kept := _without(own, excluded, task))}
    names = tuple(name for name in names if are_numbers or name not in excluded)
    if not entries or (options.is_for_training and "train" not in entries):
        raise UserError(f"{source} has no labelled training images; add some, or check --exclude-labels.")
    if options.is_for_training:
        labels.check_count(task, names, source, "put each class in a folder of its own, or check the labels")
        if task == TaskKind.SINGLE_LABEL and not listed_names:
            _check_trained(source, entries, names)

    def part(own: Sequence[Entry]) -> Part:
        encoded = labels.encoded(task, [each.cells for each in own], names, lambda at: str(source / own[at].id))
        groups = group_digests([each.group for each in own]) if options.settings.group_column else None
        return Part([each.id for each in own], encoded, groups)

    return Found(names, {subset: part(own) for subset, own in entries.items()}, content)


def _converted_spec(found: Found, options: ReadOptions) -> DataSpec:
    settings, shapes, extents = options.settings, [], []
    for subset, name in ((subset, name) for subset, part in found.subsets.items() for name in part.ids):
        with suppress(images.UnreadableImage, OSError):  # named when it is converted
            shapes.append(images.peek(content := found.content(name)))
            extents += [images.extent(content)] if subset == "train" else []
    sizes, channels, side = (
        {each[:2] for each in shapes},
        max((each[2] for each in shapes), default=3),
        settings.image_size,
    )
    if options.keeps_size:
        shape = AS_THEY_ARE
    elif side is None and len(sizes) == 1 and max(size := sizes.pop()) <= LARGEST_KEPT_SIDE:
        shape = *size, channels
    else:
        if side is None:
            logger.info(f"Images are resized to {_DEFAULT_SIDE}×{_DEFAULT_SIDE}; see --image-size and --keep-size.")
        shape = side or _DEFAULT_SIDE, side or _DEFAULT_SIDE, channels
        if settings.resize == AUTO:
            images.warn_of_crops(images.kept_by_crops(shapes, shape))
    return DataSpec(
        shape,
        found.class_names,
        resize=Resize.CROP if settings.resize == AUTO else settings.resize,
        pixel_range=colours.range_for(settings.pixel_range, extents),
        to_srgb=True,
        task=options.task,
    )


def with_pixels(found: Found, options: ReadOptions) -> Source:
    spec = _converted_spec(found, options)

    def file(part: Part, position: int) -> bytes:
        return found.content(part.ids[position])

    def image(part: Part, position: int) -> np.ndarray | bytes:
        try:
            content = file(part, position)
        except OSError as error:
            raise images.UnreadableImage(error.strerror) from None
        return images.as_png_or_jpeg(content, spec) if spec.shape == AS_THEY_ARE else images.load(content, spec)

    subsets = {
        subset: RawSubset(
            part.labels, functools.partial(image, part), part.ids, 0, functools.partial(file, part), part.groups
        )
        for subset, part in found.subsets.items()
    }
    return Source(spec, subsets)
