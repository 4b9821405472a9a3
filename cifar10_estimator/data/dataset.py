"""Finds what a data folder holds and opens it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.cache import local_copy
from cifar10_estimator.config.choices import AUTO, Subset
from cifar10_estimator.config.models import ModelRecord, model_record
from cifar10_estimator.config.schema import DataSettings
from cifar10_estimator.config.tables import AUGMENTATIONS, look_up
from cifar10_estimator.data.batching import augment
from cifar10_estimator.data.batching.augment import Augmentation
from cifar10_estimator.data.contract import SUBSETS, DataSpec, Shape
from cifar10_estimator.data.examples import Examples, from_arrays, joined
from cifar10_estimator.data.photos.image_folder import ImageFolder, holds_images
from cifar10_estimator.data.records import record_folder
from cifar10_estimator.data.records.features import MOST_CLASSES, FeatureNames
from cifar10_estimator.data.records.manifest import Manifest, read_manifest
from cifar10_estimator.data.records.record_files import RecordFiles
from cifar10_estimator.data.records.tfrecord import REMAKE
from cifar10_estimator.data.sources import convert
from cifar10_estimator.data.sources.source import AS_THEY_ARE, LARGEST_KEPT_SIDE
from cifar10_estimator.data.subsets.copies import Listing, warn_of_copies
from cifar10_estimator.data.subsets.splits import HELD_OUT, Division, Draw, divide, name_lacking_classes
from cifar10_estimator.errors import UserError, listed

logger = logging.getLogger(__name__)

_USUAL_SIDE, _MOST_ENLARGEMENT = 224, 4


@dataclass
class DataSet:
    spec: DataSpec
    augmentation: Augmentation
    given: dict[str, Examples]  # the subsets that the user made
    cache_bytes: int = 0
    folder: Path | None = None  # if it is one of image files
    unreadable: Sequence[str] = ()  # the ids of those in `given` that no subset gets
    # These are set by `drawn`.
    draw: Draw = Draw.BY_CONTENT
    division: Division | None = None  # of the given training examples
    subsets: dict[str, Examples] = field(default_factory=dict)  # on disk; `load` brings a small one into memory
    _loaded: dict[str, Examples] = field(default_factory=dict, init=False)

    def in_memory(self, examples: Examples) -> Examples:
        """If they are few enough."""
        is_small = len(examples) * math.prod(self.spec.shape) <= self.cache_bytes
        return examples.cached(self.spec.shape) if is_small else examples

    def load(self, subset: str) -> Examples:
        if subset not in self._loaded:
            self._loaded[subset] = self.in_memory(self.subsets[subset])
        return self._loaded[subset]

    @property
    def to_hold_out(self) -> list[str]:
        """Records without a test set are tested on their validation set."""
        return [name for name in HELD_OUT if name not in self.given and (self.folder or name == Subset.VALIDATION)]

    def readable(self, examples: Examples) -> Examples:
        return examples.select(np.flatnonzero(~np.isin(examples.ids, self.unreadable))) if self.unreadable else examples

    def drawn(self, draw: Draw) -> "DataSet":
        """With every subset. It reads no image."""
        if Subset.TRAIN not in self.given:
            raise UserError(f"{self.folder} has no training images; choose another --subset.")
        subsets, pool, division = dict(self.given), self.given[Subset.TRAIN], None
        if wanted := self.to_hold_out:
            division = divide(pool.labels, pool.digests, wanted, draw)
            subsets |= {name: pool.select(np.flatnonzero(division.subsets == name)) for name in ("train", *wanted)}
        subsets = {name: self.readable(examples) for name, examples in subsets.items()}
        for name in (name for name, examples in subsets.items() if not len(examples)):
            raise UserError(f"No {name} image could be read; replace the files named above.")
        subsets.setdefault("eval", subsets["validation"])
        subsets[Subset.TRAIN_AND_VALIDATION] = joined(subsets["train"], subsets["validation"])
        return replace(self, draw=draw, division=division, subsets=subsets)

    def relabelled(self, names: tuple[str, ...]) -> "DataSet":
        """Undrawn, with labels that count in `names`, and without the examples of any other class."""
        numbers = class_numbers(self.spec.class_names, names)
        if numbers.tolist() == list(range(len(names))):
            return replace(self, spec=replace(self.spec, class_names=names))
        renumbered = {name: replace(own, labels=numbers[own.labels]) for name, own in self.given.items()}
        given = {name: own.select(np.flatnonzero(own.labels >= 0)) for name, own in renumbered.items()}
        return replace(self, spec=replace(self.spec, class_names=names), given=given, subsets={})

    def listing(self, subsets: Mapping[str, Examples]) -> Listing | None:
        """None for random images."""
        own = {name: subsets[name] for name in SUBSETS if name in subsets}
        if own.get("eval") is own.get("validation"):
            own.pop("eval", None)
        columns = {
            name: (each.all_ids, each.labels, each.digests) for name, each in own.items() if each.digests is not None
        }
        return Listing.of(columns, self.spec.class_names) if columns else None


def class_numbers(own: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Where each class is among `others`, or -1. Classes that are only numbered agree with as many named ones."""
    is_numbered, are_others = (all(name.isdecimal() for name in names) for names in (own, others))
    agree = len(own) == len(others) and is_numbered != are_others and not set(own) & set(others)
    if agree or tuple(own) == tuple(others):  # ImageNet has two classes of one name
        return np.arange(len(own), dtype=np.int32)
    numbers = {name: number for number, name in enumerate(others)}
    return np.array([numbers.get(name, -1) for name in own], np.int32)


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


