"""How the images are shown to a network: made to fit, mirrored and turned. One quick probe settles it for all."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from cifar10_estimator.auto.plans import Plans
from cifar10_estimator.auto.sample import Marks, Sample
from cifar10_estimator.auto.trials import Loaded, Trial, marks_of_probe
from cifar10_estimator.config.choices import AUTO, Resize, Turns, Views
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.sizes import is_resize_open, kept_by_crops

logger = logging.getLogger(__name__)

_CLEARLY = 1.5  # standard errors; each change here could lose what a label is about
_FEWER_MISTAKES = 0.9  # times as many. Any second view lowers a probe's loss a little, where training gains nothing.
_LONG = 0.6  # images are long if a crop keeps less of them
_CROPPED_SIDE = 0.7  # of the image's; a training crop is about so small


def _cropped(images: np.ndarray) -> np.ndarray:
    side = images.shape[1]
    corners = np.random.default_rng(0).uniform(0, (1 - _CROPPED_SIDE) * side, (len(images), 2))
    boxes = np.c_[corners, corners + _CROPPED_SIDE * side].tolist()
    crops = (Image.fromarray(image).resize((side, side), box=box) for image, box in zip(images, boxes))
    return np.stack([np.asarray(crop) for crop in crops])


_CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "crops": _cropped,
    "mirrors": lambda images: images[:, :, ::-1],
    "half turns": lambda images: np.rot90(images, 2, (1, 2)),
    "quarter turns": lambda images: np.rot90(images, 1, (1, 2)),
}


def _changed(examples: Examples, change: str) -> Examples:
    """They get other digests, so that the cache does not take them for the images themselves."""
    plain = examples.pixels
    pixels = plain._replace(read=lambda places: _CHANGES[change](plain.read(places)), uploaded=None)
    digests = examples.index.digests + np.uint64(1 + list(_CHANGES).index(change))
    return Examples(dataclasses.replace(examples.index, digests=digests), pixels)


def _marks_by(resize: str, scout: Loaded, sample: Sample) -> Marks:
    """Under `crop`, training also sees random parts of each image."""
    examples = sample.examples_for(scout.plan)
    parts = scout.probe.features(_changed(examples, "crops")) if resize == Resize.CROP else None
    return marks_of_probe(scout.plan, sample, scout.features_of(examples), also=parts)


def with_best_resize(plans: Plans, scout: Loaded, sample: Sample) -> Trial:
    """The scout's trial. It squashes the images, which keeps all of each, unless another way is clearly better."""
    squashed, source = scout.trial(sample), plans.source
    if plans.config.resize != AUTO or plans.config.synthetic or not is_resize_open(source):
        return squashed
    are_long = kept_by_crops(source, squashed.plan.dataset.spec.shape).mean() < _LONG
    best, best_lead = squashed.plan, _CLEARLY
    for resize in [Resize.CROP.value, Resize.PAD.value] if are_long else [Resize.CROP.value]:
        scout.take(plans.resized(squashed.plan, resize))
        marks = _marks_by(resize, scout, sample)
        logger.info(f"  With --resize={resize}: {marks.summary}.")
        lead = marks.lead_over(squashed.marks)
        if lead > best_lead and marks.error < _FEWER_MISTAKES * squashed.marks.error:
            best, best_lead = scout.plan, lead
    scout.take(best)
    plans.settled["resize"] = best.dataset.spec.resize
    return squashed if best is squashed.plan else scout.trial(sample)


def mirrors_and_turns(plans: Plans, scout: Loaded, sample: Sample) -> dict[str, Any]:
    """The settings, but for those that the user gave."""
    pinned, examples = plans.config.pinned, sample.examples_for(scout.plan)
    features = scout.features_of(examples)
    plain = marks_of_probe(scout.plan, sample, features)

    def helps(change: str) -> bool:
        """To do no harm is not enough: a backbone that cannot tell left from right finds all mirrors harmless."""
        marks = marks_of_probe(scout.plan, sample, features, also=scout.probe.features(_changed(examples, change)))
        logger.info(f"  Learning from {change} too: {marks.summary}.")
        return marks.lead_over(plain) > _CLEARLY

    settings: dict[str, Any] = {}
    if "mirror" not in pinned:
        settings["mirror"] = plans.config.test_time_augmentation in (Views.FLIP, Views.FLIP_SHIFT) or helps("mirrors")
    if "turns" not in pinned and helps("half turns"):
        settings["turns"] = (Turns.QUARTER if helps("quarter turns") else Turns.HALF).value
    return settings
