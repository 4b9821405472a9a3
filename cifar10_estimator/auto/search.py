"""Tries backbones and sizes by probes on a sample, and picks the one that promises most in the time that is left."""

import dataclasses
import logging
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator import hub
from cifar10_estimator.auto.backbones import BACKBONES, USUAL_SIZE, Backbone, Option, int8_megabytes, options_of
from cifar10_estimator.auto.budget import CLOSE_CALLS, IN_FLOAT32, LEAST_EPOCHS, Clock, Counts, Pace
from cifar10_estimator.auto.samples import mirroring_helps, sample_of, summary_of
from cifar10_estimator.config.building import with_choices
from cifar10_estimator.config.choices import AUTO, Resize, Subset
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.index import Index
from cifar10_estimator.data.opening import dataset_of, read_source
from cifar10_estimator.data.sizes import kept_by_crops, spec_for
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs.directory import JobDirectory, parent_of
from cifar10_estimator.probing.neighbours import VALIDATED, images_to_keep
from cifar10_estimator.probing.probe import Probe
from cifar10_estimator.towers.devices import Devices
from cifar10_estimator.trained.runtime import Runtime
from cifar10_estimator.training.grouping import with_groups
from cifar10_estimator.training.plan import Plan, make_plan, with_settings
from cifar10_estimator.training.state import first_weights
from cifar10_estimator.training.trainer import runtime_of

logger = logging.getLogger(__name__)

_MOST_TRIALS, _SEARCH_SHARE, _TRIAL_SHARE = 4, 0.25, 0.035  # the shares are of the budget
_GROUPING_SHARE = 0.25
_LEAST_SAMPLE, _MOST_SAMPLE = 64, 4096
# Each is tried where a crop keeps less than this share of the images, and is taken if it gives a clearly lower loss.
_OTHER_RESIZES, _CLEARLY_LESS = {Resize.SQUASH: 0.8, Resize.PAD: 0.6}, 0.95
_USUAL_MINUTES, _USUAL_PROBES = 10, 3  # without a budget: the longer of these
# A trial's loss may be this share of what the other trials let us expect.
_SURPRISE = 0.9
PROBE_ALONE: dict[str, Any] = {"train_steps": 0, "freeze": "backbone"}


def _too_large(model: str, megabytes: float) -> hub.Unavailable:
    return hub.Unavailable(
        f"{model} takes {megabytes:.1f} MB in int8", "raise --max-model-mb, or give a smaller --model"
    )


class Trial(NamedTuple):
    option: Option
    plan: Plan
    pace: Pace
    loss: float = 1  # on the sample's validation images
    error: float = 1


def counts_of(plan: Plan) -> Counts:
    train = len(plan.dataset.subsets[plan.config.train_subset])
    validation, test = (len(plan.unseen[name].examples) for name in (Subset.VALIDATION, Subset.EVAL))
    kept = min(train, images_to_keep(plan.model.task.outputs)) + min(validation, VALIDATED)
    return Counts(
        train, validation, test, kept if plan.config.calibrate else 0, (train + validation) * plan.model.task.outputs
    )


