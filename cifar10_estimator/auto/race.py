"""Tries the candidates in turn, for as long as that leaves the leader the time that it needs."""

import functools
import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

from cifar10_estimator.auto import priors, trials, tuning, views
from cifar10_estimator.auto.budget import ALL_BLOCKS, LAST_BLOCKS, Clock, Counts, Pace
from cifar10_estimator.auto.candidates import Candidate, Way
from cifar10_estimator.auto.entries import Entries
from cifar10_estimator.auto.plans import PROBE_ALONE, Plans
from cifar10_estimator.auto.sample import Sample
from cifar10_estimator.auto.trials import Loaded, Trial, marks_of_probe
from cifar10_estimator.training.plan import Plan

logger = logging.getLogger(__name__)

_RACING_SHARE = 0.4  # of the budget. After that, a trial gets only time that the leader has no use for.
_TOLD_APART, _DROPPED = 1, 2  # leads, in standard errors
_TRIAL_EPOCHS = 4
_LEAST_EPOCHS_OF_WHOLE = 4
_FULL_JOB = 3  # times as long as its trial. A shorter one loses more than two small networks usually differ by.
_LEAST_MISTAKES = 3  # with fewer, a gain could not be told from luck
_LEAST_FOR_FLAWLESS = 100  # images
_UNUSED_SHARE = 0.2  # of the budget; if more is left over, the reason is given


def _least_secs(way: Way, pace: Pace, counts: Counts) -> float:
    return pace.probe_secs(counts) if way is Way.PROBE else pace.tuning_secs(counts, _LEAST_EPOCHS_OF_WHOLE)


def _hides_gains(trial: Trial) -> bool:
    """Whether validation would have too few mistakes to show that fine-tuning helps."""
    return trial.marks.error * trial.counts.validation < _LEAST_MISTAKES


