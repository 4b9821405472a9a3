"""One candidate's trial on the sample."""

import contextlib
import dataclasses
import tempfile
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.auto.budget import (
    CLOSE_CALLS,
    FLOAT32_AGAINST_INT16,
    IN_FLOAT32,
    LAST_BLOCKS,
    Clock,
    Counts,
    Pace,
    Stopwatch,
)
from cifar10_estimator.auto.candidates import Candidate
from cifar10_estimator.auto.plans import Plans
from cifar10_estimator.auto.sample import Marks, Sample
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.errors import Interrupted
from cifar10_estimator.jobs.best import LATEST, choose_checkpoint
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.probing.folds import cross_validated
from cifar10_estimator.probing.head import Fitter, Labelled
from cifar10_estimator.tasks.contract import LOGITS
from cifar10_estimator.training import run
from cifar10_estimator.training.plan import Plan, with_settings
from cifar10_estimator.training.state import first_weights
from cifar10_estimator.training.trainer import Trainer, runtime_of

_LEAST_TIMED_BATCHES = 4
_DECODED_AT_ONCE = 64
_MISTAKES_OF_LONGER_RUN = 0.8  # times those of a trial; benchmarks/trial_length.py measures it
# A trial's job is thrown away.
_UNWATCHED: dict[str, Any] = {
    "callbacks": (),
    "save_summary_steps": 0,
    "profile_steps": "",
    "early_stopping_patience": None,
    "train_subset": Subset.TRAIN.value,
}


class Trial(NamedTuple):
    candidate: Candidate
    plan: Plan  # of its backbone's probe
    pace: Pace
    counts: Counts
    marks: Marks
    features: np.ndarray  # of the sample, by its backbone as it was published
    discount: float = 1  # on its losses, where its job would train for longer than it did

    def lead_over(self, other: "Trial") -> float:
        """That which its job may be expected to have, in standard errors."""
        return self.marks.times(self.discount).lead_over(other.marks.times(other.discount))


def _decode(examples: Examples) -> None:
    """A sample keeps its images. So what is timed after this is the network alone."""
    for _ in examples.batches(_DECODED_AT_ONCE):
        pass


class Loaded(contextlib.AbstractContextManager):
    """A candidate's backbone, ready to give features, and timed on one batch."""

    def __init__(self, plans: Plans, candidate: Candidate, clock: Clock) -> None:
        began = clock.elapsed
        self.candidate, self.plan, self._clock = candidate, plans.of(candidate), clock
        self._runtime = runtime_of(self.plan, plans.caches)
        self.probe = self._runtime.probe(first_weights(self.plan, quietly=True))
        train = self.plan.dataset.subsets[Subset.TRAIN]
        loaded = clock.elapsed
        batch = train.select(train.spread(self.plan.config.eval_batch_size)).in_memory(self.plan.dataset.spec.shape)
        decoding_secs = clock.elapsed - loaded
        self.probe.features(batch, again=True)
        ready = clock.elapsed
        self.probe.features(batch, again=True)
        image_secs = (clock.elapsed - ready) / len(batch)
        self.pace = self._pace_of(image_secs, decoding_secs / len(batch), ready - began - decoding_secs)

    def _pace_of(self, image_secs: float, decoding_secs: float, setup_secs: float) -> Pace:
        is_int16 = self.plan.devices.infers_in_int16
        gain, in_float32 = (FLOAT32_AGAINST_INT16, FLOAT32_AGAINST_INT16) if is_int16 else (1, IN_FLOAT32)
        scoring = in_float32 if self.probe.is_rough and not self.plan.model.task.close_calls else CLOSE_CALLS
        return Pace(image_secs, decoding_secs, setup_secs, scoring, training=gain * LAST_BLOCKS, int16_gain=gain)

    def __exit__(self, *error: object) -> None:
        self._runtime.close()

    def take(self, plan: Plan) -> None:
        """In the place of its own: one with other groups, or another --resize."""
        self.plan, self.probe = plan, self.probe.on(plan.dataset.spec)

    def _count_new(self, examples: Examples) -> int:
        return len(examples) - self.probe.features.count_cached(examples.index)

    def _timed_features(self, examples: Examples) -> tuple[np.ndarray, float | None]:
        """With the seconds for each new image, if those were enough to tell the pace better than one batch did."""
        began, new = self._clock.elapsed, self._count_new(examples)
        features = self.probe.features(examples)
        are_enough = new >= _LEAST_TIMED_BATCHES * self.plan.config.eval_batch_size
        return features, (self._clock.elapsed - began) / new if are_enough else None

    def embed(self, examples: Examples) -> np.ndarray:
        """The features of any images. They are decoded meanwhile."""
        features, secs = self._timed_features(examples)
        if secs:
            factor = secs / self.pace.new_image
            self.pace = self.pace._replace(image=factor * self.pace.image, decoding=factor * self.pace.decoding)
        return features

    def features_of(self, examples: Examples) -> np.ndarray:
        """Of a sample's images."""
        if self._count_new(examples):
            _decode(examples)
        features, secs = self._timed_features(examples)
        self.pace = self.pace._replace(image=secs or self.pace.image)
        return features

    def counts(self) -> Counts:
        return Counts.of(self.plan, self.probe.features.count_cached(self.plan.dataset.index))

    def trial(self, sample: Sample) -> Trial:
        features = self.features_of(sample.examples_for(self.plan))
        marks = marks_of_probe(self.plan, sample, features)
        return Trial(self.candidate, self.plan, self.pace, self.counts(), marks, features)