class Search:
    def __init__(self, config: Config, devices: Devices, job_dir: JobDirectory, clock: Clock) -> None:
        self._config, self._devices, self._job_dir, self._clock = config, devices, job_dir, clock
        self._source = None if config.synthetic else read_source(config)
        self._trials: list[Trial] = []
        self._fixed: dict[str, Any] = {"eval_batch_size": 64 * len(devices.towers) if devices.on_gpus else 16}
        are_tiny = bool(self._source and spec_for(self._source, config).shape[0] < USUAL_SIZE)
        self._untried = [one for each in self._backbones() for one in options_of(each, config.image_size, are_tiny)]
        self._announced: set[Backbone] = set()
        self._sample_size = 0
        self._index: Index | None = None  # once its groups are found
        self._open: dict[Option, tuple[Runtime, Probe]] = {}  # of the best trial so far, and of the one under way

    def _backbones(self) -> list[Backbone]:
        config = self._config
        if config.warm_start_from and not config.pretrained:
            parent = parent_of(config.warm_start_from)
            if not (parent and (config := parent.settings()[0]).pretrained):
                raise UserError(
                    f"--recipe=auto goes on only from a job of a Hub model, and {self._config.warm_start_from} is "
                    "none; drop --warm-start-from, or use --recipe=finetune."
                )
            self._fixed["pretrained"] = config.pretrained
        if config.pretrained:
            return [Backbone(config.model, patch=config.pretrained.layout.get("patch", 16))]
        if small := [each for each in BACKBONES if each.parameters < (config.max_model_mb or np.inf)]:
            return small
        raise _too_large(BACKBONES[-1].model, 1.15 * BACKBONES[-1].parameters)

    def plan(self, option: Option, choices: dict[str, Any], job_dir: JobDirectory | None = None) -> Plan:
        own = {"model": option.backbone.model, "image_size": option.size}
        config = with_choices(self._config, self._fixed | own | choices)
        self._fixed["pretrained"] = config.pretrained  # so that the Hub is not asked again for the same model
        dataset = dataset_of(self._source, config).drawn(self._index) if self._source else None
        return make_plan(config, self._devices, dataset=dataset, job_dir=job_dir or self._job_dir)

    def _probe(self, option: Option, plan: Plan) -> Probe:
        if option not in self._open:
            runtime = runtime_of(plan)
            self._open[option] = runtime, runtime.probe(first_weights(plan, quietly=True))
        return self._open[option][1]

    def close(self, but_for: Option | None = None) -> None:
        """Frees the trials' sessions."""
        for option in set(self._open) - {but_for}:
            runtime, _ = self._open.pop(option)
            runtime.close()

    def _prepared(self, option: Option) -> tuple[Trial, Probe]:
        """With the pace of one batch."""
        backbone, began = option.backbone, self._clock.elapsed
        if backbone.parameters and backbone not in self._announced:
            logger.info(f"Trying {backbone.model}, which is downloaded once ({4 * backbone.parameters:.0f} MB).")
            self._announced.add(backbone)
        plan = self.plan(option, PROBE_ALONE)
        if (megabytes := int8_megabytes(plan.model)) > (self._config.max_model_mb or np.inf):
            raise _too_large(backbone.model, megabytes)
        probe, train = self._probe(option, plan), plan.dataset.subsets[Subset.TRAIN]
        probe.features.time(batch := train.select(train.spread(plan.config.eval_batch_size)))
        setup = self._clock.elapsed - began
        image = self._pace(option).image if self._trials else probe.features.time(batch)
        scoring = IN_FLOAT32 if probe.is_rough and not plan.model.task.close_calls else CLOSE_CALLS
        return Trial(option, plan, Pace(image, setup, scoring)), probe

    def _scored(self, trial: Trial, probe: Probe) -> Trial:
        train, validation = sample_of(trial.plan, self._sample_size)
        image = probe.features.time(train, validation)
        head, resize = probe.fit(train, validation), trial.plan.dataset.spec.resize
        how = "" if resize == Resize.CROP else f" by {resize}"
        logger.info(
            f"  At {trial.option.size} pixels{how}, "
            f"{trial.option.backbone.model.rpartition('/')[2]} takes {1 / image:,.0f} images/s. Fitted to "
            f"{len(train):,}, it gets {summary_of(trial.plan, head.metrics, '.2f')}."
        )
        pace = trial.pace._replace(image=image)
        return trial._replace(pace=pace, loss=head.metrics["loss"], error=head.error)

    def _with_best_resize(self, cropped: Trial, probe: Probe) -> Trial:
        """It holds for all later trials."""
        best, plan = cropped, cropped.plan
        if plan.config.resize != AUTO or not self._source:
            return best
        for resize, least_kept in _OTHER_RESIZES.items():
            if kept_by_crops(self._source, plan.dataset.spec.shape).mean() < least_kept:
                config = dataclasses.replace(plan.config, resize=resize.value)
                dataset = dataset_of(self._source, config).drawn(plan.dataset.index)
                other = cropped._replace(plan=with_settings(plan, dataset, resize=config.resize))
                other = self._scored(other, probe.on(dataset.spec))
                best = other if other.loss < min(best.loss, _CLEARLY_LESS * cropped.loss) else best
                self._fixed["resize"] = best.plan.dataset.spec.resize
        return best

    def mirrors(self, trial: Trial) -> bool:
        plan, probe = trial.plan, self._probe(trial.option, trial.plan)
        helps = mirroring_helps(plan, probe.on(plan.dataset.spec), *sample_of(plan, self._sample_size))
        self.close()
        return helps

    def _pace(self, option: Option) -> Pace:
        """From the trial that was most like it."""
        near = min(self._trials, key=lambda trial: abs(np.log(trial.option.cost / option.cost)))
        larger = max(1, option.backbone.parameters / (near.option.backbone.parameters or 1)) ** 0.5
        return near.pace._replace(
            image=near.pace.image * option.cost / near.option.cost, setup=near.pace.setup * larger
        )

    def _promise(self, trial: Trial, secs: float) -> tuple[float, float]:
        """Less is better: by how much it would overrun, and then the loss that it may end with."""
        counts, pace = counts_of(trial.plan), trial.pace
        epochs = pace.epochs_within(secs, counts)
        # Fine-tuning gains less in few epochs, and where there are few mistakes to mend.
        share = min(1, epochs / 3) * min(1, trial.error / 0.15) if epochs >= LEAST_EPOCHS else 0
        gain = share * trial.option.backbone.training.gain
        # A sample is noisy, so what is known beforehand still counts.
        return max(0, pace.probe_secs(counts) - secs), trial.loss * trial.option.backbone.loss**0.5 * (1 - gain)

    def _best(self) -> Trial:
        return min(self._trials, key=lambda trial: self._promise(trial, self._clock.left))

    def _trial_secs(self, option: Option) -> float:
        pace = self._pace(option)
        return pace.setup + pace.image * self._sample_size

    def _hoped_for(self, option: Option) -> tuple[float, float]:
        """Its promise, should its trial go well."""
        own = [trial for trial in self._trials if trial.option.backbone == option.backbone]
        kin = [trial for trial in self._trials if trial.option.backbone.training == option.backbone.training]
        like = min(own or kin or self._trials, key=lambda trial: trial.loss / trial.option.loss)
        loss = like.loss * option.loss / like.option.loss * _SURPRISE
        hoped = like._replace(option=option, pace=self._pace(option), loss=loss)
        return self._promise(hoped, self._clock.left - self._trial_secs(option))

    def _next(self, search_secs: float) -> Option | None:
        """`search_secs` are left for trials. One that is needed to keep the budget is made even so."""
        if not self._trials:
            return next(iter(self._untried), None)
        best, tried = self._promise(self._best(), self._clock.left), self._trials[0].option.backbone
        options = [each for each in self._untried if best[0] or self._trial_secs(each) < search_secs]
        seconds = [each for each in options if each.backbone != tried and each.size <= USUAL_SIZE]
        if len(self._trials) == 1 and seconds:
            second = min((each for each in seconds if each.backbone == seconds[0].backbone), key=self._hoped_for)
            if not self._hoped_for(second)[0]:
                return second
        option = min(options, key=self._hoped_for, default=None)
        return option if option and self._hoped_for(option) < best and len(self._trials) < _MOST_TRIALS else None

    def _begin(self, first: Trial) -> None:
        """Settles the budget and the sample, by the machine's speed."""
        clock, counts = self._clock, counts_of(first.plan)
        if not self._config.time_budget_minutes:
            clock.secs = max(60 * _USUAL_MINUTES, _USUAL_PROBES * first.pace.probe_secs(counts))
        self._sample_size = int(np.clip(_TRIAL_SHARE * clock.secs / first.pace.image, _LEAST_SAMPLE, _MOST_SAMPLE))
        images = counts.train + counts.validation + counts.test
        logger.info(f"The budget is {clock.secs / 60:.3g} minutes, for {images:,} images.")

    def _with_groups(self, first: Trial, probe: Probe) -> Trial:
        """They hold for all later trials."""
        can_embed = first.pace.image * len(first.plan.dataset.index) < _GROUPING_SHARE * self._clock.secs
        plan = with_groups(first.plan, probe.features if can_embed else None)
        self._index = plan.dataset.index
        return first._replace(plan=plan)

    def best(self) -> Trial:
        clock, began, fault = self._clock, self._clock.elapsed, None
        while option := self._next(_SEARCH_SHARE * clock.secs - (clock.elapsed - began)):
            self._untried.remove(option)
            try:
                trial, probe = self._prepared(option)
            except hub.Unavailable as error:
                self._untried, fault = [each for each in self._untried if each.backbone != option.backbone], error
                if self._untried or self._trials:
                    logger.warning(f"passing it over: {error.reason}.")
                continue
            if not self._trials:
                self._begin(trial)
                grouping_began = clock.elapsed
                trial = self._with_groups(trial, probe)
                began += clock.elapsed - grouping_began
            scored = self._scored(trial, probe)
            scored = scored if self._trials else self._with_best_resize(scored, probe)
            self._trials.append(scored)
            self.close(but_for=self._best().option)
        if fault and not self._trials:
            raise fault
        return self._best()
