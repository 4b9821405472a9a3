"""The choice, and then an ordinary run that is kept within the budget."""

import contextlib
import logging
import shlex
import time
from collections.abc import Sequence

from cifar10_estimator.auto import teachers
from cifar10_estimator.auto.budget import Clock, Counts, OtherLength, Pace, Timekeeper
from cifar10_estimator.auto.default import with_auto_for_photos
from cifar10_estimator.auto.entries import Entries
from cifar10_estimator.auto.plans import Plans
from cifar10_estimator.auto.race import Race
from cifar10_estimator.auto.sample import sample_of
from cifar10_estimator.auto.teachers import Teaching
from cifar10_estimator.auto.trials import Loaded, Trial
from cifar10_estimator.auto.tuning import most_steps
from cifar10_estimator.config.choices import AUTO
from cifar10_estimator.config.fields import flag_name
from cifar10_estimator.config.recipes import CHOSEN
from cifar10_estimator.config.schema import Config
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import resuming
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.jobs.refit import write_refit
from cifar10_estimator.training import run
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.loop import Metrics
from cifar10_estimator.training.plan import Plan, job_of, with_settings
from cifar10_estimator.training.results import Results
from cifar10_estimator.training.teaching import with_lessons
from cifar10_estimator.training.trainer import Trainer, runtime_of

logger = logging.getLogger(__name__)

_USUAL_MINUTES, _USUAL_PROBES = 10, 3  # without a budget: the longer of these
_GROUPING_SHARE = 0.25  # of the budget
_OF_A_PROBE = "model", "image_size", "resize", "freeze", "train_steps", "eval_batch_size", "rich_features"


def _scout(plans: Plans, entries: Entries, clock: Clock) -> Loaded:
    """The quickest backbone. Its speed settles the budget, if none was given."""
    scout = entries.load_quickest(clock)
    pace, counts = scout.pace, Counts.of(scout.plan)
    if not plans.config.time_budget_minutes:
        usual = pace._replace(image=pace.image / scout.candidate.backbone.cost)
        clock.secs = max(60 * _USUAL_MINUTES, _USUAL_PROBES * usual.probe_secs(counts))
    logger.info(f"The budget is {clock.secs / 60:.3g} minutes, for {counts.total:,} images.")
    if (sized := entries.sized_for(clock, scout.candidate, pace, counts)) == scout.candidate:
        return scout
    with scout:
        return Loaded(plans, sized, clock)


def _find_teacher(plans: Plans, job_dir: JobDirectory) -> None:
    """It is a job of its own, which a run that is stopped goes on with."""
    logger.info("There are photos with no label, so a larger model is trained first, to label them.")
    folder, minutes = str(job_dir / teachers.FOLDER), plans.config.time_budget_minutes or _USUAL_MINUTES
    train(teachers.config_of_search(plans.config, folder, minutes), time.monotonic())
    plans.of_teaching["teacher"] = folder
    logger.info(f"That was the teacher. Now for a model of at most {plans.config.max_model_mb:g} MB.")


def _choose(plans: Plans, clock: Clock, job_dir: JobDirectory) -> tuple[Plan, Trial]:
    """The job's plan, and the trial that won."""
    if finds_teacher := teachers.is_worth_a_search(plans):
        Entries(plans)  # which refuses a limit that no model meets
        _find_teacher(plans, job_dir)
    entries, teaching = Entries(plans), None
    with _scout(plans, entries, clock) as scout:
        counts = scout.counts()
        can_embed = scout.pace.new_image * (counts.total - counts.cached) < _GROUPING_SHARE * clock.secs
        scout.take(plans.grouped(scout.plan, scout.embed if can_embed else None))
        entries.keep_to_probes_for_alarms(scout.plan)
        sample = sample_of(scout.plan)
        if plans.of_teaching["teacher"]:
            teaching = Teaching.of(plans, scout.plan, sample, was_found=finds_teacher)
        race = Race(plans, entries, clock, scout, sample)
        race.run()
        if teaching and teaching.pays(race.leader):
            race.choose_student(len(teaching.lessons))
        plan = race.winners_plan()
    sample.images.close()
    if teaching and race.is_taught:
        plan = with_lessons(plan, teaching.photos, teaching.lessons)
    return plan, race.leader


def _keep_folds(probe: Plan, plans: Plans) -> None:
    """A job that does not begin with a probe still lists its likely wrong labels by one."""
    with contextlib.closing(Trainer(probe, runtime_of(probe, plans.caches))) as trainer:
        if refit := trainer.refit():
            write_refit(probe.job_dir, refit)


def _with_length(trainer: Trainer, steps: int) -> Trainer:
    plan = with_settings(trainer.plan, train_steps=steps)
    resuming.record(job_of(plan))
    return Trainer(plan, trainer.runtime, trainer.inputs.with_length_of(plan))


def _tune(trainer: Trainer, results: Results, pace: Pace, clock: Clock, callbacks: Sequence[Callback]) -> Plan:
    """Returns the plan with its final length."""
    job_dir, counts, config = trainer.plan.job_dir, Counts.of(trainer.plan), trainer.plan.config
    most = most_steps(counts.train, config.train_batch_size)
    keeper = Timekeeper(
        lambda: clock.left - pace.ending_secs(counts), pace.starting_secs, config.warmup_steps or 0, most
    )
    trainer.inputs.decode_photos()
    while max(job_dir.saved_steps(), default=0) < trainer.plan.length.total_steps:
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
    settings["teacher"] = config.teacher or None
    settings["model"] = config.model if config.warm_start_from != config.pretrained.weights else config.warm_start_from
    return shlex.join(
        f"{flag_name(name)}={value}"
        for name, value in settings.items()
        if value not in (None, AUTO) or name == "recipe"
    )


def _choose_and_train(config: Config, started: float, callbacks: Sequence[Callback]) -> Metrics:
    clock, pinned = Clock(started, config.time_budget_minutes or 0), config.pinned
    with run.job_dir_of(config) as job_dir:
        job_dir.refuse_anothers()
        if job_dir.saved_steps():
            raise UserError(f"{job_dir} holds a job of another recipe; choose a new --job-dir.")
        with run.guarded(job_dir):
            plans = Plans(job_dir.with_seed(config), job_dir)
            plan, winner = _choose(plans, clock, job_dir)
        trainer = Trainer(plan, runtime_of(plan, plans.caches))
        with contextlib.closing(trainer), job_dir.in_use(), run.guarded(job_dir):
            results = Results(trainer)
            if run.begin(trainer, results):
                if not plan.config.fit_head:
                    _keep_folds(winner.plan, plans)
                if "train_steps" in pinned:
                    run.take_steps(trainer, results, callbacks)
                else:
                    plan = _tune(trainer, results, winner.pace, clock, callbacks)
            logger.info(f"To repeat this choice: {_as_flags(plan.config)}")
            return results.finish()


def train(config: Config, started: float, callbacks: Sequence[Callback] = (), gan: bool | None = None) -> Metrics:
    """As `training.run.train`, once any open choice is made. A budget counts from `started`, by time.monotonic."""
    config = with_auto_for_photos(config)
    return _choose_and_train(config, started, callbacks) if config.pinned else run.train(config, gan, callbacks)