def feature_names(settings: DataSettings) -> FeatureNames:
    return FeatureNames(settings.image_feature, settings.label_feature)


def given_shape(settings: DataSettings) -> Shape | None:
    if not settings.image_shape:
        return None
    if len(settings.image_shape) != 3:
        raise UserError("--image-shape needs rows, columns and channels; write it like --image-shape=28,28,1.")
    rows, columns, channels = settings.image_shape
    return rows, columns, channels


_Records = tuple[Path, Manifest | None, dict[str, RecordFiles]]


def _find_files(settings: DataSettings) -> _Records:
    data_dir = Path(settings.data_dir)
    root = data_dir if read_manifest(data_dir) else convert.root_of_records(data_dir)
    if manifest := read_manifest(root):
        paths = {subset: [root / name for name in names] for subset, names in manifest.files.items()}
    else:
        paths = record_folder.files_by_subset(root)
    files = {subset: RecordFiles(own, feature_names(settings)) for subset, own in paths.items()}
    if not manifest and "eval" in files and files["eval"].is_unlabelled and not files["train"].is_unlabelled:
        logger.info(f"Passing over the {len(files.pop('eval')):,} test records, which have no labels.")
    return root, manifest, files


Opened = tuple[DataSpec, Augmentation | None, dict[str, Examples]]  # None if neither settings nor sizes choose one
_CENTRAL_FRACTION = 224 / 256


def _spec(settings: DataSettings, shape: Shape, names: tuple[str, ...], is_cropped: bool) -> DataSpec:
    fraction = settings.crop_fraction or (_CENTRAL_FRACTION if is_cropped else 1.0)
    return DataSpec(shape, names, fraction, settings.interpolation)


def _open_images(
    folder: ImageFolder, settings: DataSettings, chosen: Augmentation | None, like: DataSpec | None
) -> Opened:
    if settings.labels_offset:
        raise UserError(f"--labels-offset is for records, and {settings.data_dir} holds image files; set it to 0.")
    if like:
        spec = replace(like, class_names=folder.class_names)
    else:
        shape, chosen = _resized_layout(settings, folder.stored_shapes, chosen, are_whole_files=True)
        spec = _spec(settings, shape, folder.class_names, _resizes(chosen))
    return spec, chosen, folder.subsets(spec)


def _open_records(
    records: _Records, settings: DataSettings, chosen: Augmentation | None, like: DataSpec | None
) -> Opened:
    root, manifest, files = records
    train, raw, usual = files["train"], {}, manifest.shape if manifest else given_shape(settings)
    for subset in sorted(files, key="train".__ne__):  # the others are taken to be like the training records
        if not files[subset].encoded:
            raw[subset] = files[subset].raw_shapes(usual)
            usual = tuple(raw[subset][0].tolist())
    stored = train.stored_shapes() if train.encoded else set(map(tuple, np.unique(raw["train"], axis=0).tolist()))
    has_other_size = settings.image_size and any(each[:2] != (settings.image_size,) * 2 for each in stored)
    is_resized = train.encoded or len(stored) > 1 or has_other_size or chosen is augment.photo
    are_whole = bool(manifest and manifest.shape == AS_THEY_ARE)
    shape, chosen = _resized_layout(settings, stored, chosen, are_whole) if is_resized else (stored.pop(), chosen)
    spec = _spec(settings, shape, (), bool(is_resized) and _resizes(chosen))
    spec = like if like and (is_resized or like.crop_fraction < 1) else spec
    first_raw = next(iter(raw), None)
    planar = bool(manifest or not first_raw or files[first_raw].is_planar(raw[first_raw], settings.byte_order))

    offset = settings.labels_offset
    if train.is_unlabelled:
        raise UserError(f"{train.describe(0)} has no label; name its feature with --label-feature.")
    names = (
        manifest.class_names[offset:]
        if manifest
        else record_folder.class_names(root, files, spec.shape, settings.label_feature, offset)
    )
    if not 2 <= len(names) <= MOST_CLASSES:
        raise UserError(
            f"{root} has {len(names):,} classes, and from 2 to {MOST_CLASSES:,} are needed; check its labels, "
            "--label-feature and --labels-offset."
        )
    subsets = {
        subset: found.examples(found.checked_labels(offset, names), spec, raw.get(subset), planar)
        for subset, found in files.items()
    }
    return replace(spec, class_names=names), chosen, _as_converted(root, manifest, subsets) if manifest else subsets


