"""What train_and_evaluate calls to validate. Estimator's own way builds a graph and reads the checkpoint each time."""

import functools
from typing import Any

from cifar10_estimator.compat import Estimator, EvalSpec, Exporter, evaluate_by
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.contract import Values
from cifar10_estimator.towers.live import LivePredictor
from cifar10_estimator.towers.variables import GLOBAL_STEP, Variables
from cifar10_estimator.training.loop import Metrics
from cifar10_estimator.training.results import Live, Results
from cifar10_estimator.training.trainer import Trainer


class Validation(Exporter):
    """It scores the state that was last saved: on the towers' own replicas, if they have any."""

    name = "best"

    def __init__(self, trainer: Trainer, results: Results) -> None:
        self._trainer, self._plan, self._results, self._stored = trainer, trainer.plan, results, Values()
        self._live: LivePredictor | None = None
        self._logits: Live | None = None

    def spec_for(self, estimator: Estimator) -> EvalSpec:
        """The loop decides when to evaluate, so Estimator does not throttle."""
        evaluate_by(estimator, self._checkpoint, lambda: self._results.score(self._stored, self._logits))
        return EvalSpec(dict, None, Subset.VALIDATION.value, exporters=self, throttle_secs=0)

    def _checkpoint(self) -> str:
        """It may not be on the disk yet."""
        return str(checkpoints.prefix(self._plan.job_dir.path, int(self._stored[GLOBAL_STEP])))

    def attach(self, variables: Variables) -> None:
        """Adds its ops to the training graph."""
        plan = self._plan
        if plan.devices.is_replicated:
            to_weights = functools.partial(inference_weights, plan.model)
            count = len(plan.unseen[Subset.VALIDATION].examples)
            self._live = LivePredictor(self._trainer.validator, variables, to_weights, count)

    def offer(self, session: Any, stored: Values) -> None:
        self._stored, self._logits = stored, functools.partial(self._live.logits, session) if self._live else None

    def export(
        self, estimator: Any, export_path: str, checkpoint_path: str, eval_result: Metrics, is_the_final_export: bool
    ) -> None:
        self._results.keep_if_best()
