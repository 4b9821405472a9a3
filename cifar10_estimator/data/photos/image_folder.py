"""A folder of image files, trained on as it is. Nothing is written, and the images keep their size and shape."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.data.contract import DataSpec, Shape
from cifar10_estimator.data.examples import Examples, of_any_size
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.photos.checks import Checks
from cifar10_estimator.data.photos.colours import Extent
from cifar10_estimator.data.sources import convert, folder
from cifar10_estimator.data.sources.source import ReadOptions
from cifar10_estimator.errors import UserError


def holds_images(data_dir: Path, least: int = 3) -> bool:
    """Mostly, so that a picture beside raw CIFAR files does not count."""
    kinds = list(map(images.is_image, images.names_under(data_dir)))
    return sum(kinds) >= least and (sum(kinds) > len(kinds) / 2 or not convert.raw_dataset_in(data_dir))


class ImageFolder:
    """Its subsets include the images that cannot be read, as these take part in the draw that `convert` makes."""

    def __init__(self, root: Path, options: ReadOptions) -> None:
        self._root, (self.class_names, self._parts, _) = root, folder.find_labels(root, options)
        self.task, checker = options.task, Checks(root, reads_heic=not options.precedent.is_released)
        ids = [name for part in self._parts.values() for name in part.ids]
        checks, ends = checker.of(ids), np.cumsum([len(part.ids) for part in self._parts.values()])
        self._checks = dict(zip(self._parts, np.split(checks, ends)))
        for subset in (name for name, own in self._checks.items() if not own["shape"].any()):
            raise images.none_readable(subset, checker.last_fault)
        self.unreadable = [ids[position] for position in np.flatnonzero(~checks["shape"].all(1))]

    @property
    def stored_shapes(self) -> list[Shape]:
        """Of the training images, as are the `extents`."""
        return [tuple(shape) for shape in self._checks["train"]["shape"].tolist() if all(shape)]

    @property
    def extents(self) -> list[Extent]:
        found = self._checks["train"]["extent"]
        return [Extent(*each) for each in found[~np.isnan(found[:, 0])].tolist()]

    def _examples(self, subset: str, data: DataSpec) -> Examples:
        part, checksums, digests = (
            self._parts[subset],
            *(self._checks[subset][n].copy() for n in ("checksum", "digest")),
        )
        ids = np.array(part.ids)

        def visit(position: int, work: Callable[[images.Stored], Any]) -> Any:
            path = self._root / ids[position]
            try:
                content = path.read_bytes()
            except FileNotFoundError:
                raise UserError(f"{path} was moved or deleted during the run; put it back.") from None
            if zlib.crc32(content) != checksums[position]:
                raise UserError(f"{path} was changed during the run; put it back, or start another job.")
            return work(content)

        return Examples(part.labels, ids, of_any_size(visit, len(ids), data), visit, checksums, digests, part.groups)

    def subsets(self, data: DataSpec) -> dict[str, Examples]:
        return {name: self._examples(name, data) for name in self._parts}
