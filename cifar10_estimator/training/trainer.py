"""What a plan needs while it runs: its inputs, its sessions and the user's callbacks."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from cifar10_estimator.config import references
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs.refit import Refit
from cifar10_estimator.models.contract import Values
from cifar10_estimator.probing.features import Caches
from cifar10_estimator.probing.head import Head
from cifar10_estimator.probing.probe import Probe
from cifar10_estimator.towers.inference import Predictor
from cifar10_estimator.towers.variables import GLOBAL_STEP
from cifar10_estimator.trained.model import OwnImages, TrainedModel
from cifar10_estimator.trained.runtime import Runtime
from cifar10_estimator.training import state
from cifar10_estimator.training.contract import Callback
from cifar10_estimator.training.plan import Plan
from cifar10_estimator.training.refitting import folds_to_choose_by, refit
from cifar10_estimator.training.step.inputs import Inputs

_LEAST_GPU_PIXELS = 2**17


def checked_callbacks(callbacks: Sequence[Callback]) -> list[Callback]:
    for callback in callbacks:
        if Callback not in type(callback).__mro__:
            raise UserError(f"{callback!r} is not a callback; pass an instance of a subclass of Callback.")
    return list(callbacks)


def _eval_batch_size(plan: Plan) -> int:
    """On a few small images, a GPU takes longer to start than to work. Those get up to a training step's size."""
    if not plan.devices.on_gpus:
        return plan.config.eval_batch_size
    worth_a_start = len(plan.devices.towers) * _LEAST_GPU_PIXELS // math.prod(plan.dataset.spec.shape[:2])
    in_training = plan.split.shard.size // plan.config.accumulate_steps
    return max(plan.config.eval_batch_size, min(worth_a_start, in_training))


def runtime_of(plan: Plan, caches: Caches | None = None) -> Runtime:
    return Runtime(plan.model, plan.devices.local(), plan.config, plan.dataset.spec, _eval_batch_size(plan), caches)


class Trainer:
    def __init__(self, plan: Plan, runtime: Runtime | None = None, inputs: Inputs | None = None) -> None:
        """A fault in the callbacks or in --resume-from is raised here, before the job directory is touched."""
        self.plan, self.inputs, self.runtime = plan, inputs or Inputs(plan), runtime or runtime_of(plan)
        self.callbacks: list[Callback] = []  # in a cluster they are the chief's alone
        if plan.strategy.is_chief:
            named = [references.instance(name, "--callbacks", Callback) for name in plan.config.callbacks]
            self.callbacks = checked_callbacks(named)
            if plan.config.resume_from and not plan.history.step:
                state.resumed_state(plan)

    @property
    def predictor(self) -> Predictor:
        """Most of a probe's time is inference, so it takes the quick way. So does a run that has a time budget."""
        config = self.plan.config
        return self.runtime.quick if config.fit_head or config.is_chosen_by_trials else self.runtime.predictor()

    @property
    def validator(self) -> Predictor:
        if self.plan.config.validate_in_training_precision:
            return self.runtime.predictor(self.plan.devices.backend.dtype)
        return self.predictor

    @functools.cached_property
    def validation(self) -> Examples:
        examples = self.plan.unseen[Subset.VALIDATION].examples
        return self.plan.dataset.in_memory_if_small(examples, self.inputs.room_for_photos.memory / 4)

    def own_images(self) -> OwnImages:
        plan = self.plan
        return OwnImages(plan.dataset.subsets[plan.config.train_subset], plan.unseen[Subset.VALIDATION].examples)

    def trained(self, stored: Values, refit: Refit | None = None) -> TrainedModel:
        return TrainedModel(self.runtime, self.plan.job_dir, stored, self.own_images, refit=refit)

    @functools.cached_property
    def _probed(self) -> tuple[Values, Probe, Head]:
        """The first weights, and a head of the training images alone, whatever --train-subset says."""
        weights = state.first_weights(self.plan)
        probe, train = self.runtime.probe(weights), self.plan.dataset.subsets[Subset.TRAIN]
        return weights, probe, probe.fitted_head(train, self.plan.choosing, folds_to_choose_by(self.plan))

    def refit(self) -> Refit | None:
        _, probe, head = self._probed
        return refit(self.plan, probe, head)

    def starting_values(self, stored: Values | None = None) -> Values:
        """As `state.starting_values`, with a probe's head fitted."""
        if stored is None and self.plan.config.fit_head:
            weights, _, head = self._probed
            stored = weights | dict(zip(self.plan.model.head, (head.kernel, head.bias)))
            stored[GLOBAL_STEP] = np.array(0, np.int64)
        return state.starting_values(self.plan, stored)

    def close(self) -> None:
        self.runtime.close()
