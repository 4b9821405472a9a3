"""The images that candidates race on, and how two of them are compared there."""

import dataclasses
from typing import NamedTuple

import numpy as np

from cifar10_estimator.auto.images import SharedImages
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.index import Index, text_column
from cifar10_estimator.data.subsets.trial_sample import PARTS, parts_of_sample
from cifar10_estimator.tasks.contract import Task, scored
from cifar10_estimator.training.plan import Plan

_FOLDS = 3
_OF_VALIDATION = _FOLDS  # its fold
_LEAST_VALIDATION, _MOST_VALIDATION = 150, 2000


@dataclasses.dataclass(frozen=True)
class Sample:
    index: Index
    folds: np.ndarray
    scored_folds: list[int]  # the others are only learnt from
    is_early: np.ndarray  # about half of it, which is enough to drop a clear loser
    images: SharedImages

    def examples_for(self, plan: Plan) -> Examples:
        return Examples(self.index, self.images.for_plan(plan))

    @property
    def early(self) -> "Sample":
        rows = self.is_early
        return Sample(self.index.select(rows), self.folds[rows], self.scored_folds, rows[rows], self.images)

    @property
    def can_be_scored(self) -> bool:
        return bool(np.isin(self.scored_folds, self.folds).all() and len(np.unique(self.folds)) > 1)

    def in_two(self) -> Index:
        """For a network that is trained once: the first scored fold is its validation, and the rest its training."""
        subsets = np.where(self.folds == self.scored_folds[0], Subset.VALIDATION.value, Subset.TRAIN.value)
        return dataclasses.replace(self.index, subsets=text_column(subsets.tolist()))


def sample_of(plan: Plan) -> Sample:
    """A validation set that the user made says more of new subjects than folds do, if it is large enough."""
    dataset, validation, parts = plan.dataset, plan.choosing, parts_of_sample(plan.dataset)
    train, parts = dataset.subsets[Subset.TRAIN].index.select(parts < PARTS), parts[parts < PARTS]
    folds, is_early = parts % _FOLDS, parts < _FOLDS
    is_users = dataset.source.has_own(Subset.VALIDATION) and dataset.index.has(Subset.EVAL)
    can_fold = len(np.unique(folds)) == _FOLDS and not plan.history.seen.was_trained_on(train).any()
    if can_fold and not (is_users and len(validation) >= _LEAST_VALIDATION):
        return Sample(train, folds, list(range(_FOLDS)), is_early, SharedImages(train, plan.devices))
    held_out = validation.index.select(validation.spread(_MOST_VALIDATION))
    folds, is_early = np.r_[folds, [_OF_VALIDATION] * len(held_out)], np.r_[is_early, [True] * len(held_out)]
    index = train.joined(held_out)
    return Sample(index, folds, [_OF_VALIDATION], is_early, SharedImages(index, plan.devices))


class Marks(NamedTuple):
    """How a model did on the images of a sample that it had not learnt from."""

    losses: np.ndarray  # for each row of the sample, once calibrated; NaN where it was not scored
    groups: np.ndarray
    error: float
    summary: str

    @classmethod
    def of(cls, task: Task, sample: Sample, folds: list[int], logits: np.ndarray) -> "Marks":
        """`logits` are of the rows of those folds."""
        assert task.best
        rows, losses = np.isin(sample.folds, folds), np.full(len(sample.folds), np.nan)
        labels = sample.index.labels[rows]
        losses[rows] = task.evaluator().update(logits / task.temperature(logits, labels), labels)
        evaluator = scored(task, [logits], labels)
        score = task.best.shown(evaluator.metrics()[task.best.name])
        summary = f"{score} and loss {np.nanmean(losses):.3f} on {len(labels):,} held-out images"
        return cls(losses, sample.index.group_keys(), evaluator.error(), summary)

    @property
    def loss(self) -> float:
        return float(np.nanmean(self.losses))

    @property
    def images(self) -> int:
        return int(np.isfinite(self.losses).sum())

    def times(self, factor: float) -> "Marks":
        return self._replace(losses=factor * self.losses)

    def lead_over(self, other: "Marks") -> float:
        """In standard errors, image by image on those that both were scored on. A group's images count as one."""
        gains = other.losses - self.losses
        is_shared = np.isfinite(gains)
        gains, groups = gains[is_shared], np.unique(self.groups[is_shared], return_inverse=True)[1]
        spread = np.linalg.norm(np.bincount(groups, gains - gains.mean()))
        return float(gains.sum() / spread) if spread and groups.max() else 0.0
