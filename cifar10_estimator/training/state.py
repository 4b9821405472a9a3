"""The names and first values of all that a checkpoint holds."""

import logging
from collections import Counter
from collections.abc import Hashable

import numpy as np

from cifar10_estimator.errors import listed
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.jobs.warm_start import warm_start
from cifar10_estimator.models.contract import Values, initial_weights, trainable_shapes
from cifar10_estimator.optim.update import blank, owner_of
from cifar10_estimator.towers.variables import GLOBAL_STEP, Layout, Variables
from cifar10_estimator.towers.vectors import Vectors, group_by
from cifar10_estimator.training.plan import Plan

logger = logging.getLogger(__name__)


def counter_name(worker: int) -> str:
    """How many batches an asynchronous worker has taken."""
    return f"workers/{worker}/batches"


def _besides_weights(plan: Plan, trainable: Values) -> Values:
    workers = () if plan.strategy.synchronous else range(len(plan.strategy.batch_sizes))
    return plan.update.init(trainable) | {counter_name(worker): np.array(0, np.int64) for worker in workers}


def _layout(plan: Plan) -> Layout:
    layout = {name: (spec.shape, spec.dtype) for name, spec in plan.model.weights.items()}
    besides = _besides_weights(plan, blank(trainable_shapes(plan.model)))
    return layout | {name: (value.shape, value.dtype) for name, value in besides.items()}


def state_vectors(plan: Plan) -> Vectors:
    """Weights that the update treats alike share a vector, and so does each of their slots."""
    specs, layout = plan.model.weights, _layout(plan)
    slots: dict[str, list[str]] = {name: [] for name in specs}
    for name, (shape, _) in layout.items():
        if name not in specs and (owner := owner_of(name, specs)) and shape == specs[owner].shape:
            slots[owner].append(name.removeprefix(owner))

    def kind_of(name: str) -> Hashable:
        spec, objectives = specs[name], tuple(name.startswith(each.prefix) for each in plan.model.objectives)
        treatment = (
            (plan.rate_factors[name], plan.update.kind_of(name, len(spec.shape))) if spec.trainable else spec.role
        )
        return treatment, plan.update.fixed_decays.get(name), objectives, np.dtype(spec.dtype), tuple(slots[name])

    groups = group_by(specs, kind_of)
    return Vectors(layout, [[name + slot for name in names] for names in groups for slot in ("", *slots[names[0]])])


def create_variables(plan: Plan) -> Variables:
    """One for each name. A weight's slots go on its device."""
    specs, devices, layout = plan.model.weights, plan.devices, _layout(plan)
    owners, sizes = {name: owner_of(name, specs) for name in layout}, Counter({"": 0})
    for name, (shape, _) in layout.items():
        sizes[owners[name]] += int(np.prod(shape))
    placements = devices.place_variables(sizes)
    if devices.servers:  # where the input looks for its counter
        placements[0][""] = devices.servers[0]
    return Variables(layout, [{name: placed[owners[name]] for name in layout} for placed in placements])


def starting_values(plan: Plan, stored: Values | None = None) -> Values:
    """A new run's state, or a checkpoint's with whatever it lacks filled in."""
    if stored is None and (stored := plan.resumed_state):
        logger.info(f"Took the state of step {int(stored[GLOBAL_STEP]):,} from {plan.config.resume_from}.")
    elif stored is None:
        stored = initial_weights(plan.model, plan.seed, plan.training_images)
        if plan.config.warm_start_from:
            stored |= warm_start(plan.model, plan.config, plan.dataset.spec.class_names, stored)
        stored[GLOBAL_STEP] = np.array(0, np.int64)
    else:
        logger.info(f"Resuming from step {int(stored[GLOBAL_STEP]):,}.")
    values = {name: stored[name] for name in (*plan.model.weights, GLOBAL_STEP)}
    # A weight that has been frozen since loses its mask and its average, so it stays as they made it.
    values |= {
        n: value for n, value in inference_weights(plan.model, stored).items() if not plan.model.weights[n].trainable
    }
    first = _besides_weights(plan, {name: stored[name] for name in trainable_shapes(plan.model)})
    if lost := plan.update.on_worker.workers_beyond(stored):
        logger.warning(
            f"the job had {len(lost) + len(plan.strategy.batch_sizes)} workers, so what --worker-transforms kept on "
            f"{listed([f'worker {number}' for number in lost])} is dropped; resume with as many to keep it."
        )
    return values | {name: stored.get(name, value) for name, value in first.items()}
