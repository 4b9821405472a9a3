"""The record schemas: writing ours, and indexing ours, the original's and TF-slim's."""

import hashlib
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from cifar10_estimator.compat import tf, v1
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import cache_dir, replacing

_HEADER_BYTES, _FOOTER_BYTES = 12, 4
REMAKE = "copy it again, or convert the data again"


class Index(NamedTuple):
    """One file's examples, parsed once, so that a batch is only a read of known byte ranges."""

    offsets: np.ndarray  # of each image's bytes within the file
    lengths: np.ndarray
    labels: np.ndarray  # -1 where a record has none
    ids: np.ndarray  # empty text where a record has none
    encoded: np.ndarray  # whether each image is a PNG or JPEG, not raw planes


def serialize(image: np.ndarray, label: int, example_id: str | None = None) -> bytes:
    example = tf.train.Example()
    feature = example.features.feature
    feature["image"].bytes_list.value.append(image.transpose(2, 0, 1).tobytes())
    feature["label"].int64_list.value.append(label)
    if example_id is not None:
        feature["id"].bytes_list.value.append(example_id.encode(errors="backslashreplace"))
    return example.SerializeToString(deterministic=True)


def _checked_records(path: Path) -> Iterator[bytes]:
    if not path.is_file():
        raise UserError(f"{path} is missing; {REMAKE}.")
    count = size = 0
    try:
        for record in v1.io.tf_record_iterator(str(path)):
            yield record
            count += 1
            size += _HEADER_BYTES + len(record) + _FOOTER_BYTES
    except tf.errors.OpError as error:
        with path.open("rb") as file:
            if count == 0 and file.read(3) == b"\x1f\x8b\x08":
                raise UserError(f"{path} is compressed; unpack it with gunzip.") from None
        fault = "truncated" if "truncated" in error.message else "corrupt"
        raise UserError(f"{path} is {fault} at record {count}; {REMAKE}.") from None
    if size != path.stat().st_size:
        raise UserError(f"{path} is truncated at record {count}; {REMAKE}.")


def _first(feature: Any, *names: str) -> Any:
    for name in names:
        if name in feature:
            for value in feature[name].bytes_list.value or feature[name].int64_list.value:
                return value
    return None


def _scan(path: Path) -> Index:
    rows, position = [], 0
    for number, record in enumerate(_checked_records(path)):
        try:
            feature = tf.train.Example.FromString(record).features.feature
        except DecodeError:
            raise UserError(f"Record {number} of {path} is not a tf.train.Example; {REMAKE}.") from None
        image, label = _first(feature, "image", "image/encoded"), _first(feature, "label", "image/class/label")
        if not isinstance(image, bytes) or isinstance(label, bytes):
            raise UserError(
                f"Record {number} of {path} has the features {sorted(feature)}; write bytes as "
                "'image' or 'image/encoded' and an int64 as 'label' or 'image/class/label'."
            )
        name = _first(feature, "id", "image/filename")
        name = name.decode(errors="backslashreplace") if isinstance(name, bytes) else name
        offset = position + _HEADER_BYTES + record.index(image)
        label, name = -1 if label is None else label, "" if name is None else str(name)
        rows.append((offset, len(image), label, name, "image" not in feature))
        position += _HEADER_BYTES + len(record) + _FOOTER_BYTES
    kinds = (np.int64, np.int64, np.int64, np.str_, np.bool_)
    return Index(*(np.array([row[i] for row in rows], kind) for i, kind in enumerate(kinds)))


def index(path: Path, remember: bool) -> Index:
    """Reads the file once, checking every checksum. `remember` keeps the result until the file changes."""
    if not (remember and path.is_file()):
        return _scan(path)
    status = path.stat()
    key = repr((str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    cached = cache_dir() / "indexes" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"
    with suppress(OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile), np.load(cached) as stored:
        return Index(**stored)
    scanned = _scan(path)
    with suppress(OSError), replacing(cached) as scratch:  # a read-only home only costs time
        np.savez(scratch, **scanned._asdict())
    return scanned
