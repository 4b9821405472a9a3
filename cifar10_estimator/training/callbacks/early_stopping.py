"""--early-stopping-patience. It keeps no state: best.json has all that a resumed run needs to decide alike."""

import logging
from collections.abc import Mapping
from typing import Any

from cifar10_estimator.jobs.best import deciding_score, read_best
from cifar10_estimator.training.contract import Callback, Run
from cifar10_estimator.training.plan import Plan

logger = logging.getLogger(__name__)


def has_stalled(plan: Plan, step: int) -> bool:
    """Ask once this step has been validated."""
    patience, pace = plan.config.early_stopping_patience, plan.length.steps_per_evaluation
    best = read_best(plan.job_dir) if patience else None
    opens = plan.update.variant.settled_step
    if not (patience and pace and best and step < plan.length.total_steps and best["global_step"] >= opens):
        return False
    return step // pace - best["global_step"] // pace >= patience


def stops_early(plan: Plan, step: int) -> bool:
    """The same, and says why."""
    best = read_best(plan.job_dir) if has_stalled(plan, step) else None
    if best and (standing := deciding_score(best, plan.model.task)):
        metric, value = standing
        logger.info(
            f"Stopping early at step {step:,}: the validation {metric.name} has not passed "
            f"{value:{metric.style}} since step {best['global_step']:,}."
        )
    return bool(best)


class EarlyStopping(Callback):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def after_evaluation(self, run: Run, metrics: Mapping[str, Any]) -> None:
        if stops_early(self._plan, run.step):
            run.stop()
