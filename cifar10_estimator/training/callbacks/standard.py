"""The loop of a planned run, with the callbacks that its settings ask for."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cifar10_estimator.compat import tf
from cifar10_estimator.config.schema import Config
from cifar10_estimator.models.contract import Values
from cifar10_estimator.reporting.meters import Meters
from cifar10_estimator.reporting.summaries import Summaries
from cifar10_estimator.training.callbacks.early_stopping import EarlyStopping
from cifar10_estimator.training.callbacks.metrics import TrainingRows
from cifar10_estimator.training.callbacks.pace import SaveAndEvaluate
from cifar10_estimator.training.callbacks.profile import Profile
from cifar10_estimator.training.callbacks.progress import Progress, Totals
from cifar10_estimator.training.callbacks.skips import SkippedSteps
from cifar10_estimator.training.callbacks.tensorboard import InputPicture, Samples, TensorBoard
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.loop import Loop, Saving, Validate
from cifar10_estimator.training.trainer import Trainer


def make_loop(
    trainer: Trainer,
    step: int,
    read: Callable[[], Values],
    validate: Validate,
    others: Sequence[Callback] = (),
    folder: Path | None = None,
    graph: Any = None,
    writes_beside: bool = False,
) -> Loop:
    """`others` hear of a step before it is saved and evaluated. `folder` is the job directory unless it is given.

    `writes_beside` says that no Estimator of the user's reads a checkpoint as soon as it is saved.
    """
    plan, users = trainer.plan, [*trainer.callbacks, *others]
    config = plan.config
    folder = folder or plan.job_dir.path
    meters = Meters(plan.length.examples_per_step)
    callbacks: list[Callback] = [SkippedSteps(meters)] if plan.devices.backend.dtype == tf.float16 else []
    callbacks.append(Progress(meters))
    if config.save_summary_steps:
        summaries = Summaries(folder)
        callbacks.append(TensorBoard(summaries, meters, config.save_summary_steps, dataclasses.asdict(config), graph))
        callbacks.append(InputPicture(summaries, trainer.inputs.batches))
        if plan.model.task.makes_images:
            callbacks.append(Samples(summaries, trainer.runtime.exporter.samples))
    if profiled := config.profile_range():
        callbacks.append(Profile(*profiled))
    callbacks += users
    if plan.strategy.is_chief:
        rows = TrainingRows(folder, plan.model.task, config.save_summary_steps or Config.save_summary_steps)
        callbacks += [
            rows,
            Totals(meters),
            EarlyStopping(plan),
            SaveAndEvaluate(config, plan.length.steps_per_evaluation),
        ]
    # The user's code may look for a validated step's files. On CPUs, the writing would only take the steps' cores.
    is_watched = any(type(each).after_evaluation != Callback.after_evaluation for each in users)
    is_beside_steps = writes_beside and plan.devices.is_replicated and not is_watched
    saving = Saving(plan.job_dir, folder, config.keep_checkpoint_max, plan.strategy.is_chief, is_beside_steps)
    return Loop(callbacks, saving, range(step, plan.length.total_steps), read, validate)
