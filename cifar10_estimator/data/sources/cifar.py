"""CIFAR-10 and CIFAR-100, in the binary and the Python version."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.data.records.manifest import CIFAR10_CLASSES
from cifar10_estimator.data.sources.archives import read_files
from cifar10_estimator.data.sources.arrays import Part, published
from cifar10_estimator.data.sources.source import Source
from cifar10_estimator.errors import UserError, first_line
from cifar10_estimator.files import decode_text

_IMAGE_BYTES = 3072
CIFAR10_FILE = re.compile(r"(data_batch_[1-5]|test_batch)(\.bin)?|batches\.meta(\.txt)?")
_CIFAR100_FILE = re.compile(r"(train|test)(\.bin)?|meta|fine_label_names\.txt")


def _latin1(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and nothing that could run code."""

    def find_class(self, module: str, name: str) -> Any:
        array = np.zeros(1)
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): array.__reduce__()[0],
            ("numpy.core.multiarray", "scalar"): array[0].__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): array.__reduce_ex__(5)[0],
            ("_codecs", "encode"): _latin1,  # how Python 3 writes bytes in protocol 2
        }
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is refused")
        return allowed[key]


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(name: str, content: bytes, *keys: str) -> list[Any]:
    try:
        stored = _ArrayUnpickler(io.BytesIO(content), encoding="bytes").load()
        by_text = {_text(key): value for key, value in stored.items()}
        return [by_text[key] for key in keys]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{name} is not a CIFAR file ({first_line(error)}); download it again.") from None


def _batch(files: dict[str, bytes], source: Path, name: str, label_bytes: int) -> Part:
    if f"{name}.bin" in files:
        content, row = files[f"{name}.bin"], label_bytes + _IMAGE_BYTES
        if not content or len(content) % row:
            raise UserError(f"{name}.bin is truncated: its size is not a multiple of {row}; download it again.")
        table = np.frombuffer(content, np.uint8).reshape(-1, row)
        planes, labels = table[:, label_bytes:], table[:, label_bytes - 1]
    elif name in files:
        stored = _unpickle(name, files[name], "data", "labels" if label_bytes == 1 else "fine_labels")
        planes, labels = map(np.asarray, stored)
        if planes.dtype != np.uint8 or planes.shape != (labels.size, _IMAGE_BYTES):
            raise UserError(f"{name} does not hold one 3,072-byte image for each label; download it again.")
    else:
        raise UserError(f"{source} has no {name} or {name}.bin; check --source and --dataset.")
    return Part(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels.astype(np.int64).ravel())


def _joined(batches: list[Part]) -> Part:
    return Part(np.concatenate([each.pixels for each in batches]), np.concatenate([each.labels for each in batches]))


def _names(files: dict[str, bytes], text_file: str, pickled_file: str, key: str) -> tuple[str, ...]:
    if text_file in files:
        return tuple(decode_text(files[text_file], text_file).split())
    if pickled_file in files:
        return tuple(map(_text, _unpickle(pickled_file, files[pickled_file], key)[0]))
    return ()


def read_cifar10(source: Path) -> Source:
    files = read_files(source, CIFAR10_FILE.fullmatch)
    batches = {
        "train": [f"data_batch_{i}" for i in range(1, 5)],
        "validation": ["data_batch_5"],
        "eval": ["test_batch"],
    }
    subsets = {subset: _joined([_batch(files, source, name, 1) for name in names]) for subset, names in batches.items()}
    subsets["validation"] = subsets["validation"]._replace(first_id=len(subsets["train"].labels))
    names = _names(files, "batches.meta.txt", "batches.meta", "label_names")
    return published(names or CIFAR10_CLASSES, subsets)


def read_cifar100(source: Path) -> Source:
    files = read_files(source, _CIFAR100_FILE.fullmatch)
    subsets = {subset: _batch(files, source, name, 2) for subset, name in (("train", "train"), ("eval", "test"))}
    names = _names(files, "fine_label_names.txt", "meta", "fine_label_names")
    return published(names or tuple(map(str, range(100))), subsets)
