"""Finds what a data folder holds and opens it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.cache import local_copy
from cifar10_estimator.config.choices import AUTO, Resize, TaskKind
from cifar10_estimator.config.fields import flag_name
from cifar10_estimator.config.models import ModelRecord, model_record
from cifar10_estimator.config.schema import DataSettings
from cifar10_estimator.config.tables import AUGMENTATIONS, look_up
from cifar10_estimator.data import labels
from cifar10_estimator.data.batching import augment
from cifar10_estimator.data.batching.augment import Augmentation
from cifar10_estimator.data.contract import SUBSETS, DataSpec, Precedent, Shape
from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.examples import Examples, from_arrays
from cifar10_estimator.data.photos import colours, images
from cifar10_estimator.data.photos.image_folder import ImageFolder, holds_images
from cifar10_estimator.data.records import record_folder
from cifar10_estimator.data.records.features import FeatureNames
from cifar10_estimator.data.records.manifest import Manifest, read_manifest
from cifar10_estimator.data.records.record_files import RecordFiles
from cifar10_estimator.data.records.record_labels import labels_of
from cifar10_estimator.data.records.tfrecord import REMAKE
from cifar10_estimator.data.sources import convert
from cifar10_estimator.data.sources.replacing import OF_IMAGE_FILES
from cifar10_estimator.data.sources.source import AS_THEY_ARE, LARGEST_KEPT_SIDE, ReadOptions
from cifar10_estimator.data.subsets.copies import warn_of_copies, warn_of_shared_groups
from cifar10_estimator.data.subsets.splits import Draw, name_lacking_classes
from cifar10_estimator.errors import UserError, listed

logger = logging.getLogger(__name__)

_USUAL_SIDE, _MOST_ENLARGEMENT = 224, 4
_CENTRAL_FRACTION = 224 / 256
_NEW = Precedent()


def _resizes(augmentation: Augmentation | None) -> bool:
    return bool(augmentation and augmentation.crop_size)


def _resized_layout(
    settings: DataSettings, stored: set[Shape], chosen: Augmentation | None, are_whole_files: bool = False
) -> tuple[Shape, Augmentation | None]:
    """A camera's files may all have one size, and are still too large to train on as they are."""
    sizes, channels = {shape[:2] for shape in stored}, max(shape[2] for shape in stored)
    are_photos = len(sizes) > 1 or (are_whole_files and max(map(max, sizes)) > LARGEST_KEPT_SIDE)
    chosen = chosen or (augment.inception if are_photos else None)
    if settings.image_size or _resizes(chosen) or are_photos:
        # Pretrained networks do worse on the blur of a larger enlargement.
        most = _MOST_ENLARGEMENT * max(map(min, sizes)) if chosen is augment.photo else _USUAL_SIDE
        side = settings.image_size or min(_USUAL_SIDE, most)
        return (side, side, 3 if _resizes(chosen) else channels), chosen
    return (*sizes.pop(), channels), chosen


def feature_names(settings: DataSettings, task: str) -> FeatureNames:
    return FeatureNames(settings.image_feature, settings.label_feature, settings.group_column, task)


def given_shape(settings: DataSettings) -> Shape | None:
    if not settings.image_shape:
        return None
    if len(settings.image_shape) != 3:
        raise UserError("--image-shape needs rows, columns and channels; write it like --image-shape=28,28,1.")
    rows, columns, channels = settings.image_shape
    return rows, columns, channels


class _Records(NamedTuple):
    root: Path
    manifest: Manifest | None
    files: dict[str, RecordFiles]
    task: str


