"""A folder of image files, trained on as it is. Nothing is written, and the images keep their size and shape."""

import logging
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cifar10_estimator import console
from cifar10_estimator.data import threads
from cifar10_estimator.data.contract import DataSpec, Shape
from cifar10_estimator.data.examples import Examples, of_any_size
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.sources import convert, folder
from cifar10_estimator.data.sources.source import RawSubset, ReadOptions
from cifar10_estimator.data.subsets.copies import digest_of
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)


def holds_images(data_dir: Path, least: int = 3) -> bool:
    """Mostly, so that a picture beside raw CIFAR files does not count."""
    kinds = [images.is_image(path) for path in images.files_under(data_dir)]
    return sum(kinds) >= least and (sum(kinds) > len(kinds) / 2 or not convert.raw_dataset_in(data_dir))


class _Checked(NamedTuple):
    checksum: int
    digest: int
    shape: Shape | None  # if it can be read


def _check(root: Path, subset: str, ids: Sequence[str]) -> list[_Checked]:
    found, status = [_Checked(0, 0, None)] * len(ids), console.StatusLine(quiet_at_first=True)

    def check(number: int) -> None:
        try:
            content = (path := root / ids[number]).read_bytes()
            found[number] = _Checked(zlib.crc32(content), digest_of(content), None)
            images.cut_out(content, lambda width, height: (0, 0, width, height), np.empty((8, 8, 3), np.uint8))
            found[number] = found[number]._replace(shape=images.peek(content))
        except (images.UnreadableImage, OSError) as error:
            logger.warning(f"cannot read {path}, so it is passed over: {error}")
        status.show(f"Checking the {subset} images: {number:,} of {len(ids):,}")

    threads.for_each(len(ids), check)
    if not any(each.shape for each in found):
        raise UserError(f"No {subset} image could be read; replace the files named above.")
    return found


class ImageFolder:
    """Its subsets include the images that cannot be read, as these take part in the draw that `convert` makes."""

    def __init__(self, root: Path, is_for_training: bool = True) -> None:
        source, self._root = folder.read_folder(root, ReadOptions(keeps_size=True), is_for_training), root
        self.class_names = source.class_names
        self._subsets = {name: (raw, _check(root, name, raw.ids or ())) for name, raw in source.subsets.items()}
        self.unreadable = [
            name for raw, own in self._subsets.values() for name, each in zip(raw.ids or (), own) if not each.shape
        ]

    @property
    def stored_shapes(self) -> set[Shape]:
        return {each.shape for each in self._subsets["train"][1] if each.shape}

    def _examples(self, raw: RawSubset, checked: Sequence[_Checked], data: DataSpec) -> Examples:
        ids, sizes = np.array(raw.ids), np.zeros((len(checked), 2), np.int32)
        checksums = np.array([each.checksum for each in checked], np.uint32)
        digests = np.array([each.digest for each in checked], np.uint64)

        def fill(position: int, choose_box: images.ChooseBox, out: np.ndarray) -> None:
            path = self._root / ids[position]
            try:
                content = path.read_bytes()
            except FileNotFoundError:
                raise UserError(f"{path} was moved or deleted during the run; put it back.") from None
            if zlib.crc32(content) != checksums[position]:
                raise UserError(f"{path} was changed during the run; put it back, or start another job.")
            images.cut_out(content, choose_box, out, data.interpolation, sizes[position])

        return Examples(raw.labels.astype(np.int32), ids, *of_any_size(fill, data), checksums, digests)

    def subsets(self, data: DataSpec) -> dict[str, Examples]:
        return {name: self._examples(*own, data) for name, own in self._subsets.items()}
