"""Decodes each image file once, so that a fault shows before training and not hours into it."""

import contextlib
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cifar10_estimator.arrays.cache import Cache
from cifar10_estimator.console import ProgressBar
from cifar10_estimator.data import threads
from cifar10_estimator.data.index import digest_of, text_column
from cifar10_estimator.data.photos import images
from cifar10_estimator.files import stamp

# The extent is NaN for an image of 8 bits.
_CHECK = np.dtype([("checksum", "u4"), ("digest", "u8"), ("shape", "i4", 3), ("extent", "f8", 3), ("surplus", "u1")])
_LEAST_REMEMBERED = 100  # files; fewer take no time
Content = Callable[[str], bytes]  # of the file with this id


class Checks(NamedTuple):
    found: np.ndarray  # a _CHECK for each file. Its shape is zeros if it cannot be read
    faults: dict[str, str]  # by id


def check_files(ids: Sequence[str] | np.ndarray, content_of: Content) -> Checks:
    found, faults = np.zeros(len(ids), _CHECK), {}

    def check(row: int) -> None:
        try:
            content = content_of(ids[row])
            images.check_decodes(content)
            extent = images.extent(content) or (np.nan,) * 3
            found[row] = zlib.crc32(content), digest_of(content), images.peek(content), extent, images.surplus(content)
        except (images.UnreadableImage, OSError) as error:
            faults[row] = str(error)
        progress.update()

    with ProgressBar("Checking the images", len(ids)) as progress:
        threads.for_each(len(ids), check)
    return Checks(found, {ids[row]: faults[row] for row in sorted(faults)})


def check_folder(root: Path, ids: np.ndarray) -> Checks:
    """It remembers what it found until a file changes. One that could not be read is tried again."""
    cache, prefix = Cache("checks", root.resolve(), _CHECK), os.path.join(root, "")
    found, stamps = np.zeros(len(ids), _CHECK), np.zeros((len(ids), 3), np.int64)
    for row, name in enumerate(ids):
        with contextlib.suppress(OSError):  # it is named when it is read
            stamps[row] = stamp(os.stat(prefix + name))

    if earlier := cache.load(["ids", "stamps", "found"]):
        rows_then = {name: row for row, name in enumerate(earlier["ids"])}
        rows = np.array([rows_then.get(name, -1) for name in ids], int)
        is_unchanged = (rows >= 0) & (earlier["stamps"][rows] == stamps).all(1)
        found[is_unchanged] = earlier["found"][rows[is_unchanged]]

    is_new = ~found["shape"].all(1)
    found[is_new], faults = check_files(ids[is_new], lambda name: Path(prefix + name).read_bytes())
    if len(ids) >= _LEAST_REMEMBERED and found["shape"][is_new].any():
        cache.save({"ids": text_column(ids), "stamps": stamps, "found": found})
    return Checks(found, faults)
