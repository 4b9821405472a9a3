"""photos.cc's functions on NumPy arrays. Each returns False where Pillow has to do the work."""

import ctypes
import functools
import threading
from ctypes import c_bool, c_char_p, c_float, c_int, c_void_p
from typing import Any

import numpy as np

from cifar10_estimator.kernels.loading import photo_library

_loading = threading.Lock()


@functools.cache
def _load() -> ctypes.CDLL | None:
    if loaded := photo_library():
        cutting: list[Any] = [c_int, c_int, *[c_float] * 4, c_void_p, c_int, c_int, c_bool]
        loaded.CutOutJpeg.argtypes = [c_char_p, c_int, *cutting]
        loaded.CutOutPixels.argtypes = [c_void_p, *cutting]
        loaded.CutOutJpeg.restype, loaded.CutOutPixels.restype = c_bool, None
    return loaded


def _functions_for(image: np.ndarray) -> ctypes.CDLL | None:
    if image.shape[2] != 3 or image.dtype != np.uint8 or not image.flags.c_contiguous:
        return None
    with _loading:  # so that a batch's threads build, or warn, once
        return _load()


def cut_out_jpeg(
    file: bytes, size: tuple[int, int], box: tuple[float, float, float, float], out: np.ndarray, is_cubic: bool
) -> bool:
    """Resamples the box of a grey or RGB file, whose width and height are `size`, into `out`."""
    functions, target = _functions_for(out), (out.ctypes.data, *out.shape[:2])
    return bool(functions and functions.CutOutJpeg(file, len(file), *size, *box, *target, is_cubic))


def cut_out_pixels(pixels: np.ndarray, box: tuple[float, float, float, float], out: np.ndarray, is_cubic: bool) -> bool:
    if functions := _functions_for(pixels) and _functions_for(out):
        functions.CutOutPixels(
            pixels.ctypes.data, *pixels.shape[1::-1], *box, out.ctypes.data, *out.shape[:2], is_cubic
        )
    return bool(functions)