def _find_files(options: ReadOptions) -> _Records:
    settings, data_dir = options.settings, Path(options.settings.data_dir)
    root = data_dir if read_manifest(data_dir) else convert.root_of_records(data_dir)
    if manifest := read_manifest(root):
        paths = {subset: [root / name for name in names] for subset, names in manifest.files.items()}
    else:
        paths = record_folder.files_by_subset(root)
    task = manifest.spec.task if manifest else options.task
    if settings.task not in (AUTO, task):
        raise UserError(f"{root} holds {labels.NAMED[task]}; `convert` its source again, with --task={settings.task}.")
    for name in ("labels", "label_column", "image_column") * (options.is_for_training and not manifest):
        if getattr(settings, name):
            raise UserError(
                f"{flag_name(name)} is for tables, and {root} holds records; use --label-feature or --image-feature."
            )
    files = {subset: RecordFiles(own, feature_names(settings, task)) for subset, own in paths.items()}
    if settings.group_column and options.is_for_training and not files["train"].index.groups.any():
        fix = "`convert` its source again, with that flag" if manifest else "give it the name of a feature"
        raise UserError(f"--group-column={settings.group_column} gives no record of {root} a group; {fix}.")
    if not manifest and "eval" in files and files["eval"].is_unlabelled and not files["train"].is_unlabelled:
        logger.info(f"Passing over the {len(files.pop('eval')):,} test records, which have no labels.")
    return _Records(root, manifest, files, task)


class _Opened(NamedTuple):
    spec: DataSpec
    augmentation: Augmentation | None  # None if neither settings nor sizes choose one
    given: dict[str, Examples]
    stored: Sequence[Shape]  # of some training images


def _spec(settings: DataSettings, shape: Shape, is_cropped: bool) -> DataSpec:
    resize = Resize.CROP.value if settings.resize == AUTO else settings.resize
    fraction = settings.crop_fraction or (_CENTRAL_FRACTION if is_cropped and resize == Resize.CROP else 1.0)
    return DataSpec(shape, (), fraction, settings.interpolation, resize, shrinks=settings.shrink_photos)


def _with_colours(
    spec: DataSpec, options: ReadOptions, extents: Callable[[], Iterable[colours.Extent | None]]
) -> DataSpec:
    """For image files."""
    if options.precedent.is_released:
        return spec
    given = options.settings.pixel_range
    return replace(spec, to_srgb=True, pixel_range=colours.range_for(given, () if given else extents()))


def _open_images(
    folder: ImageFolder, options: ReadOptions, chosen: Augmentation | None, like: DataSpec | None
) -> _Opened:
    settings, stored = options.settings, [] if like else folder.stored_shapes
    if settings.labels_offset:
        raise UserError(f"--labels-offset is for records, and {settings.data_dir} holds image files; set it to 0.")
    if not like:
        shape, chosen = _resized_layout(settings, set(stored), chosen, are_whole_files=True)
        like = _with_colours(_spec(settings, shape, _resizes(chosen)), options, lambda: folder.extents)
    spec = replace(like, class_names=folder.class_names, task=folder.task)
    return _Opened(spec, chosen, folder.subsets(spec), stored)


def _open_records(
    records: _Records, options: ReadOptions, chosen: Augmentation | None, like: DataSpec | None
) -> _Opened:
    (root, manifest, files, task), settings = records, options.settings
    train, raw, usual = files["train"], {}, manifest.spec.shape if manifest else given_shape(settings)
    for subset in sorted(files, key="train".__ne__):  # the others are taken to be like the training records
        if not files[subset].encoded:
            raw[subset] = files[subset].raw_shapes(usual)
            usual = tuple(raw[subset][0].tolist())
    shapes = train.stored_shapes() if train.encoded else list(map(tuple, np.unique(raw["train"], axis=0).tolist()))
    has_other_size = settings.image_size and any(each[:2] != (settings.image_size,) * 2 for each in shapes)
    is_resized = train.encoded or len(shapes) > 1 or has_other_size or chosen is augment.photo
    are_whole = bool(manifest and manifest.spec.shape == AS_THEY_ARE)
    shape, chosen = _resized_layout(settings, set(shapes), chosen, are_whole) if is_resized else (shapes[0], chosen)
    if manifest and manifest.dataset in OF_IMAGE_FILES and not are_whole:
        if settings.resize not in (AUTO, manifest.spec.resize):
            raise UserError(
                f"{root} holds resized images; `convert` its source again, with --resize={settings.resize}."
            )
        settings = replace(settings, resize=manifest.spec.resize)
    spec = _spec(settings, shape, bool(is_resized) and _resizes(chosen))
    if like and (is_resized or like.crop_fraction < 1):
        spec = like
    elif manifest and (
        manifest.spec.to_srgb or not are_whole
    ):  # so that new images are treated as `convert` treated these
        spec = replace(spec, pixel_range=manifest.spec.pixel_range, to_srgb=manifest.spec.to_srgb)
    elif train.encoded:
        spec = _with_colours(spec, options, train.extents)
    first_raw = next(iter(raw), None)
    planar = bool(manifest or not first_raw or files[first_raw].is_planar(raw[first_raw], settings.byte_order))

    names, encoded = labels_of(root, manifest, files, task, spec.shape, settings)
    subsets = {subset: own.examples(encoded[subset], spec, raw.get(subset), planar) for subset, own in files.items()}
    subsets = _as_converted(root, manifest, subsets) if manifest else subsets
    chosen = None if _resizes(chosen) and not subsets["train"].visit else chosen
    return _Opened(replace(spec, class_names=names, task=task), chosen, subsets, shapes)