def _as_converted(root: Path, manifest: Manifest, subsets: dict[str, Examples]) -> dict[str, Examples]:
    for subset, count in manifest.counts.items():
        if count != len(subsets[subset]):
            raise UserError(
                f"{root / manifest.files[subset][0]} is truncated or replaced: the {subset} subset has "
                f"{len(subsets[subset])} records and the manifest counts {count}; {REMAKE}, or delete manifest.json."
            )
    places = convert.places_in_source(manifest)
    return subsets | {subset: replace(subsets[subset], ids=own.astype(str)) for subset, own in places.items()}


def _synthetic(model: ModelRecord, settings: DataSettings) -> DataSet:
    side = settings.image_size
    shape = (side, side, model.image_shape[2]) if side else model.image_shape
    classes, count = model.classes, model.examples
    rng = np.random.default_rng(0)
    subsets = {
        subset: from_arrays(rng.integers(0, 256, (size, *shape), np.uint8), rng.integers(0, classes, size))
        for subset, size in zip(SUBSETS, (count, count // 8, count // 8))
    }
    return DataSet(_spec(settings, shape, tuple(map(str, range(classes))), False), augment.unchanged, subsets)


class DataSource:
    """Checks every record or image now, so that a fault shows before training and not hours into it."""

    def __init__(self, settings: DataSettings, is_for_training: bool = True) -> None:
        if is_bucket(settings.data_dir):
            settings = replace(settings, data_dir=str(local_copy(settings.data_dir, settings.bucket_cache_gb)))
        self._data_dir = data_dir = Path(settings.data_dir)
        has_records = read_manifest(data_dir) or record_folder.find_root(data_dir)
        is_folder = not has_records and holds_images(data_dir, 3 if is_for_training else 1)
        self._found = ImageFolder(data_dir, is_for_training) if is_folder else _find_files(settings)

    def read(self, settings: DataSettings, like: DataSpec | None = None) -> DataSet:
        """It draws no subset, and may be called again for another size. Give `like` for a trained model's images."""
        name, found = settings.preprocessing, self._found
        chosen = None if name == AUTO else look_up(AUGMENTATIONS, name, "--preprocessing")
        if isinstance(found, ImageFolder):
            spec, chosen, given = _open_images(found, settings, chosen, like)
        else:
            spec, chosen, given = _open_records(found, settings, chosen, like)
            chosen = None if _resizes(chosen) and not given["train"].cut_out else chosen
        if chosen is None:
            # Grey sets are mostly digits and letters, which a mirror would change.
            chosen = augment.crop_flip if spec.shape[2] == 3 else augment.crop
        dataset = DataSet(spec, chosen, given, settings.cache_mb * 2**20)
        if isinstance(found, ImageFolder):
            return replace(dataset, folder=self._data_dir, unreadable=found.unreadable)
        return dataset


def read_dataset(settings: DataSettings, model: str = "", like: DataSpec | None = None) -> DataSet:
    """Synthetic images get the shape that `model` was made for."""
    if settings.synthetic:
        return _synthetic(model_record(model), settings)
    return DataSource(settings, not like).read(settings, like)


def open_dataset(settings: DataSettings, model: str = "", draw: Draw = Draw.BY_CONTENT) -> DataSet:
    return read_dataset(settings, model).drawn(draw)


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
    labels = {name: subsets[name].labels for name in SUBSETS if name != "eval" or has_test}
    counts = ", ".join(f"{len(own):,} {name}" for name, own in labels.items())
    logger.info(
        f"{'Random data' if settings.synthetic else settings.data_dir}: {counts} images of "
        f"{'×'.join(map(str, dataset.spec.shape))}, in {len(names):,} classes: {listed(names)}."
    )
    if dataset.division:
        dataset.division.announce(dataset.given["train"].all_ids)
    if listing := dataset.listing({name: dataset.readable(own) for name, own in dataset.given.items()}):
        name_lacking_classes(labels, names)
        warn_of_copies(listing)
