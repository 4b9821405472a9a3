"""What every raw-format reader hands to the converter."""

import functools
import gzip
import logging
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from cifar10_estimator.data.contract import DataSpec, Shape
from cifar10_estimator.data.photos.images import UnreadableImage, as_png_or_jpeg, files_under, is_hidden, load, peek
from cifar10_estimator.data.subsets.copies import digest_of
from cifar10_estimator.errors import UserError, first_line

logger = logging.getLogger(__name__)

AS_THEY_ARE = 0, 0, 0  # the shape of records that hold whole files
DEFAULT_SIDE = 64
LARGEST_KEPT_SIDE = 256
ARCHIVES = (".tar.gz", ".tgz", ".tar", ".zip", ".tar.bz2", ".tar.xz")


@dataclass(frozen=True)
class RawSubset:
    labels: np.ndarray
    image: Callable[[int], np.ndarray | bytes]  # pixels, or a whole file; may raise UnreadableImage
    ids: Sequence[str] | None = None  # where there are none, an example goes by its place in the source's file
    first_place: int = 0
    file: Callable[[int], bytes] | None = None  # where each image is a file

    @classmethod
    def of_arrays(cls, pixels: np.ndarray, labels: np.ndarray) -> "RawSubset":
        return cls(labels, pixels.__getitem__)

    @functools.cached_property
    def digests(self) -> np.ndarray | None:
        if not self.file:
            return None
        digests = np.zeros(len(self.labels), np.uint64)
        for position in range(len(digests)):
            with suppress(OSError):  # named when it is converted
                digests[position] = digest_of(self.file(position))
        return digests


@dataclass(frozen=True)
class Source:
    shape: Shape
    class_names: tuple[str, ...]
    subsets: dict[str, RawSubset]


@dataclass(frozen=True)
class ReadOptions:
    """For sources of image files. Empty where the source is to show it."""

    image_size: int | None = None
    labels: Sequence[Path] = ()  # tables
    image_column: str = ""
    label_column: str = ""
    keeps_size: bool = False


def sorted_classes(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names), key=lambda name: name.zfill(20) if name.isdecimal() else name))


def converted(file: Path | bytes, shape: Shape) -> np.ndarray | bytes:
    return as_png_or_jpeg(file) if shape == AS_THEY_ARE else load(file, DataSpec(shape, ()))


def common_shape(files: Iterable[Path | bytes], options: ReadOptions) -> Shape:
    """The shape that these images are converted to."""
    if options.keeps_size:
        return AS_THEY_ARE
    stored, side = set(), options.image_size
    for file in files:
        with suppress(UnreadableImage):  # named when it is converted
            stored.add(peek(file))
    sizes, channels = {shape[:2] for shape in stored}, max((shape[2] for shape in stored), default=3)
    if side is None and len(sizes) == 1 and max(size := sizes.pop()) <= LARGEST_KEPT_SIDE:
        return *size, channels
    if side is None:
        logger.info(
            f"Images are resized and cropped to {DEFAULT_SIDE}×{DEFAULT_SIDE}; see --image-size and --keep-size."
        )
    return side or DEFAULT_SIDE, side or DEFAULT_SIDE, channels


def _archive_members(path: Path, wanted: Callable[[str], object]) -> Iterator[tuple[str, bytes]]:
    """Reads members straight into memory: nothing is unpacked, so their paths cannot matter."""

    def is_wanted(member: str) -> bool:
        name = PurePosixPath(member).name
        return bool(wanted(name)) and not is_hidden(name)

    try:
        if tarfile.is_tarfile(path) or not zipfile.is_zipfile(path):
            with tarfile.open(path) as tar:
                for member in tar:
                    if member.isfile() and is_wanted(member.name) and (file := tar.extractfile(member)):
                        yield member.name, file.read()
        else:
            with zipfile.ZipFile(path) as archive:
                for entry in archive.infolist():
                    if not entry.is_dir() and is_wanted(entry.filename):
                        yield entry.filename, archive.read(entry)
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{path} is not a whole tar or zip archive ({first_line(error)}); get it again.") from None


def read_files(source: Path, wanted: Callable[[str], object]) -> dict[str, bytes]:
    """The wanted files by base name, from a folder, an archive, or archives in a folder, at any depth."""
    if not source.exists():
        raise UserError(f"{source} does not exist; give --source an archive or a folder.")
    paths = list(files_under(source)) if source.is_dir() else [source]
    loose = [path for path in paths if wanted(path.name)]
    found = [(str(path), path.read_bytes()) for path in loose]
    for path in paths:
        if not found and (path == source or path.name.lower().endswith(ARCHIVES)):
            found = list(_archive_members(path, wanted))
    contents: dict[str, bytes] = {}
    for place, content in found:
        if contents.setdefault(PurePosixPath(place).name, content) != content:
            raise UserError(f"{source} holds two different files named like {place}; point --source at one set.")
    return contents
