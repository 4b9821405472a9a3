"""MNIST, and anything else in its IDX form."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from cifar10_estimator.data.labels import MOST_CLASSES
from cifar10_estimator.data.sources.archives import read_files
from cifar10_estimator.data.sources.arrays import Part, published
from cifar10_estimator.data.sources.source import Source
from cifar10_estimator.errors import UserError, first_line

IDX_FILE = re.compile(r"(?:.*[-_])?(train|t10k|test|val|validation)[-_](images|labels)[-._]idx\d?(?:-\w+)?(?:\.gz)?")
_SUBSET_OF = {"t10k": "eval", "test": "eval", "val": "validation"}
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def _array(name: str, content: bytes) -> np.ndarray:
    try:
        if content[:2] == b"\x1f\x8b":  # by content: browsers unpack files and keep the .gz
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{name} is truncated or corrupt ({first_line(error)}); download it again.") from None
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES:
        raise UserError(f"{name} is not an IDX file; download it again.")
    kind, start = np.dtype(_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if len(content) != start + math.prod(shape) * kind.itemsize:
        raise UserError(f"{name} is truncated or too long for its stated shape {shape}; download it again.")
    return np.frombuffer(content, kind, offset=start).reshape(shape)


def read_idx(source: Path) -> Source:
    arrays: dict[tuple[str, str], np.ndarray] = {}
    for name, content in read_files(source, IDX_FILE.fullmatch).items():
        match = IDX_FILE.fullmatch(name)
        assert match
        array = _array(name, content)
        if not np.array_equal(arrays.setdefault((_SUBSET_OF.get(match[1], match[1]), match[2]), array), array):
            raise UserError(f"{source} holds several IDX data sets ({name} is one); keep one in a folder.")
    subsets, shapes = {}, set()
    for subset in sorted({"train"} | {subset for subset, _ in arrays}):
        pixels, labels = arrays.get((subset, "images")), arrays.get((subset, "labels"))
        if pixels is None or labels is None:
            raise UserError(
                f"{source} lacks the {subset} images or labels; name them like train-images-idx3-ubyte "
                "and train-labels-idx1-ubyte."
            )
        pixels = pixels[..., None] if pixels.ndim == 3 else pixels
        if pixels.ndim != 4 or pixels.shape[3] not in (1, 3) or pixels.dtype != np.uint8:
            raise UserError(f"The {subset} images are {pixels.dtype} {pixels.shape}; store grey or RGB bytes.")
        if labels.ndim not in (1, 2) or len(labels) != len(pixels) or not labels.size:
            raise UserError(f"The {subset} set has {len(pixels)} images and {labels.size} labels; pair them up.")
        # Extended label files, such as QMNIST's, keep the class in the first column.
        subsets[subset] = Part(pixels, labels.reshape(len(labels), -1)[:, 0].astype(np.int64))
        shapes.add(pixels.shape[1:])
    if len(shapes) > 1:
        raise UserError(f"{source} mixes the image shapes {sorted(shapes)}; keep one data set in a folder.")
    classes = 1 + max(int(subset.labels.max()) for subset in subsets.values())
    if classes > MOST_CLASSES:
        raise UserError(
            f"{source} has the label {classes - 1:,}, but the limit is {MOST_CLASSES:,} classes; check the files."
        )
    return published(tuple(map(str, range(classes))), subsets)
