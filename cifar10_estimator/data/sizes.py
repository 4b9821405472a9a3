"""How large the images are for a model, and how they are made to fit. Training and `convert` follow the same rule."""

import logging
from dataclasses import replace

import numpy as np

from cifar10_estimator.config.choices import AUTO, Resize
from cifar10_estimator.config.schema import DataSettings
from cifar10_estimator.config.tables import AUGMENTATIONS, look_up
from cifar10_estimator.data.batching import augment
from cifar10_estimator.data.batching.augment import Augmentation
from cifar10_estimator.data.contract import DataSpec, Shape
from cifar10_estimator.data.photos import colours
from cifar10_estimator.data.photos.surplus import holds_data_as_alpha
from cifar10_estimator.data.sources.source import Source
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)

_LARGEST_KEPT_SIDE = 256
USUAL_SIDE = 224
MOST_ENLARGEMENT = 4  # pretrained networks do worse on the blur of a larger one
_CENTRAL_FRACTION = 224 / 256


def are_photos(source: Source) -> bool:
    """Whether they cannot be trained on as they are. A camera's files may all have one size, and still be too large."""
    sizes = source.stored_shapes[:, :2]
    return bool((sizes != sizes[0]).any() or (source.has_whole_files and sizes.max() > _LARGEST_KEPT_SIDE))


def longest_short_side(source: Source) -> int:
    return int(source.stored_shapes[:, :2].min(1).max())


def is_resize_open(source: Source) -> bool:
    """Unless `convert` has already made the images fit."""
    return not source.converted or source.has_whole_files


def _wanted_augmentation(source: Source, settings: DataSettings) -> Augmentation | None:
    if settings.preprocessing != AUTO:
        return look_up(AUGMENTATIONS, settings.preprocessing, "--preprocessing")
    return augment.inception if are_photos(source) else None


def _is_resampled(source: Source, settings: DataSettings) -> bool:
    """Bare pixels of one shape are taken as they are, unless the settings ask for another size."""
    shapes = source.stored_shapes
    has_other_size = settings.image_size and (shapes[:, :2] != settings.image_size).any()
    is_for_pretrained = _wanted_augmentation(source, settings) is augment.photo
    return bool(source.is_encoded or (shapes != shapes[0]).any() or has_other_size or is_for_pretrained)


def _shape(source: Source, settings: DataSettings, is_cropped: bool) -> Shape:
    shapes = source.stored_shapes
    channels = 3 if is_cropped else int(shapes[:, 2].max())
    if settings.image_size:
        return settings.image_size, settings.image_size, channels
    if _wanted_augmentation(source, settings) is augment.photo:
        side = min(USUAL_SIDE, MOST_ENLARGEMENT * longest_short_side(source))
        return side, side, channels
    if is_cropped or are_photos(source):
        return USUAL_SIDE, USUAL_SIDE, channels
    return int(shapes[0, 0]), int(shapes[0, 1]), channels


def _resize(source: Source, settings: DataSettings) -> str:
    if is_resize_open(source):
        if settings.resize != AUTO:
            return settings.resize
        # A crop can lose the very thing that a label is about. Only training from scratch needs what it adds.
        return (Resize.SQUASH if _wanted_augmentation(source, settings) is augment.photo else Resize.CROP).value
    assert source.converted
    if settings.resize not in (AUTO, source.converted.resize):
        raise UserError(
            f"{settings.data_dir} holds resized images; `convert` its source again, with --resize={settings.resize}."
        )
    return source.converted.resize


def _with_colours(spec: DataSpec, source: Source, settings: DataSettings) -> DataSpec:
    if source.converted and source.converted.to_srgb:  # so that new images are treated as `convert` treated these
        return spec.coloured_like(source.converted)
    if not source.is_encoded:
        return spec
    given = settings.pixel_range
    pixel_range = (given[0], given[1]) if given else colours.range_for(source.extents())
    return replace(spec, to_srgb=True, pixel_range=pixel_range, drops_alpha=holds_data_as_alpha(source.surpluses()[0]))


def spec_for(source: Source, settings: DataSettings, like: DataSpec | None = None) -> DataSpec:
    """Of the pixels alone. `like` is a trained model's, which all images that can be resampled then get."""
    is_resampled = _is_resampled(source, settings)
    if like and (is_resampled or like.crop_fraction < 1):
        return like.of_pixels
    wanted, resize = _wanted_augmentation(source, settings), _resize(source, settings)
    is_cropped = bool(is_resampled and wanted and wanted.crop_size)
    spec = DataSpec(
        _shape(source, settings, is_cropped),
        class_names=(),
        crop_fraction=settings.crop_fraction or (_CENTRAL_FRACTION if is_cropped and resize == Resize.CROP else 1.0),
        interpolation=settings.interpolation,
        resize=resize,
        shrinks=settings.shrink_photos,
    )
    return _with_colours(spec, source, settings)


def augmentation_for(source: Source, settings: DataSettings, spec: DataSpec, are_resized: bool) -> Augmentation:
    """Images that are not resized cannot be cropped to another size."""
    wanted = _wanted_augmentation(source, settings)
    if wanted and (are_resized or not wanted.crop_size):
        return wanted
    # Grey sets are mostly digits and letters, which a mirror would change.
    return augment.crop_flip if spec.shape[2] == 3 or settings.mirror else augment.crop


def kept_by_crops(source: Source, shape: Shape) -> np.ndarray:
    """The share of each training image that a box with these proportions can hold."""
    aspects = source.stored_shapes[:, 0] / source.stored_shapes[:, 1] * shape[1] / shape[0]
    return np.minimum(aspects, 1 / aspects)


def warn_of_crops(source: Source, settings: DataSettings, spec: DataSpec) -> None:
    """Unless the user asked for them."""
    kept = kept_by_crops(source, spec.shape)
    is_long = kept <= 0.5
    if settings.resize == AUTO and spec.resize == Resize.CROP and is_long.mean() > 1 / 4:
        logger.warning(
            f"{is_long.mean():.0%} of the images are so long that a crop keeps about {np.median(kept[is_long]):.0%} "
            "of them; add --resize=pad or --resize=squash to keep all, or --resize=crop if the middle is enough."
        )
