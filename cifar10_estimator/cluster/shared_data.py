"""What the chief's job has settled about the data, small enough for a note. The other workers may have no job."""

import base64
import zlib
from dataclasses import replace

import numpy as np

from cifar10_estimator.cluster.board import Note
from cifar10_estimator.data.contract import SUBSETS, DataSpec
from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.index import Index, text_column
from cifar10_estimator.data.opening import dataset_of


def _pool(index: Index) -> np.ndarray:
    """The rows that subsets were drawn from, if any were."""
    return index.as_given().rows_of("train") if index.drawn else np.arange(0)


def described(dataset: DataSet) -> Note:
    subsets = bytes(map(SUBSETS.index, dataset.index.subsets[_pool(dataset.index)]))
    return {"pixels": dataset.spec.of_pixels.to_json(), "subsets": base64.b64encode(zlib.compress(subsets)).decode()}


def as_described(own: DataSet, chiefs: Note) -> DataSet:
    """A worker's own images, with the chief's pixels and hold-outs."""
    dataset, index = dataset_of(own.source, own.settings, DataSpec.from_json(chiefs["pixels"])), own.index
    numbers = zlib.decompress(base64.b64decode(chiefs["subsets"]))
    rows = _pool(index)
    subsets = index.subsets.copy()
    if len(numbers) == len(rows):  # else only one of the two had to hold any out
        subsets[rows] = text_column(SUBSETS)[list(numbers)]
    return dataset.drawn(replace(index, subsets=subsets, found_by=()))
