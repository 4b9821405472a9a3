"""Which images an opened job is scored on."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cifar10_estimator.config.choices import Subset
from cifar10_estimator.config.values import NO_GROUPS
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.grouping.choosing import joined_to
from cifar10_estimator.data.grouping.finding import EMBEDDINGS
from cifar10_estimator.data.subsets.unseen import Seen, Unseen, without_seen
from cifar10_estimator.errors import UserError
from cifar10_estimator.tools.job_data import JobData
from cifar10_estimator.trained.model import TrainedModel

logger = logging.getLogger(__name__)

OwnData = Callable[[], JobData]  # the job's, which may be gone
_MOST_EMBEDDED = 1000  # of the job's images, unless it is a probe, whose features are cached


def _beside_own(trained: TrainedModel, examples: Examples, own: JobData) -> Examples:
    """New images join the groups that were found among the job's."""
    dataset = own.drawn
    is_cheap = not trained.step or len(dataset.index) <= _MOST_EMBEDDED
    embed = trained.runtime.features(trained.weights) if EMBEDDINGS in dataset.index.found_by and is_cheap else None
    index = joined_to(Examples(dataset.index, dataset.pixels), examples, dataset.spec, embed)
    return replace(examples, index=index)


def _of_other_data(trained: TrainedModel, data: JobData, own_data: OwnData, seen: Seen) -> Unseen:
    examples, is_a_test_set = data.all_for_testing()
    has_given_groups = examples.index.groups.any() and not examples.index.found_by
    if data.group_column not in ("", NO_GROUPS) and not has_given_groups:
        logger.warning(
            f"--group-column={data.group_column} gives no image of {data.name} a group, so those of the job's own "
            "subjects cannot be left out."
        )
    try:
        if has_given_groups and not len(seen.trained_groups) and trained.job_dir.is_ours:
            index = own_data().drawn.index  # a job of format version 1 lists no groups
            seen |= Seen.of(index.select(np.isin(index.digests, seen.trained)))
        elif data.groups_found_by and not has_given_groups and data.group_column != NO_GROUPS:
            examples = _beside_own(trained, examples, own_data())
    except UserError as error:
        logger.warning(f"other images of the job's own subjects are not looked for. {error}")
    unseen = without_seen(examples, seen, "test images" if is_a_test_set else "images")
    if not len(unseen.examples):
        raise UserError(
            f"The job trained or validated on all {len(examples):,} images to be scored in {data.name}, or on their "
            "subjects; give --data-dir new ones, or see their predictions with `predict`."
        )
    if not is_a_test_set and np.isin(examples.index.digests, seen.trained).any():
        return unseen._replace(rest=None)  # a score with the job's own images would mean nothing
    return unseen


def to_run(trained: TrainedModel, data: JobData, subset: str) -> TrainedModel:
    """The model itself, or its first head if it was refitted to that subset."""
    if not trained.refit or subset == Subset.TRAIN or data.is_other:
        return trained
    if not np.isin(data.held_out(subset).examples.index.digests, trained.refit.seen.trained).any():
        return trained
    logger.info("The job's head has learnt from these images, so the one of its training images alone is measured.")
    return trained.without_refit()


def to_measure(
    trained: TrainedModel, data: JobData, own_data: OwnData, subset: str, beside: TrainedModel | None = None
) -> Unseen:
    """Images to run the model on: without those that went into it, or into one that it is compared with."""
    if subset == Subset.TRAIN:
        return Unseen(data.drawn.subsets[subset])
    seen = data.seen_by(beside.job_dir) if beside else Seen()
    for refit in (trained.refit, beside and beside.refit):
        if refit:
            seen |= refit.seen
    if subset == Subset.VALIDATION or not data.is_other:
        return data.held_out(subset, seen)
    return _of_other_data(trained, data, own_data, data.seen | seen)


def to_score(trained: TrainedModel, data: JobData, own_data: OwnData, subset: str) -> tuple[TrainedModel, Unseen]:
    """A probe is scored out of fold on the images that it was refitted to, unless the folds had other views of them."""
    if trained.refit and subset != Subset.TRAIN and not data.is_other:
        as_trained, _ = trained.job_dir.settings()
        if trained.runtime.config.test_time_augmentation == as_trained.test_time_augmentation:
            return trained, trained.refit.to_score(data.drawn, subset, data.seen)
    trained = to_run(trained, data, subset)
    return trained, to_measure(trained, data, own_data, subset)
