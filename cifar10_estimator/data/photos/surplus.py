"""What an image file holds besides one picture in grey or RGB. The user is told of all that is left out."""

import logging
from collections.abc import Sequence
from enum import IntFlag, auto
from typing import Any

import numpy as np
from PIL import ExifTags

from cifar10_estimator.errors import counted

logger = logging.getLogger(__name__)

WITH_ALPHA = "RGBA", "LA"  # Pillow's modes
_REDUCED_COPY = 1  # a bit of a TIFF page's NewSubfileType


class Surplus(IntFlag):
    PAGES = auto()
    BANDS = auto()  # that Pillow does not read
    TRANSPARENCY = auto()
    DATA_AS_ALPHA = auto()  # such as near infrared


def _has_further_pages(image: Any) -> bool:
    """A phone's JPEG or HEIC file also holds previews and depth maps, and a TIFF file may hold smaller copies."""
    if image.format in ("MPO", "HEIF") or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    image.seek(1)
    is_copy = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_COPY
    image.seek(0)
    return not is_copy


def surplus_of(image: Any) -> Surplus:
    """Of an open Pillow image. Real transparency leaves much of an image wholly opaque or wholly clear."""
    found = Surplus.PAGES if _has_further_pages(image) else Surplus(0)
    if image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1) > len(image.getbands()):
        found |= Surplus.BANDS
    if image.mode in WITH_ALPHA:
        counts = image.getchannel("A").histogram()
        is_transparency = counts[0] + counts[255] >= sum(counts) / 4
        found |= Surplus.TRANSPARENCY if is_transparency else Surplus.DATA_AS_ALPHA
    return found


def holds_data_as_alpha(found: np.ndarray) -> bool:
    """By most of the images that have such a band, so that all are treated alike."""
    return bool(np.count_nonzero(found & Surplus.DATA_AS_ALPHA) > np.count_nonzero(found & Surplus.TRANSPARENCY))


def warn_of_surplus(found: np.ndarray, names: Sequence[object] | np.ndarray, drops_alpha: bool) -> None:
    """`found` has a Surplus for each of the `names`."""
    only_colours = "a band besides grey or red, green and blue, and it is left out"
    words = {Surplus.PAGES: "several pages or frames, and only the first is used; give each a file to use them all"}
    if drops_alpha:
        words[Surplus.BANDS | Surplus.DATA_AS_ALPHA | Surplus.TRANSPARENCY] = only_colours
    else:
        words[Surplus.BANDS] = only_colours
        words[Surplus.DATA_AS_ALPHA] = "a band that does not look like transparency, but is taken for that"
    for kind, what in words.items():
        if len(rows := np.flatnonzero(found & kind)):
            logger.warning(f"{counted(len(rows), 'image has', 'images have')} {what}. One is {names[rows[0]]}.")
