"""Finds what a data folder holds, and opens it."""

import logging
from dataclasses import replace
from pathlib import Path

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.cache import local_copy
from cifar10_estimator.config.models import model_record
from cifar10_estimator.config.schema import DataSettings
from cifar10_estimator.data import sizes
from cifar10_estimator.data.contract import SUBSETS, DataSpec
from cifar10_estimator.data.converting.convert import raw_dataset_in
from cifar10_estimator.data.converting.found import root_of_records
from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.grouping.choosing import with_given_groups
from cifar10_estimator.data.grouping.finding import describe_groups
from cifar10_estimator.data.other_tasks import warn_of_other_task
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.photos.surplus import warn_of_surplus
from cifar10_estimator.data.records import record_folder
from cifar10_estimator.data.records.manifest import read_manifest
from cifar10_estimator.data.settled import Settled, pixel_settings
from cifar10_estimator.data.sources.arrays import random_images
from cifar10_estimator.data.sources.folder import read_folder
from cifar10_estimator.data.sources.records import Records
from cifar10_estimator.data.sources.source import ReadOptions, Source
from cifar10_estimator.data.subsets.doubts import warn_of_subsets
from cifar10_estimator.data.subsets.drawing import Drawn
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)


def local_folder(settings: DataSettings) -> Path:
    if is_bucket(settings.data_dir):
        return local_copy(settings.data_dir, settings.bucket_cache_gb)
    return Path(settings.data_dir)


def holds_images(data_dir: Path, least: int = 3) -> bool:
    """Mostly, so that a picture beside records or raw CIFAR files does not count."""
    if read_manifest(data_dir) or record_folder.find_root(data_dir):
        return False
    are_images = list(map(images.is_image, images.names_under(data_dir)))
    return sum(are_images) >= least and (sum(are_images) > len(are_images) / 2 or not raw_dataset_in(data_dir))


def _source_in(data_dir: Path, options: ReadOptions, settled: Settled | None) -> Source:
    settings = options.settings
    if not holds_images(data_dir, 3 if options.is_for_training else 1):
        return Records(root_of_records(data_dir), options)
    if settings.labels_offset:
        raise UserError(f"--labels-offset is for records, and {settings.data_dir} holds image files; set it to 0.")
    return read_folder(data_dir, options, settled)


def read_source(
    settings: DataSettings, model: str = "", settled: Settled | None = None, like: DataSpec | None = None
) -> Source:
    """It checks every record or image. Give `like` for images that a trained model is only scored on.

    Synthetic images get the shape that `model` was made for.
    """
    known = like or (settled.spec if settled else None)
    options = ReadOptions(settings, known.class_names if known else (), is_for_training=not like)
    if settings.synthetic:
        return random_images(model_record(model), options)
    source = _source_in(local_folder(settings), options, settled)
    source.index = with_given_groups(source.index, settings, must_exist=options.is_for_training)
    return source


def dataset_of(source: Source, settings: DataSettings, like: DataSpec | None = None) -> DataSet:
    """It draws no subset. One source can give data sets of several sizes."""
    index = source.index
    # Random images stand for those that have been cropped and augmented already.
    sizing = replace(settings, preprocessing="none") if settings.synthetic else settings
    spec = replace(sizes.spec_for(source, sizing, like), class_names=index.names, task=index.kind.task)
    pixels = source.pixels(spec)
    are_resized = Examples(index.of_subset("train"), pixels).are_resized
    return DataSet(source, settings, spec, sizes.augmentation_for(source, sizing, spec, are_resized), index, pixels)


def open_dataset(settings: DataSettings, model: str = "", settled: Settled | None = None) -> DataSet:
    """For training. Give what a job has `settled`, if it is to go on."""
    source = read_source(settings, model, settled)
    if not settled or not settled.is_of(source.index):
        return dataset_of(source, settings).drawn(settled.index if settled else None)
    like = settled.spec
    if pixel_settings(settings) != settled.pixel_settings:
        like = sizes.spec_for(source, settings).coloured_like(like)
    dataset = dataset_of(source, settings, like)
    names = settled.spec.class_names
    if dataset.index.names == tuple(map(str, range(len(names)))):  # records that only number their classes
        dataset = dataset.relabelled(names)
    return dataset.drawn(settled.index)


def describe(dataset: DataSet) -> None:
    """Logs what was read."""
    settings, spec, index = dataset.settings, dataset.spec, dataset.index
    if index.drawn and not dataset.source.folder:
        count = len(dataset.subsets["validation"])
        logger.info(f"There are no validation records, so {count:,} training examples are held out.")
    if not index.has("eval"):
        logger.info("There are no test records, so the final result is measured on the validation records.")
    counts = ", ".join(f"{len(dataset.subsets[subset]):,} {subset}" for subset in filter(index.has, SUBSETS))
    where = "Random data" if settings.synthetic else settings.data_dir
    logger.info(f"{where}: {counts} images of {'×'.join(map(str, spec.shape))}, {index.kind.summary(index.names)}.")
    if gaps := index.kind.summary_of_gaps(index.labels):
        logger.info(gaps)
    if spec.pixel_range:
        black, white = spec.pixel_range
        logger.info(f"In images of more than 8 bits, {black:g} is black and {white:g} white (--pixel-range).")
    if not settings.synthetic:
        warn_of_other_task(settings.task, spec.task, index.names)
        warn_of_surplus(*dataset.source.surpluses(), spec.drops_alpha)
        sizes.warn_of_crops(dataset.source, settings, spec)
        describe_groups(index)
        Drawn(index, dataset.moved).announce()
        warn_of_subsets(index)
