"""TFRecord files: writing ours, and checking and indexing anyone's."""

import gzip
import hashlib
import logging
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from cifar10_estimator.compat import tf, v1
from cifar10_estimator.data.records import features
from cifar10_estimator.data.records.features import FeatureNames
from cifar10_estimator.errors import UserError, first_line
from cifar10_estimator.files import cache_dir, plain_path, replacing, stamp

logger = logging.getLogger(__name__)

_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_GZIP = b"\x1f\x8b"
_ZLIB = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")
REMAKE = "copy it again, or convert the data again"


class Index(NamedTuple):
    """One file's examples, parsed once, so that a batch is only a read of known byte ranges."""

    offsets: np.ndarray  # of each image's bytes within the file
    lengths: np.ndarray
    checksums: np.ndarray
    # The rest are as in features.Fields.
    encodings: np.ndarray
    shapes: np.ndarray
    labels: np.ndarray
    label_names: np.ndarray
    one_hot_lengths: np.ndarray
    ids: np.ndarray
    digests: np.ndarray
    groups: np.ndarray


_KINDS = (np.int64, np.int64, np.uint32, np.int8, np.int64, np.int64, np.str_, np.int32, np.str_, *[np.uint64] * 2)


def serialize(
    image: np.ndarray | bytes,
    label: Any,
    example_id: str | None = None,
    digest: int | None = None,
    group: int | None = None,
) -> bytes:
    """`label` is one example's, as in labels.py. Tags are written as a list of their numbers."""
    example = tf.train.Example()
    feature = example.features.feature
    feature["image"].bytes_list.value.append(image if isinstance(image, bytes) else image.transpose(2, 0, 1).tobytes())
    if (label := np.asarray(label)).dtype.kind == "f":
        feature["label"].float_list.value.extend(label.tolist())
    else:
        feature["label"].int64_list.SetInParent()
        feature["label"].int64_list.value.extend(np.flatnonzero(label).tolist() if label.ndim else [int(label)])
    if example_id is not None:
        feature["id"].bytes_list.value.append(example_id.encode(errors="backslashreplace"))
    if digest is not None:
        feature[features.SOURCE_DIGEST].bytes_list.value.append(digest.to_bytes(8))
    if group:
        feature[features.SOURCE_GROUP].bytes_list.value.append(group.to_bytes(8))
    return example.SerializeToString(deterministic=True)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _records(path: Path) -> Iterator[bytes]:
    return v1.io.tf_record_iterator(str(plain_path(path.parent) / path.name))


def _inflate(packed: IO[bytes], plain: IO[bytes]) -> None:
    """zlib, which has no file reader as gzip has."""
    inflater = zlib.decompressobj()
    while chunk := packed.read(2**16):
        plain.write(inflater.decompress(chunk))
    if not inflater.eof or inflater.unused_data:
        raise EOFError("the compressed data does not end where the file does")


def unpacked(path: Path) -> Path:
    """The file itself or, as a compressed one cannot be read at random, a copy in the cache."""
    if not os.path.isfile(path):
        raise UserError(f"{path} is missing; {REMAKE}.")
    with path.open("rb") as file:
        start = file.read(2)
    if start != _GZIP and start not in _ZLIB:
        return path
    with suppress(tf.errors.OpError):  # a record's length may begin with those bytes
        next(_records(path))
        return path
    own = _digest(path.resolve())
    copy = cache_dir() / "unpacked" / f"{own}-{_digest(stamp(path.stat()))}"
    if not copy.exists():
        logger.info(f"Unpacking {path} into {copy.parent}.")
        for outdated in set(copy.parent.glob(f"{own}-*")) - {copy}:
            outdated.unlink(missing_ok=True)
        try:
            with replacing(copy) as scratch, scratch.open("wb") as plain, path.open("rb") as packed:
                shutil.copyfileobj(gzip.GzipFile(fileobj=packed), plain) if start == _GZIP else _inflate(packed, plain)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is truncated or corrupt ({first_line(error)}); {REMAKE}.") from None
    return copy


def _checked_records(path: Path) -> Iterator[bytes]:
    count, size, plain = 0, 0, unpacked(path)
    try:
        for record in _records(plain):
            yield record
            count += 1
            size += _HEADER_BYTES + len(record) + _FOOTER_BYTES
    except tf.errors.OpError as error:
        fault = "truncated" if "truncated" in error.message else "corrupt"
        raise UserError(f"{path} is {fault} at record {count}; {REMAKE}.") from None
    if size != plain.stat().st_size:
        raise UserError(f"{path} is truncated at record {count}; {REMAKE}.")


def _scan(path: Path, names: FeatureNames) -> Index:
    rows, position = [], 0
    for number, record in enumerate(_checked_records(path)):
        try:
            image, *rest = features.parse(record, names)
        except features.Misfit as misfit:
            raise UserError(f"Record {number} of {path} {misfit}.") from None
        rows.append((position + _HEADER_BYTES + record.index(image), len(image), zlib.crc32(image), *rest))
        position += _HEADER_BYTES + len(record) + _FOOTER_BYTES
    return Index(*(np.array([row[i] for row in rows], kind) for i, kind in enumerate(_KINDS)))


def index(path: Path, remember: bool, names: FeatureNames) -> Index:
    """Reads the file once, checking every checksum. `remember` keeps the result until the file changes."""
    if not (remember and path.is_file()):
        return _scan(path, names)
    cached = cache_dir() / "indexes" / f"{_digest(path.resolve(), stamp(path.stat()), names)}.npz"
    with suppress(OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile), np.load(cached) as stored:
        return Index(**stored)
    scanned = _scan(path, names)
    with suppress(OSError), replacing(cached) as scratch:  # a read-only home only costs time
        np.savez(scratch, **scanned._asdict())
    return scanned
