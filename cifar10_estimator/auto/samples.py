"""The sample that trials are made on, and what it says of mirroring."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from cifar10_estimator.config.choices import Subset, Views
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.probing.head import Fitter, Labelled
from cifar10_estimator.probing.probe import Probe
from cifar10_estimator.training.plan import Plan

logger = logging.getLogger(__name__)

_LEAST_OF_A_CLASS = 4
# A backbone that cannot tell left from right finds mirrors harmless, so they must help, and a probe that has learnt
# little shows nothing.
_HELPING, _MOST_ERROR = 0.98, 0.35


def _strata(examples: Examples) -> np.ndarray:
    return examples.index.kind.strata(examples.labels)


def _mirrored(examples: Examples) -> Examples:
    """They get other digests, so that the cache does not take them for the images themselves."""
    pixels = examples.pixels._replace(read=lambda places: examples.pixels.read(places)[:, :, ::-1])
    return Examples(dataclasses.replace(examples.index, digests=~examples.index.digests), pixels)


def _of_each_class(examples: Examples, classes: np.ndarray, most: int) -> Examples:
    """Those classes take turns. The draw is fixed, so that the choice does not depend on the seed."""
    labels = _strata(examples)
    order = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(labels, classes)))
    order = order[np.argsort(labels[order], kind="stable")]
    turns = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return examples.select(np.sort(order[np.argsort(turns, kind="stable")[:most]]))


def sample_of(plan: Plan, size: int) -> tuple[Examples, Examples]:
    """Training and validation images, of fewer classes if there are too many for so few."""
    train, validation = plan.dataset.subsets[Subset.TRAIN], plan.choosing
    trained = _strata(train)
    classes = np.random.default_rng(0).permutation(np.unique(_strata(validation)))
    classes = np.r_[classes, np.setdiff1d(trained, classes)][: size // 2 // _LEAST_OF_A_CLASS]
    validation = _of_each_class(validation, classes, size // 2)
    classes = classes if np.isin(classes, trained).any() else trained
    return _of_each_class(train, classes, size - len(validation)), validation


def summary_of(plan: Plan, metrics: Mapping[str, Any], style_of_loss: str) -> str:
    metric = plan.model.task.best
    assert metric
    return (
        f"{metric.shown(metrics[metric.name])} on {metrics['examples']:,} validation images, with a loss of "
        f"{metrics['loss']:{style_of_loss}}"
    )


def mirroring_helps(plan: Plan, probe: Probe, train: Examples, validation: Examples) -> bool:
    """Whether a head validates better for having been fitted to the mirror images too."""
    if plan.config.test_time_augmentation in (Views.FLIP, Views.FLIP_SHIFT):
        return True
    plain = probe.fit(train, validation)
    if plain.error > _MOST_ERROR:
        return False
    both = Labelled(np.r_[probe.features(train), probe.features(_mirrored(train))], np.r_[train.labels, train.labels])
    loss = (
        Fitter(plan.model.task, both).validated(Labelled(probe.features(validation), validation.labels)).metrics["loss"]
    )
    logger.info(f"  With mirror images too, the loss of {plain.metrics['loss']:.2f} becomes {loss:.2f}.")
    return bool(loss < _HELPING * plain.metrics["loss"])
