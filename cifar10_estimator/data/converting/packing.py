"""Writes an index's rows as sharded records."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from cifar10_estimator.compat import plain_file_errors, tf
from cifar10_estimator.config.choices import AUTO
from cifar10_estimator.config.schema import DataSettings
from cifar10_estimator.console import ProgressBar
from cifar10_estimator.data import sizes, threads
from cifar10_estimator.data.contract import SUBSETS, DataSpec
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.index import Index
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.records import tfrecord
from cifar10_estimator.data.records.manifest import AS_THEY_ARE
from cifar10_estimator.data.sources.source import Source
from cifar10_estimator.files import flush_to_disk, plain_path

logger = logging.getLogger(__name__)

_CHUNK, _SAMPLED = 64, 16


def spec_of_records(source: Source, settings: DataSettings, keeps_size: bool) -> DataSpec:
    """Photos stay whole unless the user says how to resize them, so their records train as their folder would."""
    if not source.is_encoded:  # bare pixels are stored as they are
        settings = DataSettings()
    spec = sizes.spec_for(source, replace(settings, preprocessing="none"))
    spec = replace(spec, class_names=source.index.names, task=source.index.kind.task)
    if keeps_size or (sizes.are_photos(source) and not settings.image_size and settings.resize == AUTO):
        logger.info("Each image is stored whole; --image-size stores it resized.")
        return replace(spec, shape=AS_THEY_ARE)
    sizes.warn_of_crops(source, settings, spec)
    return spec


def _images_of(examples: Examples, spec: DataSpec) -> list[bytes]:
    if spec.shape != AS_THEY_ARE:
        return [tfrecord.planes_of(image) for image in examples.read(np.arange(len(examples)))]
    files = [b""] * len(examples)

    def load(position: int) -> None:
        files[position] = examples.visit(position, lambda content: images.as_png_or_jpeg(bytes(content), spec))

    threads.for_each(len(examples), load)
    return files


def _records_of(examples: Examples, spec: DataSpec, has_ids: bool, has_digests: bool) -> Iterator[bytes]:
    for start in range(0, len(examples), _CHUNK):
        chunk = examples.select(np.arange(start, min(start + _CHUNK, len(examples))))
        index = chunk.index
        for row, image in enumerate(_images_of(chunk, spec)):
            name = index.ids[row] if has_ids else None
            digest = int(index.digests[row]) if has_digests else 0
            yield tfrecord.serialize(
                image, index.kind.in_record(index.labels[row]), name, digest, int(index.groups[row])
            )


def _write_shard(path: Path, records: Iterator[bytes], progress: ProgressBar) -> None:
    with plain_file_errors(path.parents[1]), tf.io.TFRecordWriter(str(plain_path(path.parent) / path.name)) as writer:
        for record in records:
            writer.write(record)
            progress.update()
    flush_to_disk(path)


def pack(source: Source, index: Index, spec: DataSpec, folder: Path, shard_mb: float) -> dict[str, list[str]]:
    """Returns each subset's files."""
    whole, files = Examples(index, source.pixels(spec)), dict[str, list[str]]()
    usual_bytes = np.mean([len(image) for image in _images_of(whole.select(whole.spread(_SAMPLED)), spec)])
    per_shard = max(1, int(shard_mb * 2**20 // usual_bytes))
    with ProgressBar("Writing the records", len(index)) as progress:
        for subset in SUBSETS:
            rows, files[subset] = index.rows_of(subset), []
            # An id that is only the position is left out, as in the original's records.
            has_ids = any(name != str(position) for position, name in enumerate(index.ids[rows]))
            shards = np.array_split(rows, math.ceil(len(rows) / per_shard))
            for number, shard in enumerate(shards):
                part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
                name = f"{subset}{part}.tfrecords"
                _write_shard(
                    folder / name, _records_of(whole.select(shard), spec, has_ids, source.is_encoded), progress
                )
                logger.info(f"Wrote {len(shard):,} examples to {name}.")
                files[subset].append(name)
    return files
