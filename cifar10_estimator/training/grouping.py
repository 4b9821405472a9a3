"""Groups by the embeddings of a run's own pretrained network."""

import contextlib

from cifar10_estimator.config.models import KERAS_APPLICATION
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.grouping.looks import Embed
from cifar10_estimator.jobs import pretrained
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.probing.features import Caches
from cifar10_estimator.probing.neighbours import has_embeddings
from cifar10_estimator.training.plan import Plan, make_plan
from cifar10_estimator.training.state import first_weights
from cifar10_estimator.training.trainer import runtime_of


def _starts_pretrained(config: Config) -> bool:
    if config.model.startswith(KERAS_APPLICATION):
        return config.keras_weights != "none"
    return bool(config.pretrained or (config.warm_start_from and pretrained.find(config.warm_start_from)))


def with_groups(plan: Plan, embed: Embed | None) -> Plan:
    """For a plan that was made with `groups_later`."""
    if not plan.history.may_search(plan.dataset.source.index, plan.config.group_column):
        return plan
    dataset = plan.dataset.grouped(plan.history.earlier, embed)
    return make_plan(plan.config, plan.devices, plan.strategy, dataset, plan.history, plan.job_dir)


def grouped_plan(config: Config, job_dir: JobDirectory, caches: Caches) -> Plan:
    """The features stay in `caches`, as a probe needs the same."""
    if not _starts_pretrained(config):
        return make_plan(config, job_dir=job_dir)
    plan = make_plan(config, job_dir=job_dir, groups_later=True)
    if not has_embeddings(plan.model):
        return with_groups(plan, None)
    with contextlib.closing(runtime_of(plan, caches)) as runtime:
        return with_groups(plan, lambda examples: runtime.features(first_weights(plan, quietly=True))(examples))