class Race:
    def __init__(self, plans: Plans, entries: Entries, clock: Clock, scout: Loaded, sample: Sample) -> None:
        """The `scout` is the quickest backbone. It settles how all others are shown the images."""
        self._plans, self._entries, self._clock, self._scout, self._sample = plans, entries, clock, scout, sample
        self.leader = views.with_best_resize(plans, scout, sample)
        self._probes = [self.leader]  # those that were not dropped
        self._wholes: list[Trial] = []
        self._trial_length = _TRIAL_EPOCHS * len(sample.in_two().rows_of("train"))  # in images, for those
        self.is_taught = False  # whether the winner learns from a teacher
        self._considered = {str(scout.candidate): scout.candidate}
        logger.info(f"  {scout.candidate}: {self.leader.marks.summary}.")

    # Time.

    def _likely_pace(self, candidate: Candidate) -> Pace:
        """From the probe that is most like it."""
        backbone = candidate.backbone
        near = min(self._probes, key=lambda trial: abs(trial.candidate.backbone.parameters - backbone.parameters))
        larger = max(1, backbone.parameters / (near.candidate.backbone.parameters or 1)) ** 0.35
        return near.pace._replace(
            image=near.pace.image * candidate.cost / near.candidate.cost,
            setup=near.pace.setup * larger,
            training=near.pace.int16_gain * (ALL_BLOCKS if candidate.way is Way.WHOLE else LAST_BLOCKS),
        )

    def _epochs_of(self, trial: Trial) -> float:
        """Those that it would be fine-tuned for, if it won now."""
        candidate, plan, pace, counts = trial.candidate, trial.plan, trial.pace, trial.counts
        pinned = self._plans.config.pinned
        if "train_steps" in pinned:
            return plan.length.epochs
        is_judged_by_validation = candidate.way is Way.PROBE and "freeze" not in pinned
        if not self._entries.may_train or (is_judged_by_validation and _hides_gains(trial)):
            return 0
        epochs = min(pace.epochs_within(self._clock.left, counts), tuning.most_epochs(plan, pinned, counts.train))
        least = tuning.least_epochs(plan, pinned, counts.train) if is_judged_by_validation else 1
        return epochs if epochs >= least else 0

    def _wanted_secs(self, trial: Trial) -> float:
        """All that its job could use of the time that is left."""
        epochs = self._epochs_of(trial)
        return trial.pace.tuning_secs(trial.counts, epochs) if epochs else trial.pace.probe_secs(trial.counts)

    def _overrun(self, trial: Trial) -> float:
        return max(0, trial.pace.probe_secs(trial.counts) - self._clock.left)

    @property
    def _is_unopposed(self) -> bool:
        """Whether only the scout has run, and training has not clearly improved on its probe."""
        backbones = {each.backbone for each in self._considered.values()}
        return len(backbones) == 1 and self.leader.marks.lead_over(self._probes[0].marks) < _TOLD_APART

    def _leaders_secs(self, candidate: Candidate) -> float:
        """What that candidate's trial has to leave to the leader."""
        clock, leader, scout = self._clock, self.leader, self._probes[0]
        if "train_steps" in self._plans.config.pinned:
            return self._wanted_secs(leader)
        if self._is_unopposed and candidate.backbone != scout.candidate.backbone:
            return scout.pace.probe_secs(scout.counts)  # the scout was taken for its speed alone
        is_long_shot = math.isinf(candidate.regret) and math.isfinite(leader.candidate.regret)  # by the suite
        if is_long_shot or clock.elapsed > _RACING_SHARE * clock.secs:
            return self._wanted_secs(leader)
        return _least_secs(leader.candidate.way, leader.pace, leader.counts)

    def _has_time_for(self, candidate: Candidate) -> bool:
        clock, leader, probed = self._clock, self.leader, self._probe_of(candidate)
        pace, size = self._likely_pace(candidate), len(self._sample.index)
        is_decoded = any(each.candidate.size == candidate.size for each in self._probes)
        trial_secs = 0 if probed else 2 * pace.setup + size * (pace.image if is_decoded else pace.new_image)
        counts = probed.counts if probed else leader.counts._replace(cached=size)
        job_secs = _least_secs(candidate.way, pace, counts)
        if candidate.way is Way.WHOLE:
            trial_secs += pace.starting_secs + self._trial_length * pace.image * pace.training + 2 * pace.setup
            if self._wholes:  # the first shows whether training helps, and the others only which network is best
                job_secs = max(job_secs, pace.tuning_secs(counts, _FULL_JOB * self._trial_length / counts.train))
        own_secs = trial_secs + job_secs
        if overrun := self._overrun(leader):
            return own_secs < clock.left + overrun
        return max(own_secs, trial_secs + self._leaders_secs(candidate)) < clock.left

    # Trials.

    def _probe_of(self, candidate: Candidate) -> Trial | None:
        own = candidate.backbone, candidate.size
        return next((each for each in self._probes if (each.candidate.backbone, each.candidate.size) == own), None)

    def _is_clearly_behind(self, loaded: Loaded) -> bool:
        """On half of the sample, against the leader's backbone."""
        early, leader = self._sample.early, self.leader
        if not early.can_be_scored or self._overrun(leader):
            return False
        marks = loaded.trial(early).marks
        if marks_of_probe(leader.plan, early, leader.features[self._sample.is_early]).lead_over(marks) < _DROPPED:
            return False
        logger.info(f"  {loaded.candidate}: {marks.summary}, which is clearly behind.")
        return True

    def _probed(self, candidate: Candidate) -> Trial | None:
        if not (loaded := self._entries.load(candidate, self._clock)):
            return None
        with loaded:
            if candidate.way is Way.PROBE and self._is_clearly_behind(loaded):
                return None
            self._probes.append(trial := loaded.trial(self._sample))
        return trial

    @functools.cached_property
    def _mirrors_and_turns(self) -> dict[str, Any]:
        return views.mirrors_and_turns(self._plans, self._scout, self._sample)

    def _tuning(self, trial: Trial, freeze: str, epochs: float) -> dict[str, Any]:
        own = tuning.settings_for(trial.plan, self._plans.config.pinned, freeze, trial.counts.train, epochs)
        return own | self._mirrors_and_turns

    def _trained_whole(self, candidate: Candidate, probed: Trial) -> Trial:
        """Briefly, on the sample."""
        plan = self._plans.of(candidate, self._tuning(probed, "", self._trial_length / probed.counts.train))
        marks, timed = trials.trained(self._plans, plan, self._sample, self._clock)
        training = timed.times.secs_of_a_step / plan.config.train_batch_size / probed.pace.image
        training = training or self._likely_pace(candidate).training  # a trial of one step has timed none
        pace = probed.pace._replace(training=training, starting=timed.starting_secs / probed.pace.setup)
        discount = trials.discount_of(marks, probed.plan, self._sample)
        return probed._replace(candidate=candidate, pace=pace, marks=marks, discount=discount)

    def _beats_leader(self, trial: Trial) -> bool:
        if self._overrun(trial) != self._overrun(self.leader):
            return self._overrun(trial) < self._overrun(self.leader)
        return trial.lead_over(self.leader) + priors.head_start(trial.candidate, self.leader.candidate) > 0

    def _try(self, candidate: Candidate) -> None:
        self._considered[str(candidate)] = candidate
        if not (trial := self._probe_of(candidate) or self._probed(candidate)):
            return
        if candidate.way is Way.WHOLE:
            trial = self._trained_whole(candidate, trial)
            self._wholes.append(trial)
        trial = trial._replace(candidate=candidate)
        logger.info(f"  {candidate}: {trial.marks.summary}.")
        if self._beats_leader(trial):
            self.leader = trial

    @property
    def _is_flawless(self) -> bool:
        marks = self.leader.marks
        return marks.error == 0 and marks.images >= _LEAST_FOR_FLAWLESS and not self._overrun(self.leader)

    @property
    def _has_training_lost(self) -> bool:
        """Whether networks were trained whole, and all are clearly behind. With a teacher they will do better."""
        leads = [self.leader.lead_over(each) for each in self._wholes]
        return min(leads, default=0) >= _DROPPED and not self._plans.of_teaching["teacher"]

    def _listed(self) -> Iterator[Candidate]:
        for candidate in self._entries.in_order:
            if candidate.way is Way.WHOLE and self._has_training_lost:
                continue
            yield self._entries.sized_for(self._clock, candidate, self._likely_pace(candidate), self.leader.counts)

    def _try_each(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            is_open = not self._is_flawless and str(candidate) not in self._considered
            if is_open and self._has_time_for(candidate):
                self._try(candidate)

    def run(self) -> None:
        self._try_each(self._listed())
        extended = None
        while extended is not self.leader:
            extended = self.leader
            self._try_each(self._entries.beyond(extended.candidate))

    # The winner.

    def choose_student(self, images: int) -> None:
        """For lessons on so many images: the best network that was trained whole, even if a probe leads."""
        if self._wholes and self.leader.candidate.way is not Way.WHOLE:
            self.leader, *others = self._wholes
            for trial in others:
                if self._beats_leader(trial):
                    self.leader = trial
        candidate = self.leader.candidate
        if "freeze" not in self._plans.config.pinned:
            candidate = candidate._replace(way=Way.WHOLE)
        pace = self.leader.pace if self._wholes else self._likely_pace(candidate)
        counts = self.leader.counts._replace(train=images)
        self.leader, self.is_taught = self.leader._replace(candidate=candidate, pace=pace, counts=counts), True

    def _why_time_is_left(self) -> str:
        if self._is_flawless:
            return "it made no mistake in its trial"
        if self._epochs_of(self.leader):
            return "more steps would only overfit, and no further candidate fits"
        if not self._entries.may_train:
            return "no further probe fits"
        if _hides_gains(self.leader):
            return "validation has too few mistakes to show a gain from fine-tuning, and no further candidate fits"
        return "neither fine-tuning nor a further candidate fits"

    def winners_plan(self) -> Plan:
        if not (epochs := self._epochs_of(self.leader)):  # a network to be trained whole may have run out of time
            self.leader = self.leader._replace(candidate=self.leader.candidate._replace(way=Way.PROBE))
        leader, clock = self.leader, self._clock
        settings, then = PROBE_ALONE, ""
        if epochs:
            is_whole = leader.candidate.way is Way.WHOLE
            settings = self._tuning(leader, "" if is_whole else tuning.all_but_last_third(leader.plan.model), epochs)
            then = "" if is_whole else " and then fine-tuned"
        elif self.is_taught:
            logger.warning("no time is left to learn from the teacher; raise --time-budget-minutes.")
            self.is_taught = False
        logger.info(f"Chose {leader.candidate}{then}{', with the teacher' if self.is_taught else ''}.")
        ends_at = clock.elapsed + self._wanted_secs(leader)
        if self._overrun(leader):
            logger.warning(
                f"even this takes about {ends_at / 60:.1f} minutes on this machine; raise --time-budget-minutes for a "
                "better model."
            )
        elif ends_at < (1 - _UNUSED_SHARE) * clock.secs and "train_steps" not in self._plans.config.pinned:
            logger.info(f"It will end early, as {self._why_time_is_left()}.")
        return self._plans.of(leader.candidate, settings | self._plans.of_teaching if self.is_taught else settings)