def marks_of_probe(plan: Plan, sample: Sample, features: np.ndarray, also: np.ndarray | None = None) -> Marks:
    """`also` are the features of another view of each image. They are learnt from whenever that image is."""
    examples, folds = Labelled(features, sample.index.labels), sample.folds
    is_scored = np.isin(folds, sample.scored_folds)
    if also is not None:
        examples = Labelled(np.r_[features, also], np.r_[examples.labels, examples.labels])
        folds, is_scored = np.r_[folds, folds], np.r_[is_scored, np.zeros_like(is_scored)]
    logits = cross_validated(Fitter(plan.model.task, examples), folds, is_scored)
    return Marks.of(plan.model.task, sample, sample.scored_folds, logits)


def discount_of(marks: Marks, plan: Plan, sample: Sample) -> float:
    """For a brief training. One that has hardly beaten a blind guess shows no such promise."""
    blind = marks_of_probe(plan, sample, np.zeros((len(sample.index), 1), np.float32))
    return 1 if marks.loss >= blind.loss else max(_MISTAKES_OF_LONGER_RUN, marks.loss / blind.loss)


def trained(plans: Plans, plan: Plan, sample: Sample, clock: Clock) -> tuple[Marks, Stopwatch]:
    """Takes the plan's steps on the towers, with one fold of the sample held out."""
    _decode(sample.examples_for(plan))
    dataset = dataclasses.replace(plan.dataset, index=sample.in_two(), pixels=sample.images.for_plan(plan))
    stopwatch = Stopwatch(clock)
    with tempfile.TemporaryDirectory() as scratch:
        plan = with_settings(dataclasses.replace(plan, job_dir=JobDirectory(scratch)), dataset, **_UNWATCHED)
        with contextlib.closing(Trainer(plan, runtime_of(plan, plans.caches))) as trainer:
            try:
                run.take_steps(trainer, None, [stopwatch])
            except Interrupted as interrupt:  # what it saved is about to go
                interrupt.args = ()
                raise
            weights = inference_weights(plan.model, choose_checkpoint(plan.job_dir, LATEST)[1])
            predictor, held_out = trainer.runtime.rough, dataset.subsets[Subset.VALIDATION]
            batches = predictor.in_batches(weights, held_out, predictor.batch_size)
            logits = np.concatenate([outputs[LOGITS] for outputs in batches])
    return Marks.of(plan.model.task, sample, sample.scored_folds[:1], logits), stopwatch
