"""The images and labels that a Python program has at hand."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cifar10_estimator.data import labels, marks
from cifar10_estimator.data.contract import Range
from cifar10_estimator.data.index import Index, text_column
from cifar10_estimator.data.label_kinds import CLASSES, NUMBERS, TAGS
from cifar10_estimator.data.labels import MOST_CLASSES, Cells
from cifar10_estimator.data.photos import colours, images
from cifar10_estimator.data.photos.checks import check_files
from cifar10_estimator.data.photos.surplus import WITH_ALPHA
from cifar10_estimator.data.sources.arrays import Arrays, Part
from cifar10_estimator.data.sources.image_files import ImageFiles
from cifar10_estimator.data.sources.source import ReadOptions, Source
from cifar10_estimator.errors import UserError, listed

Labelled = tuple[Any, Any]  # images and their labels


def as_list(pictures: Any) -> list[Any]:
    """From one image, a list of them, or an array of many."""
    shape: Any = getattr(pictures, "shape", ())
    is_one_array = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))
    if is_one_array or isinstance(pictures, str | bytes | os.PathLike | Image.Image):
        return [pictures]
    return list(pictures)


def unreadable(pictures: Sequence[Any], place: int, error: Exception) -> UserError:
    name = pictures[place] if isinstance(pictures[place], str | os.PathLike) else f"image {place}"
    return UserError(f"Cannot read {name} ({error}); give image files, or uint8 pixels from 0 to 255.")


def as_image(picture: Any, pixel_range: Range | None = None) -> Path | bytes | Image.Image:
    if isinstance(picture, str | os.PathLike):
        return Path(picture).expanduser()
    if isinstance(picture, bytes | Image.Image):
        return picture
    pixels = np.asarray(picture)
    if pixel_range and (pixels.dtype.kind == "f" or pixels.dtype.itemsize == 2):
        pixels = colours.to_8_bits(pixels, pixel_range)
    if not (pixels.dtype.kind in "iu" and pixels.size and 0 <= pixels.min() <= pixels.max() <= 255):
        raise images.UnreadableImage(f"it is {pixels.dtype}, and not whole numbers from 0 to 255")
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise images.UnreadableImage(f"it is {pixels.dtype} of shape {pixels.shape}, and the channels must be last")
    return Image.fromarray((pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).astype(np.uint8))


def _file_of(pictures: Sequence[Any], place: int, pixel_range: Range | None) -> bytes:
    try:
        image = as_image(pictures[place], pixel_range)
        if isinstance(image, Image.Image):
            if image.mode in WITH_ALPHA:  # what that band is, is decided for all images together
                upright = ImageOps.exif_transpose(image)
            else:
                upright = images.decode(image, 1 if image.mode == "L" else 3)
            upright.save(file := io.BytesIO(), "PNG", compress_level=1)
            return file.getvalue()
        return image.read_bytes() if isinstance(image, Path) else image
    except (images.UnreadableImage, OSError) as error:
        raise unreadable(pictures, place, error) from None


def _bare_pixels(pictures: Any) -> np.ndarray | None:
    """As [images, rows, columns, 1 or 3], if they are one array of bytes."""
    if not isinstance(pictures, np.ndarray) or pictures.dtype != np.uint8 or not pictures.size:
        return None
    pixels = pictures[..., None] if pictures.ndim == 3 else pictures
    return pixels if pixels.ndim == 4 and pixels.shape[3] in (1, 3) else None


def _table_of(given: Any) -> np.ndarray | None:
    """As [examples, columns], if the labels are equally many numbers for each image."""
    try:
        table = np.asarray(given)
    except ValueError:  # lists of different lengths
        return None
    return table.reshape(len(table), -1) if table.dtype.kind in "biuf" and table.ndim in (1, 2) else None


def _encoded_classes(table: np.ndarray, known: Sequence[str]) -> tuple[Sequence[str], np.ndarray]:
    """Each row is a class's number, or is one-hot."""
    if table.shape[1] > 1:
        if not (np.isin(table, (0, 1)).all() and (table.sum(1) == 1).all()):
            raise UserError('The labels have several values for an image; give task="multi_label" or "regression".')
        numbers, count = table.argmax(1), table.shape[1]
    else:
        numbers = table[:, 0]
        if not ((numbers >= 0) & (numbers < MOST_CLASSES) & (numbers % 1 == 0)).all():
            raise UserError(
                'The labels are not all classes\' numbers, counted from 0; correct them, or give task="regression".'
            )
        if any(name.isdecimal() and int(name) != place for place, name in enumerate(known)):
            raise UserError(
                f"The job's classes are named {listed(known, 3)}, so a number could be a class's name or its place; "
                "give the names as text."
            )
        count = int(numbers.max()) + 1
    return known if len(known) >= count else [str(number) for number in range(count)], numbers.astype(np.int32)


