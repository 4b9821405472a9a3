"""How the images are shown to a network: made to fit, mirrored and turned. One quick probe settles it for all."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from cifar10_estimator.auto.plans import Plans
from cifar10_estimator.auto.sample import Sample
from cifar10_estimator.auto.trials import Loaded, Trial, marks_of_probe
from cifar10_estimator.config.choices import AUTO, Resize, Turns, Views
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.sizes import kept_by_crops

logger = logging.getLogger(__name__)

_CLEARLY = 2  # standard errors; each change here could lose what a label is about
_TRIED_BELOW = {Resize.CROP: 0.9, Resize.PAD: 0.6}  # the share of the images that a crop keeps
_CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mirrors": lambda images: images[:, :, ::-1],
    "crops": lambda images: (lambda n, i: images[:, i + 10][:, :, i + 40])(0, (np.arange(224) * 0.7).astype(int)),
    "half turns": lambda images: np.rot90(images, 2, (1, 2)),
    "quarter turns": lambda images: np.rot90(images, 1, (1, 2)),
}


def with_best_resize(plans: Plans, scout: Loaded, sample: Sample) -> Trial:
    """The scout's trial. It squashes the images, which keeps all of each, unless another way is clearly better."""
    best = squashed = scout.trial(sample)
    if plans.config.resize != AUTO or (plans.source.converted and not plans.source.has_whole_files):
        return squashed
    kept, best_lead = kept_by_crops(plans.source, squashed.plan.dataset.spec.shape).mean(), float(_CLEARLY)
    for resize in [resize.value for resize, least in _TRIED_BELOW.items() if kept < least]:
        scout.take(plans.resized(squashed.plan, resize))
        other = scout.trial(sample)
        logger.info(f"  With --resize={resize}: {other.marks.summary}.")
        if (lead := other.marks.lead_over(squashed.marks)) > best_lead:
            best, best_lead = other, lead
    scout.take(best.plan)
    plans.settled["resize"] = best.plan.dataset.spec.resize
    return best


def _changed(examples: Examples, change: str) -> Examples:
    """They get other digests, so that the cache does not take them for the images themselves."""
    pixels = examples.pixels._replace(read=lambda places: _CHANGES[change](examples.pixels.read(places)))
    digests = examples.index.digests + np.uint64(1 + list(_CHANGES).index(change))
    return Examples(dataclasses.replace(examples.index, digests=digests), pixels)


def mirrors_and_turns(plans: Plans, scout: Loaded, sample: Sample) -> dict[str, Any]:
    """The settings, but for those that the user gave."""
    pinned, examples = plans.config.pinned, plans.decoded_once(scout.plan, sample.index)
    features = scout.features_of(examples)
    plain = marks_of_probe(scout.plan, sample, features)

    def helps(change: str) -> bool:
        """To do no harm is not enough: a backbone that cannot tell left from right finds all mirrors harmless."""
        marks = marks_of_probe(scout.plan, sample, features, also=scout.probe.features(_changed(examples, change)))
        logger.info(f"  Learning from {change} too: {marks.summary}. LEAD {marks.lead_over(plain):.1f}")
        return marks.lead_over(plain) > _CLEARLY

    settings: dict[str, Any] = {}
    __import__("os").environ.get("CROPS") and helps("crops")
    if "mirror" not in pinned:
        settings["mirror"] = plans.config.test_time_augmentation in (Views.FLIP, Views.FLIP_SHIFT) or helps("mirrors")
    if "turns" not in pinned and helps("half turns"):
        settings["turns"] = (Turns.QUARTER if helps("quarter turns") else Turns.HALF).value
    return settings
