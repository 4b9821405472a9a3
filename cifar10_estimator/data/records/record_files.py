"""Checked and indexed record files. Only the index is held in memory."""

import contextlib
import io
import json
import logging
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cifar10_estimator.config.choices import AUTO, DataFormat
from cifar10_estimator.config.schema import DataSettings
from cifar10_estimator.console import ProgressBar
from cifar10_estimator.data.contract import DataSpec, Shape
from cifar10_estimator.data.examples import Pixels, resized_pixels
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.photos.colours import Extent
from cifar10_estimator.data.records import tfrecord
from cifar10_estimator.data.records.features import NO_LABEL, Encoding, FeatureNames
from cifar10_estimator.data.records.manifest import CIFAR10_SHAPE
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import stamp

logger = logging.getLogger(__name__)

_REMEMBER_INDEX_ABOVE_BYTES = 2**30
_SAMPLED = 32
_CLEARLY_ROUGHER = 1.15
_LEAST_JUDGED = 1000  # values
_OTHER_SPREAD = 0.5  # between two histograms, of 2 at most
_T = TypeVar("_T")


def _as_image(content: bytes, shape: Sequence[int], planar: bool) -> np.ndarray:
    rows, columns, channels = shape
    values = np.frombuffer(content, np.uint8)
    return values.reshape(channels, rows, columns).transpose(1, 2, 0) if planar else values.reshape(shape)


def given_shape(settings: DataSettings) -> Shape | None:
    if not settings.image_shape:
        return None
    if len(settings.image_shape) != 3:
        raise UserError("--image-shape needs rows, columns and channels; write it like --image-shape=28,28,1.")
    rows, columns, channels = settings.image_shape
    return rows, columns, channels


def _roughness(image: np.ndarray) -> int:
    return sum(int(np.abs(np.diff(image.astype(np.int16), axis=axis)).sum()) for axis in (0, 1))