def _encoded(given: Sequence[Any], options: ReadOptions) -> tuple[Sequence[str], np.ndarray]:
    """The names and the labels. Bare numbers count in the job's own names, if there is a job."""
    kind, known, table = options.kind, options.known_names, _table_of(given)
    if table is not None and kind is CLASSES:
        return _encoded_classes(table, known)
    if kind is NUMBERS:
        if table is None or not np.isfinite(table).all():
            raise UserError("The labels are not all finite numbers; give each image one, or a row of them.")
        names = ["value"] if table.shape[1] == 1 else [f"value_{column}" for column in range(table.shape[1])]
        return known if len(known) == len(names) else names, table.astype(np.float32)
    if table is not None and isinstance(given[0], np.ndarray | list) and marks.are_marks(table):
        numbered = [str(column) for column in range(table.shape[1])]
        return known if len(known) == len(numbered) else numbered, marks.tags_of(table)

    cells: list[Cells] = []
    for place, own in enumerate(given):
        values = list(own) if isinstance(own, list | tuple | set | np.ndarray) else [own]
        if any(value is None or value != value or value == "" for value in values):
            raise UserError(f"Image {place} has no label; give it one, or leave it out.")
        if kind is not TAGS and len(values) != 1:
            raise UserError(f'Image {place} has {len(values)} labels; give it one, or give task="multi_label".')
        cells.append(tuple(labels.plain(str(value)) for value in values))
    names = list(labels.sorted_classes(name for own in cells for name in own))
    return names, kind.encoded(cells, names, lambda place: f"Image {place}")


def source_of(subsets: Mapping[str, Labelled], options: ReadOptions, pixel_range: Range | None = None) -> Source:
    """An image's id is its place within its subset."""
    all_labels: list[Any] = []
    for pictures, own in subsets.values():
        if isinstance(pictures, str | os.PathLike) or not (hasattr(pictures, "__len__") and hasattr(own, "__len__")):
            raise UserError("Give the images and the labels as arrays or lists; give a folder as data_dir.")
        if not 0 < len(pictures) == len(own):
            raise UserError(f"There are {len(pictures):,} images and {len(own):,} labels; give each image its label.")
        all_labels += list(np.asarray(own) if hasattr(own, "shape") else own)  # a table of pandas lists its headers
    names, encoded = _encoded(all_labels, options)
    if options.is_for_training:
        options.kind.check_count(names, "The data", "check the labels")

    counts = [len(pictures) for pictures, _ in subsets.values()]
    arrays = [array for pictures, _ in subsets.values() if (array := _bare_pixels(pictures)) is not None]
    if len(arrays) == len(subsets):
        parts = map(Part, arrays, np.split(encoded, np.cumsum(counts)))
        return Arrays(options.kind, names, dict(zip(subsets, parts)))

    files = {}
    for subset, (given, _) in subsets.items():
        pictures = list(given)
        for place in range(len(pictures)):
            files[f"{subset}:{place}"] = _file_of(pictures, place, pixel_range)
    index = Index.of(options.kind, names, list(files), encoded, subsets=np.repeat(text_column(list(subsets)), counts))
    return ImageFiles(Path(), index, files.__getitem__, check_files(index.ids, files.__getitem__))
