"""What `predict` takes: record files, image files, folders of either, or patterns."""

import glob
import logging
import math
import os
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.config.schema import DataSettings
from cifar10_estimator.data import threads
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.examples import Examples, from_arrays
from cifar10_estimator.data.opening import feature_names, given_shape
from cifar10_estimator.data.photos import colours, images
from cifar10_estimator.data.photos.cache import Room
from cifar10_estimator.data.records.features import NO_LABEL
from cifar10_estimator.data.records.manifest import Manifest, read_manifest
from cifar10_estimator.data.records.record_files import RecordFiles
from cifar10_estimator.data.records.record_folder import RECORD_NAME
from cifar10_estimator.data.sources.convert import places_in_source
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)


def _expand(given: str) -> list[Path]:
    given = os.path.expanduser(given)
    if not os.path.exists(given) and "," in given:
        return [path for part in given.split(",") if part for path in _expand(part)]
    matches = [given] if os.path.exists(given) else sorted(glob.glob(given, recursive=True))
    if not matches:
        raise UserError(f"--input={given} does not exist; give records, images or a folder of them.")
    paths = []
    for path in map(Path, matches):
        inside = images.files_under(path) if path.is_dir() else ()
        paths += [p for p in inside if images.is_image(p) or RECORD_NAME.fullmatch(p.name)] if path.is_dir() else [path]
    return paths


def _from_images(paths: list[Path], data: DataSpec) -> Examples:
    """Each is decoded once, if all fit in memory."""
    faults: dict[int, images.UnreadableImage] = {}
    fits = len(paths) * math.prod(data.shape) <= Room.of_machine().memory
    pixels = np.empty((len(paths) if fits else 1, *data.shape), np.uint8)

    def load(position: int) -> None:
        try:
            pixels[position * fits] = images.load(paths[position], data)
        except images.UnreadableImage as error:
            faults[position] = error

    threads.for_each(len(paths), load)
    for position, error in sorted(faults.items()):
        if len(paths) == 1:
            raise UserError(f"Cannot read {paths[0]} ({error}); give a PNG, a JPEG or records.")
        logger.warning(f"cannot read {paths[position]}: {error}")
    readable = [position for position in range(len(paths)) if position not in faults]
    if not readable:
        raise UserError(f"None of the {len(paths)} images could be read; see the reasons above.")
    if len(readable) < len(paths):
        logger.warning(f"{len(paths) - len(readable)} of {len(paths)} images are unreadable and get no row.")
    examples = from_arrays(pixels, np.zeros(len(paths))) if fits else from_pictures(paths, data)
    return replace(examples, ids=np.array(list(map(str, paths)))).select(np.array(readable))


def _class_of_folder(path: str, names: Collection[str]) -> str:
    folder = unicodedata.normalize("NFC", Path(path).absolute().parent.name)
    return folder if folder in names else ""


def _classes_of_records(files: RecordFiles, own_names: Sequence[str], names: Sequence[str], offset: int) -> list[str]:
    """A number is one of `own_names`, where the records have any, and otherwise one of the job's."""
    by_number = dict(enumerate(own_names)) or dict(enumerate(names, offset))
    pairs = zip(files.index.labels.tolist(), files.index.label_names.tolist())
    return [text or by_number.get(number, "" if number == NO_LABEL else str(number)) for number, text in pairs]


def from_pictures(pictures: Sequence[Any], data: DataSpec) -> Examples:
    """Paths, Pillow images or uint8 arrays, of any sizes. None is passed over."""

    def load(position: int) -> np.ndarray:
        picture = pictures[position]
        try:
            return images.load(_as_source(picture, data), data)
        except images.UnreadableImage as error:
            name = picture if isinstance(picture, str | os.PathLike) else f"image {position}"
            raise UserError(f"Cannot read {name} ({error}); give image files, or uint8 pixels from 0 to 255.") from None

    return Examples(
        np.zeros(len(pictures), np.int32), np.full(len(pictures), ""), lambda wanted: np.stack(list(map(load, wanted)))
    )


def _as_source(picture: Any, data: DataSpec) -> Path | bytes | Image.Image:
    if isinstance(picture, str | os.PathLike):
        return Path(picture).expanduser()
    if isinstance(picture, bytes | Image.Image):
        return picture
    pixels = np.asarray(picture)
    if data.pixel_range and (pixels.dtype.kind == "f" or pixels.dtype.itemsize == 2):
        pixels = colours.to_8_bits(pixels, data.pixel_range)
    is_whole = pixels.dtype.kind in "iu" and pixels.size and 0 <= pixels.min() <= pixels.max() <= 255
    if not is_whole or pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise images.UnreadableImage(f"it is {pixels.dtype} of shape {pixels.shape}, and the channels must be last")
    return Image.fromarray((pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).astype(np.uint8))


def open_inputs(
    given: Sequence[str], data: DataSpec, settings: DataSettings, output: Path | None
) -> tuple[Examples, list[str]]:
    """Also gives each example's true class, which is empty where the input does not say."""
    paths = list(dict.fromkeys(path for one in given for path in _expand(one)))
    if output and output.resolve() in map(Path.resolve, paths):
        raise UserError(f"--output={output} is also an input; choose another file.")
    pictures = [path for path in paths if images.is_image(path)]
    if not paths or 0 < len(pictures) < len(paths):
        found = "both images and records" if paths else "no images or records"
        raise UserError(f"--input holds {found}; give one kind.")
    has_classes = data.task == TaskKind.SINGLE_LABEL
    if pictures:
        examples, names = _from_images(pictures, data), set(data.class_names * has_classes)
        return examples, [_class_of_folder(path, names) for path in examples.ids.tolist()]
    files, manifest = RecordFiles(paths, feature_names(settings, data.task)), read_manifest(paths[0].parent)
    converted = [name for names in manifest.files.values() for name in names] if manifest else []
    manifest = manifest if all(path.parent == paths[0].parent and path.name in converted for path in paths) else None
    own_names = manifest.spec.class_names if manifest else ()
    truths = _classes_of_records(files, own_names, data.class_names, settings.labels_offset) if has_classes else []
    return _from_records(files, paths, manifest, data, settings), truths


def _from_records(
    files: RecordFiles, paths: list[Path], manifest: Manifest | None, data: DataSpec, settings: DataSettings
) -> Examples:
    labels = np.zeros(len(files), np.int32)
    if files.encoded:
        return files.examples(labels, data)
    if not manifest:
        raw = files.raw_shapes(given_shape(settings) or data.shape)
        return files.examples(labels, data, raw, files.is_planar(raw, settings.byte_order))
    examples = files.examples(labels, data, files.raw_shapes(manifest.spec.shape))
    for subset, places in places_in_source(manifest).items():
        if [path.name for path in paths] == manifest.files[subset] and len(places) == len(examples):
            return replace(examples, ids=places.astype(str))
    return examples
