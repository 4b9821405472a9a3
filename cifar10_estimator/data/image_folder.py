"""A folder of image files, trained on as it is. Nothing is written, and the images keep their size and shape."""

import logging
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cifar10_estimator import console
from cifar10_estimator.data import images, threads
from cifar10_estimator.data.examples import Examples, of_any_size
from cifar10_estimator.data.manifest import Shape
from cifar10_estimator.data.sources import convert, folder
from cifar10_estimator.data.sources.source import RawSubset, ReadOptions
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)


def holds_images(data_dir: Path) -> bool:
    """Mostly, so that a picture beside raw CIFAR files does not count."""
    kinds = [images.is_image(path) for path in images.files_under(data_dir)]
    return sum(kinds) > 2 and (sum(kinds) > len(kinds) / 2 or not convert.raw_dataset_in(data_dir))


class _Checked(NamedTuple):
    position: int  # in the source's subset
    checksum: int
    shape: Shape


def _readable(root: Path, subset: str, raw: RawSubset, positions: np.ndarray) -> list[_Checked]:
    found: list[_Checked | None] = [None] * len(positions)
    ids, status = raw.ids or (), console.StatusLine(quiet_at_first=True)

    def check(number: int) -> None:
        path = root / ids[positions[number]]
        try:
            content = path.read_bytes()
            images.cut_out(content, lambda width, height: (0, 0, width, height), np.empty((8, 8, 3), np.uint8))
            found[number] = _Checked(positions[number], zlib.crc32(content), images.peek(content))
        except (images.UnreadableImage, OSError) as error:
            logger.warning(f"cannot read {path}, so it is passed over: {error}")
        status.show(f"Checking the {subset} images: {number:,} of {len(positions):,}")

    threads.for_each(len(positions), check)
    if not any(found):
        raise UserError(f"No {subset} image could be read; replace the files named above.")
    return [each for each in found if each]


class ImageFolder:
    """It has the subsets that `convert` would make of the folder."""

    def __init__(self, root: Path) -> None:
        source, self._root = folder.read_folder(root, ReadOptions(keeps_size=True)), root
        self.class_names = source.class_names
        self._subsets = {
            subset: (raw, _readable(root, subset, raw, positions))
            for subset, (raw, positions) in convert.partition(source, stratified=True).items()
        }
        self.stored_shapes = {each.shape for each in self._subsets["train"][1]}

    def _examples(self, raw: RawSubset, checked: Sequence[_Checked], shape: Shape, crop_fraction: float) -> Examples:
        positions, sizes = [each.position for each in checked], np.zeros((len(checked), 2), np.int32)
        ids, checksums = np.array(raw.ids)[positions], np.array([each.checksum for each in checked], np.uint32)

        def fill(position: int, choose_box: images.ChooseBox, out: np.ndarray) -> None:
            content = (path := self._root / ids[position]).read_bytes()
            if zlib.crc32(content) != checksums[position]:
                raise UserError(f"{path} was changed during the run; put it back, or start another job.")
            images.cut_out(content, choose_box, out, sizes[position])

        return of_any_size(raw.labels[positions].astype(np.int32), ids, checksums, fill, shape, crop_fraction)

    def subsets(self, shape: Shape, crop_fraction: float) -> dict[str, Examples]:
        return {name: self._examples(*own, shape, crop_fraction) for name, own in self._subsets.items()}
