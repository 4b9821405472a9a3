"""What to do with the time that a probe leaves: nothing, the last blocks, or all of them."""

import contextlib
import functools
import logging
import math
import tempfile
from typing import Any

from cifar10_estimator.auto.backbones import all_but_last_third
from cifar10_estimator.auto.budget import ALL_BLOCKS, LAST_BLOCKS, LEAST_EPOCHS, Clock
from cifar10_estimator.auto.samples import summary_of
from cifar10_estimator.auto.search import PROBE_ALONE, Search, Trial, counts_of
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.errors import Interrupted
from cifar10_estimator.jobs.best import LATEST, choose_checkpoint
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.training import run
from cifar10_estimator.training.plan import Plan, with_settings
from cifar10_estimator.training.trainer import Trainer

logger = logging.getLogger(__name__)

_TRIAL_EPOCHS, _LEAST_EPOCHS_OF_ALL = 3, 5  # in fewer, the last blocks alone do better
_ENOUGH_EPOCHS, _ENOUGH_STEPS, _MOST_EPOCHS = 12, 600, 40
_WARMUP_SHARE, _LEAST_WARMUP = 0.2, 3
_CPU_BATCH = 16
_LAST_BLOCKS_RATE = 2  # times the model's own


def most_steps(examples: int, batch_size: int) -> int:
    """More would only overfit."""
    epoch = examples / batch_size
    return math.ceil(min(max(_ENOUGH_EPOCHS * epoch, _ENOUGH_STEPS), _MOST_EPOCHS * epoch))


class Tuning:
    def __init__(self, search: Search, best: Trial, pinned: tuple[str, ...], clock: Clock) -> None:
        self._search, self._best, self._pinned, self._clock = search, best, pinned, clock
        self._counts = counts_of(best.plan)

    @functools.cached_property
    def _mirrors(self) -> bool | None:
        return self._best.plan.config.mirror if "mirror" in self._pinned else self._search.mirrors(self._best)

    def _settings(self, freeze: str, epochs: float) -> dict[str, Any]:
        plan, examples, towers = self._best.plan, self._counts.train, len(self._best.plan.devices.towers)
        batch = max(_CPU_BATCH, towers)
        if "train_batch_size" in self._pinned:
            batch = plan.config.train_batch_size
        elif plan.devices.on_gpus:  # they want large batches, but a small set needs enough steps
            batch = max(batch, min(32 * towers, examples // 256 * 8))
        steps = min(most_steps(examples, batch), math.ceil(epochs * examples / batch))
        steps = plan.length.total_steps if "train_steps" in self._pinned else steps
        rate = plan.config.learning_rate * (batch / _CPU_BATCH) ** 0.5 * (_LAST_BLOCKS_RATE if freeze else 1)
        return {
            "freeze": freeze,
            "mirror": self._mirrors,
            "train_batch_size": batch,
            "train_steps": steps,
            "warmup_steps": max(_LEAST_WARMUP, round(_WARMUP_SHARE * steps)),
            "learning_rate": float(f"{rate:.2g}"),
            "label_smoothing": 0.1,  # without it, the probe's head leaves hardly any loss to learn from
        }

    def _loss_after_trial(self, freeze: str, said: str) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            plan = self._search.plan(self._best.option, self._settings(freeze, _TRIAL_EPOCHS), JobDirectory(scratch))
            trainer = Trainer(with_settings(plan, callbacks=(), save_summary_steps=0, profile_steps=""))
            try:
                run.take_steps(trainer, None)
            except Interrupted as interrupt:  # what it saved is about to go
                interrupt.args = ()
                raise
            weights = inference_weights(plan.model, choose_checkpoint(plan.job_dir, LATEST)[1])
        with contextlib.closing(trainer):
            metrics = trainer.predictor.evaluate(weights, plan.unseen[Subset.VALIDATION].examples).metrics()
        logger.info(f"  After {_TRIAL_EPOCHS} epochs of {said}, it gets {summary_of(plan, metrics, '.4f')}.")
        return metrics["loss"]

    def plan(self) -> Plan:
        (option, _, pace, *_), counts, clock = self._best, self._counts, self._clock
        freeze, blocks = all_but_last_third(self._best.plan.model)
        said, cost = f"the last {blocks} blocks" if blocks > 1 else "the last block", LAST_BLOCKS
        each_trial = pace.starting_secs + pace.ending_secs(counts._replace(test=0, kept=0))
        trials = _TRIAL_EPOCHS * (LAST_BLOCKS + ALL_BLOCKS) * counts.train * pace.image + 2 * each_trial
        is_open = not {"freeze", "train_steps"} & {*self._pinned}
        has_time = pace.epochs_within(clock.left - trials, counts, ALL_BLOCKS) >= _LEAST_EPOCHS_OF_ALL
        if is_open and has_time and self._loss_after_trial(freeze, said) > self._loss_after_trial("", "all blocks"):
            freeze, said, cost = "", "all blocks", ALL_BLOCKS
        if "freeze" in self._pinned:
            said, cost = "what --freeze leaves", ALL_BLOCKS
        epochs = pace.epochs_within(clock.left, counts, cost)
        tunes = self._best.plan.length.total_steps if "train_steps" in self._pinned else epochs >= LEAST_EPOCHS
        settings = self._settings(freeze, epochs) if tunes else PROBE_ALONE
        logger.info(f"Chose {option}: a probe{f', and then fine-tuning of {said}' if tunes else ''}.")
        if (secs := pace.probe_secs(counts)) > clock.left:
            logger.warning(
                f"even this takes about {(clock.elapsed + secs) / 60:.1f} minutes on this machine; raise "
                "--time-budget-minutes for a better model."
            )
        return self._search.plan(option, settings)
