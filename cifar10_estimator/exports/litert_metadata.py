"""LiteRT's own convention for metadata: a flatbuffer in the model, and the files that it names in a zip after it.

The fields' numbers are their places in metadata_schema.fbs of tensorflow/tflite-support.
"""

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np

from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.exports.description import CLASS_NAMES, PREPROCESSING, as_files, with_zipped
from cifar10_estimator.exports.litert_file import output_names, with_metadata
from cifar10_estimator.tasks.contract import LOGITS, PROBABILITIES
from cifar10_estimator.tasks.multi_label import TAGS
from cifar10_estimator.tasks.regression import VALUES
from cifar10_estimator.tasks.single_label import CLASSES

Table = dict[int, Any]  # by field: text, a table, a list of tables, float32 numbers, or a NumPy integer

_LABELS = "labels.txt"
_DESCRIPTIONS, _AXIS_LABELS, _VALUE_LABELS = map(np.uint8, (1, 2, 3))  # kinds of associated file
_FEATURE, _IMAGE = map(np.uint8, (1, 2))  # kinds of content
_RGB, _GREY = map(np.uint8, (1, 2))
_NORMALISATION = np.uint8(1)


def _pack(builder: flatbuffers.Builder, value: Any) -> int:
    if isinstance(value, str):
        return builder.CreateString(value, errors="backslashreplace")
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        tables = [_pack(builder, each) for each in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()
    offsets = {field: _pack(builder, each) for field, each in value.items() if not isinstance(each, np.integer)}
    builder.StartObject(max(value, default=0) + 1)
    for field, each in value.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
        else:
            (builder.PrependUint8Slot if each.itemsize == 1 else builder.PrependUint32Slot)(field, int(each), 0)
    return builder.EndObject()


def _file(name: str, description: str, kind: np.uint8) -> Table:
    return {0: name, 1: description, 2: kind}


def _input(data: DataSpec) -> Table:
    (height, width, channels), numbers = data.shape, lambda value: np.array([value], np.float32)
    return {
        0: "image",
        1: f"Pixels from 0 to 255, cropped and resized as {PREPROCESSING}.json says.",
        3: {0: _IMAGE, 1: {0: _GREY if channels == 1 else _RGB, 1: {0: np.uint32(width), 1: np.uint32(height)}}},
        4: [{0: _NORMALISATION, 1: {0: numbers(0), 1: numbers(1)}}],  # which changes nothing
        5: {0: numbers(255), 1: numbers(0)},
        6: [_file(f"{PREPROCESSING}.json", "The exact crop and resize.", _DESCRIPTIONS)],
    }


def _output(name: str) -> Table:
    kind = (dict.fromkeys((PROBABILITIES, LOGITS, TAGS, VALUES), _AXIS_LABELS) | {CLASSES: _VALUE_LABELS}).get(name)
    return {0: name, 3: {0: _FEATURE, 1: {}}, 6: [_file(_LABELS, "A class on each line.", kind)] if kind else []}


def described(content: bytes, name: str, data: DataSpec, description: Mapping[str, str]) -> bytes:
    graph = {2: [_input(data)], 3: list(map(_output, output_names(content)))}
    names = _file(f"{CLASS_NAMES}.json", "The classes, as JSON.", _DESCRIPTIONS)
    builder = flatbuffers.Builder()
    model = {0: name, 1: "An image classifier.", 3: [graph], 6: [names], 7: "1.0.0"}
    builder.Finish(_pack(builder, model), file_identifier=b"M001")
    labels = "".join(" ".join(each.splitlines()) + "\n" for each in data.class_names)
    content = with_metadata(content, "TFLITE_METADATA", bytes(builder.Output()))
    return with_zipped(content, {_LABELS: labels, **as_files(description)})
