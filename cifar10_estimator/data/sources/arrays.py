"""Images that are in memory and of one shape: published data sets, random images, and a program's own."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.config.models import ModelRecord
from cifar10_estimator.data.contract import SUBSETS, DataSpec
from cifar10_estimator.data.examples import Pixels, joined_pixels, pixels_of_array, resized_pixels
from cifar10_estimator.data.index import Index, digest_of, text_column
from cifar10_estimator.data.label_kinds import CLASSES, LabelKind
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.records.tfrecord import planes_of
from cifar10_estimator.data.sources.source import ReadOptions, Source
from cifar10_estimator.errors import UserError


class Part(NamedTuple):
    """One subset."""

    pixels: np.ndarray
    labels: np.ndarray
    first_id: int = 0  # an image's id is its place in the source's file


def _resized(array: np.ndarray, data: DataSpec) -> Pixels:
    def visit(place: int, work: Callable[[images.Stored], Any]) -> Any:
        return work(array[place])

    return resized_pixels(visit, len(array), data)


class Arrays(Source):
    def __init__(self, kind: LabelKind, names: Sequence[str], parts: Mapping[str, Part]) -> None:
        self._arrays = [part.pixels for part in parts.values()]
        self.stored_shapes = np.array([self._arrays[0].shape[1:]])
        ids, subsets, digests, checksums = [], [], [], []
        for subset, part in parts.items():
            for number, image in enumerate(part.pixels, part.first_id):
                content = planes_of(image)  # so that it has the same digest in a record
                ids.append(str(number))
                subsets.append(subset)
                digests.append(digest_of(content))
                checksums.append(zlib.crc32(content))
        self.index = Index.of(
            kind,
            names,
            ids,
            np.concatenate([part.labels for part in parts.values()]),
            subsets=text_column(subsets),
            digests=np.array(digests, np.uint64),
            checksums=np.array(checksums, np.uint32),
        )

    def pixels(self, data: DataSpec) -> Pixels:
        parts = [pixels_of_array(own) if own.shape[1:] == data.shape else _resized(own, data) for own in self._arrays]
        return joined_pixels(parts, data.shape)


def published(names: Sequence[str], parts: Mapping[str, Part]) -> Arrays:
    for subset, (_, labels, _) in parts.items():
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= len(names)))):
            raise UserError(
                f"Example {wrong[0]} of the {subset} data has label {labels[wrong[0]]}, outside the range "
                f"0 to {len(names) - 1}; check --dataset, or get the files again."
            )
    source = Arrays(CLASSES, names, parts)
    source.is_published = True
    return source


def random_images(model: ModelRecord, options: ReadOptions) -> Arrays:
    """For --synthetic. They have the shape that the model was made for."""
    side, rng, parts = options.settings.image_size, np.random.default_rng(0), {}
    shape = (side, side, model.image_shape[2]) if side else model.image_shape
    for subset, count in zip(SUBSETS, (model.examples, model.examples // 8, model.examples // 8)):
        pixels = rng.integers(0, 256, (count, *shape), np.uint8)
        parts[subset] = Part(pixels, options.kind.random(rng, count, model.classes))
    return Arrays(options.kind, [str(number) for number in range(model.classes)], parts)