def _as_converted(root: Path, manifest: Manifest, subsets: dict[str, Examples]) -> dict[str, Examples]:
    for subset, count in manifest.counts.items():
        if count != len(subsets[subset]):
            raise UserError(
                f"{root / manifest.files[subset][0]} is truncated or replaced: the {subset} subset has "
                f"{len(subsets[subset])} records and the manifest counts {count}; {REMAKE}, or delete manifest.json."
            )
    places = convert.places_in_source(manifest)
    return subsets | {subset: replace(subsets[subset], ids=own.astype(str)) for subset, own in places.items()}


def _synthetic(model: ModelRecord, options: ReadOptions) -> DataSet:
    side, classes, count = options.settings.image_size, model.classes, model.examples
    shape, rng = (side, side, model.image_shape[2]) if side else model.image_shape, np.random.default_rng(0)
    draws: dict[str, Callable[[int], np.ndarray]] = {
        TaskKind.SINGLE_LABEL: lambda size: rng.integers(0, classes, size),
        TaskKind.MULTI_LABEL: lambda size: rng.integers(0, 2, (size, classes), np.uint8),
        TaskKind.REGRESSION: lambda size: rng.standard_normal((size, classes), np.float32),
    }
    subsets = {
        subset: from_arrays(rng.integers(0, 256, (size, *shape), np.uint8), draws[options.task](size))
        for subset, size in zip(SUBSETS, (count, count // 8, count // 8))
    }
    spec = replace(
        _spec(options.settings, shape, False), class_names=tuple(map(str, range(classes))), task=options.task
    )
    return DataSet(spec, augment.unchanged, subsets, is_as_released=options.precedent.is_released)


class DataSource:
    """Checks every record or image now, so that a fault shows before training and not hours into it."""

    def __init__(self, settings: DataSettings, is_for_training: bool = True, precedent: Precedent = _NEW) -> None:
        if is_bucket(settings.data_dir):
            settings = replace(settings, data_dir=str(local_copy(settings.data_dir, settings.bucket_cache_gb)))
        self._data_dir = data_dir = Path(settings.data_dir)
        self._options = options = ReadOptions(settings, True, precedent, is_for_training)
        has_records = read_manifest(data_dir) or record_folder.find_root(data_dir)
        is_folder = not has_records and holds_images(data_dir, 3 if is_for_training else 1)
        self._found = ImageFolder(data_dir, options) if is_folder else _find_files(options)

    def read(self, settings: DataSettings, like: DataSpec | None = None) -> DataSet:
        """It draws no subset, and may be called again for another size. Give `like` for a trained model's images."""
        name, found, options = settings.preprocessing, self._found, replace(self._options, settings=settings)
        chosen = None if name == AUTO else look_up(AUGMENTATIONS, name, "--preprocessing")
        if isinstance(found, ImageFolder):
            spec, chosen, given, stored = _open_images(found, options, chosen, like)
        else:
            spec, chosen, given, stored = _open_records(found, options, chosen, like)
        if chosen is None:
            # Grey sets are mostly digits and letters, which a mirror would change.
            chosen = augment.crop_flip if spec.shape[2] == 3 or settings.mirror else augment.crop
        dataset = DataSet(
            spec,
            chosen,
            given,
            settings.cache_mb * 2**20,
            mirrors=settings.mirror is not False,
            kept_by_crops=images.kept_by_crops(stored, spec.shape),
            is_as_released=options.precedent.is_released,
        )
        if isinstance(found, ImageFolder):
            return replace(dataset, folder=self._data_dir, unreadable=found.unreadable)
        must_exist = options.is_for_training and not (found.manifest and found.manifest.source)  # or `convert` did it
        if not (excluded := labels.excluded(settings.exclude_labels, spec.class_names, must_exist)):
            return dataset
        names = tuple(name for name in spec.class_names if name not in excluded)
        labels.check_count(spec.task, names, found.root, "check --exclude-labels")
        if len(names) == len(spec.class_names):
            logger.warning(f"{found.root} has no label {listed(sorted(excluded))} to leave out.")
        return dataset.relabelled(names)


def read_dataset(
    settings: DataSettings, model: str = "", like: DataSpec | None = None, precedent: Precedent = _NEW
) -> DataSet:
    """Synthetic images get the shape that `model` was made for."""
    if settings.synthetic:
        return _synthetic(model_record(model), ReadOptions(settings, precedent=precedent))
    return DataSource(settings, not like, precedent).read(settings, like)


def open_dataset(settings: DataSettings, model: str = "", draw: Draw = Draw.BY_CONTENT) -> DataSet:
    return read_dataset(settings, model).drawn(draw)


def warn_of_doubts(dataset: DataSet, settings: DataSettings) -> None:
    """Of what the user has left open."""
    spec = dataset.spec
    if settings.task == AUTO and spec.task == TaskKind.SINGLE_LABEL and (advice := labels.advice_on(spec.class_names)):
        logger.warning(f"{advice}, or --task=single_label if they are classes.")
    if settings.resize == AUTO and spec.resize == Resize.CROP:
        images.warn_of_crops(dataset.kept_by_crops)


def describe(dataset: DataSet, settings: DataSettings) -> None:
    """Logs what was read."""
    names, subsets = dataset.spec.class_names, dataset.subsets
    has_test = subsets["eval"] is not subsets["validation"]
    if dataset.to_hold_out and not dataset.folder:
        logger.info(
            f"There are no validation records, so {len(subsets['validation']):,} training examples are held out."
        )
    if not has_test:
        logger.info("There are no test records, so the final result is measured on the validation records.")
    by_subset = {name: subsets[name].labels for name in SUBSETS if name != "eval" or has_test}
    counts = ", ".join(f"{len(own):,} {name}" for name, own in by_subset.items())
    kind = "in" if dataset.spec.task == TaskKind.SINGLE_LABEL else "with"
    logger.info(
        f"{'Random data' if settings.synthetic else settings.data_dir}: {counts} images of "
        f"{'×'.join(map(str, dataset.spec.shape))}, {kind} {labels.counted(dataset.spec.task, names)}: {listed(names)}."
    )
    if black_and_white := dataset.spec.pixel_range:
        logger.info(
            "In images of more than 8 bits, {:g} is black and {:g} white (--pixel-range).".format(*black_and_white)
        )
    warn_of_doubts(dataset, settings)
    if dataset.division:
        dataset.division.announce(dataset.given["train"].all_ids)
    if listing := dataset.listing({name: dataset.readable(own) for name, own in dataset.given.items()}):
        name_lacking_classes(by_subset, names)
        warn_of_copies(listing)
        warn_of_shared_groups({name: own.groups for name, own in dataset.given.items()})