def _has_four_byte_values(content: bytes) -> bool:
    """Among pixels, every fourth byte is spread as the others are. The highest byte of a wider number is not."""
    words = np.frombuffer(content, np.uint8, len(content) // 4 * 4).reshape(-1, 4)
    words = words[words.any(1)]
    if len(words) < _LEAST_JUDGED:
        return False
    *others, fourth = (np.bincount(column // 16, minlength=16) / len(words) for column in words.T)
    return max(np.abs(fourth - other).sum() for other in others) > _OTHER_SPREAD


class RecordFiles:
    def __init__(self, paths: Sequence[Path], names: FeatureNames) -> None:
        self._paths = paths
        sizes = [path.stat().st_size if os.path.isfile(path) else 0 for path in paths]
        self._unpacked, self._stamps, scans = [], [], []
        with ProgressBar("Indexing the records", sum(sizes), unit="B", unit_scale=True) as progress:
            for path, size in zip(paths, sizes):
                self._unpacked.append(tfrecord.unpacked(path))
                self._stamps.append(stamp(self._unpacked[-1].stat()))
                scans.append(tfrecord.scan(path, names, remember=sum(sizes) > _REMEMBER_INDEX_ABOVE_BYTES))
                if not len(scans[-1].labels):
                    raise UserError(f"{path} is empty; {tfrecord.REMAKE}.")
                progress.update(size)
        self._starts = np.cumsum([0] + [len(scan.labels) for scan in scans])
        self.scan = tfrecord.Scan.joined(scans)
        # By the majority, as raw pixels now and then begin as a JPEG file does.
        self.encoded = bool(np.mean(self.scan.encodings == Encoding.FILE) > 0.5)

    def __len__(self) -> int:
        return len(self.scan.labels)

    def _file_of(self, positions: np.ndarray | int) -> np.ndarray:
        return np.asarray(np.searchsorted(self._starts, positions, side="right") - 1)

    def describe(self, position: int) -> str:
        file = int(self._file_of(position))
        return f"Record {position - self._starts[file]} of {self._paths[file]}"

    @property
    def _sample(self) -> np.ndarray:
        return np.linspace(0, len(self) - 1, _SAMPLED).astype(int)

    # Bytes.

    def _read(self, file: int, positions: np.ndarray) -> list[bytes]:
        places = zip(self.scan.lengths[positions].tolist(), self.scan.offsets[positions].tolist())
        with io.FileIO(self._unpacked[file]) as stream:
            payloads = [os.pread(stream.fileno(), *place) for place in places]
            is_touched = stamp(os.fstat(stream.fileno())) != self._stamps[file]
        if is_touched and list(map(zlib.crc32, payloads)) != self.scan.checksums[positions].tolist():
            raise UserError(f"{self._paths[file]} was changed during the run; put it back, or start another job.")
        return payloads

    def _payloads(self, positions: np.ndarray) -> list[bytes]:
        payloads, files = [b""] * len(positions), self._file_of(positions)
        for file in np.unique(files).tolist():
            slots = np.flatnonzero(files == file)
            for slot, payload in zip(slots.tolist(), self._read(file, positions[slots])):
                payloads[slot] = payload
        return payloads

    @contextlib.contextmanager
    def _decoding(self, position: int) -> Iterator[None]:
        try:
            yield
        except images.UnreadableImage as error:
            raise UserError(f"{self.describe(position)} cannot be decoded ({error}); remove it.") from None

    # Shapes and byte order.

    def raw_shapes(self, usual: Shape | None) -> np.ndarray:
        """Each raw image's. `usual` is for the records that state none; without it, the images must be square."""
        shapes, lengths = self.scan.shapes.copy(), self.scan.lengths
        is_stated = shapes[:, :2].all(1)
        if not is_stated.all():
            shapes[~is_stated] = usual or self._square_shape(int(np.argmin(is_stated)))
        pixels = shapes[:, 0] * shapes[:, 1]
        shapes[:, 2] = np.where(shapes[:, 2], shapes[:, 2], np.where(lengths == pixels, 1, 3))
        sizes = shapes.prod(1, np.float64)
        is_wrong = (lengths != sizes) | ~np.isin(shapes[:, 2], (1, 3))
        if is_wrong.any():
            position = int(is_wrong.argmax())
            shape, length = "×".join(map(str, shapes[position])), lengths[position]
            if length in (sizes[position], 2 * sizes[position], 4 * sizes[position], 8 * sizes[position]):
                raise UserError(
                    f"{self.describe(position)} holds {length} image bytes for {shape} values; write grey or RGB "
                    "images of one byte a value, or PNG or JPEG files."
                )
            raise UserError(
                f"{self.describe(position)} holds {length} image bytes, but {shape} needs {sizes[position]:.0f}; "
                "correct --image-shape, or convert the data again."
            )
        return shapes

    def _square_shape(self, position: int) -> Shape:
        length, advice = int(self.scan.lengths[position]), "give --image-shape=ROWS,COLUMNS,CHANNELS"
        if length % 4 == 0 and _has_four_byte_values(b"".join(self._payloads(self._sample))):
            raise UserError(
                f"The images in {self._paths[0]} look like float32, int32 or four bands, and not like pixels of one "
                f"byte a value; write grey or RGB images of uint8, or PNG or JPEG files. If they are such, {advice}."
            )
        for channels in (3, 1):
            if (side := math.isqrt(length // channels)) and side * side * channels == length:
                if (side, side, channels) != CIFAR10_SHAPE:
                    logger.warning(
                        f"{self._paths[0]} states no shape, so its {length:,} bytes an image are read as "
                        f"{side}×{side}×{channels}; if that is wrong, {advice}."
                    )
                return side, side, channels
        raise UserError(f"{self.describe(position)} holds {length} image bytes, and states no shape; {advice}.")

    def _look_at(self, positions: np.ndarray, look: Callable[[bytes], _T]) -> Iterator[_T]:
        for position in positions.tolist():
            with self._decoding(position):
                yield look(self._payloads(np.array([position]))[0])

    def stored_shapes(self) -> np.ndarray:
        """The shapes of a sample of the PNG or JPEG images."""
        return np.array(list(self._look_at(self._sample, images.peek)))

    def extents(self) -> list[Extent | None]:
        """Of all those images, if any in the sample has more than 8 bits."""
        if not any(self._look_at(self._sample, images.extent)):
            return []
        return list(self._look_at(np.arange(len(self)), images.extent))

    def surpluses(self) -> tuple[np.ndarray, list[str]]:
        """Of a sample of the PNG or JPEG images, with their names."""
        sample = np.unique(self._sample)
        return np.array(list(self._look_at(sample, images.surplus)), np.uint8), list(map(self.describe, sample))

    def is_planar(self, shapes: np.ndarray, byte_order: str) -> bool:
        """Whether raw images are stored a colour at a time. Read the wrong way, pictures are rougher."""
        if byte_order != AUTO or (shapes[:, 2] == 1).all() or self.scan.encodings[0] == Encoding.TENSOR:
            return byte_order == DataFormat.CHANNELS_FIRST
        sample = list(zip(self._payloads(self._sample), shapes[self._sample]))
        usual = bool(self.scan.encodings[0] == Encoding.ORIGINAL)
        as_usual, otherwise = (sum(_roughness(_as_image(*each, way)) for each in sample) for way in (usual, not usual))
        planar = not usual if as_usual > _CLEARLY_ROUGHER * otherwise else usual
        chosen = DataFormat.CHANNELS_FIRST if planar else DataFormat.CHANNELS_LAST
        other = DataFormat.CHANNELS_LAST if planar else DataFormat.CHANNELS_FIRST
        if planar != usual:
            logger.info(f"The images in {self._paths[0]} look right as --byte-order={chosen}, and are read so.")
        elif otherwise <= _CLEARLY_ROUGHER * as_usual:
            logger.warning(
                f"the byte order of {self._paths[0]} cannot be told from its images, and is taken to be {chosen}; "
                f"if that is wrong, give --byte-order={other}."
            )
        return planar

    # Labels and pixels.

    @property
    def _lacks_label(self) -> np.ndarray:
        return (self.scan.labels == NO_LABEL) & (self.scan.label_names == "")

    @property
    def is_unlabelled(self) -> bool:
        return bool(self._lacks_label.all())

    def _refuse_unlabelled(self) -> None:
        if len(lacking := np.flatnonzero(self._lacks_label)):
            raise UserError(f"{self.describe(lacking[0])} has no label; correct it, or name it with --label-feature.")

    def label_values(self) -> list[list[Any]]:
        """Of tags or numbers."""
        self._refuse_unlabelled()
        return list(map(json.loads, self.scan.label_names))

    def label_texts(self) -> list[str]:
        """Of classes: each one's name, or else its number."""
        return [name or str(number) for name, number in zip(self.scan.label_names, self.scan.labels.tolist())]

    def checked_labels(self, offset: int, names: Sequence[str]) -> np.ndarray:
        self._refuse_unlabelled()
        if (self.scan.label_names != "").any():
            numbers, texts = {name: number for number, name in enumerate(names)}, self.label_texts()
            for position, text in enumerate(texts):
                if text not in numbers:
                    raise UserError(
                        f"{self.describe(position)} has the class {text!r}, which neither labels.txt "
                        "nor the training records name; correct it, or list every class in labels.txt."
                    )
            return np.array([numbers[text] for text in texts], np.int32)
        stored = self.scan.labels
        if len(outside := np.flatnonzero((stored < offset) | (stored >= offset + len(names)))):
            raise UserError(
                f"{self.describe(outside[0])} has label {stored[outside[0]]}, outside the range {offset} to "
                f"{offset + len(names) - 1}; correct the records or --labels-offset."
            )
        return (stored - offset).astype(np.int32)

    def ids(self, others: Sequence[object] = ()) -> list[str]:
        """A record without an id gets one of the `others`, or else its position."""
        return [own or str(other) for own, other in zip(self.scan.ids, others or range(len(self)))]

    def pixels(self, data: DataSpec, raw: np.ndarray | None = None, planar: bool = True) -> Pixels:
        """`raw` is what `raw_shapes` gave, unless the images are files."""
        rows, columns, channels = data.shape

        def visit(position: int, work: Callable[[images.Stored], Any]) -> Any:
            (payload,) = self._read(int(self._file_of(position)), np.array([position]))
            with self._decoding(position):
                return work(payload if raw is None else _as_image(payload, raw[position], planar))

        def read_as_stored(positions: np.ndarray) -> np.ndarray:
            values = np.frombuffer(b"".join(self._payloads(positions)), np.uint8)
            if not planar:
                return values.reshape(-1, *data.shape).copy()
            return np.stack(list(values.reshape(-1, channels, rows, columns).swapaxes(0, 1)), axis=-1)

        if raw is not None and (raw == data.shape).all():
            return Pixels(read_as_stored, visit, np.zeros(len(self), bool))
        return resized_pixels(visit, len(self), data)
