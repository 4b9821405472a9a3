"""The choice, and then an ordinary run that is kept within the budget."""

import contextlib
import logging
import shlex
from collections.abc import Sequence

from cifar10_estimator.auto.budget import Clock, OtherLength, Pace, Timekeeper
from cifar10_estimator.auto.search import Search, counts_of
from cifar10_estimator.auto.tuning import Tuning, most_steps
from cifar10_estimator.config.choices import AUTO
from cifar10_estimator.config.fields import flag_name
from cifar10_estimator.config.recipes import CHOSEN
from cifar10_estimator.config.schema import Config
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import resuming
from cifar10_estimator.jobs.best import read_best
from cifar10_estimator.towers.devices import choose_devices
from cifar10_estimator.training import run
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.loop import Metrics
from cifar10_estimator.training.plan import Plan, job_of, with_settings
from cifar10_estimator.training.results import Results
from cifar10_estimator.training.trainer import Trainer

logger = logging.getLogger(__name__)

_LEAST_MISTAKES = 3  # with fewer, validation could not tell a gain from luck
_OF_A_PROBE = "model", "image_size", "resize", "freeze", "train_steps", "eval_batch_size", "label_smoothing"


def _with_length(trainer: Trainer, steps: int) -> Trainer:
    plan = with_settings(trainer.plan, train_steps=steps)
    resuming.record(job_of(plan))
    return Trainer(plan, trainer.runtime)


def _tune(trainer: Trainer, results: Results, pace: Pace, clock: Clock, callbacks: Sequence[Callback]) -> Plan:
    """Returns the plan with its final length."""
    job_dir, counts, config = trainer.plan.job_dir, counts_of(trainer.plan), trainer.plan.config
    accuracy = (read_best(job_dir) or {}).get("validation_accuracy")  # which only classes have
    if accuracy and (mistakes := round((1 - accuracy) * counts.validation)) < _LEAST_MISTAKES:
        logger.info(f"The probe gets only {mistakes} wrong, so validation could not show a gain from fine-tuning.")
        return _with_length(trainer, 0).plan
    most = most_steps(counts.train, config.train_batch_size)
    keeper = Timekeeper(
        lambda: clock.left - pace.ending_secs(counts), pace.starting_secs, config.warmup_steps or 0, most
    )
    while job_dir.saved_steps()[-1] < trainer.plan.length.total_steps:
        try:
            run.take_steps(trainer, results, [*callbacks, keeper])
            break
        except OtherLength as other:
            trainer = _with_length(trainer, other.steps)
            length = trainer.plan.length
            if keeper.was_cut_short:
                logger.warning("the machine slowed down, so the run ends here. A repeat of it will differ a little.")
            else:
                logger.info(f"At this speed the run gets {length.total_steps:,} steps ({length.epochs:.1f} epochs).")
    return trainer.plan


def _as_flags(config: Config) -> str:
    assert config.pretrained
    names = "recipe", *(_OF_A_PROBE if config.train_steps == 0 else CHOSEN), "seed"
    settings = {name: getattr(config, name) for name in names}
    settings["model"] = config.model if config.warm_start_from != config.pretrained.weights else config.warm_start_from
    return shlex.join(
        f"{flag_name(name)}={value}"
        for name, value in settings.items()
        if value not in (None, AUTO) or name == "recipe"
    )


def train(config: Config, started: float, callbacks: Sequence[Callback] = ()) -> Metrics:
    """As `training.run.train`. The budget counts from `started`, by time.monotonic."""
    clock, pinned = Clock(started, config.time_budget_minutes or 0), config.pinned
    with run.job_dir_of(config) as job_dir:
        job_dir.refuse_anothers()
        if job_dir.saved_steps():
            raise UserError(f"{job_dir} holds a job of another recipe; choose a new --job-dir.")
        with run.guarded(job_dir):
            search = Search(job_dir.with_seed(config), choose_devices(config), job_dir, clock)
            with contextlib.closing(search):
                best = search.best()
                plan = Tuning(search, best, pinned, clock).plan()
        with contextlib.closing(Trainer(plan)) as trainer, job_dir.in_use(), run.guarded(job_dir):
            results = Results(trainer)
            if run.begin(trainer, results):
                if "train_steps" in pinned:
                    run.take_steps(trainer, results, callbacks)
                else:
                    plan = _tune(trainer, results, best.pace, clock, callbacks)
            logger.info(f"To repeat this choice: {_as_flags(plan.config)}")
            return results.finish()
