"""The evaluator task: it follows the chief's checkpoints through the shared job directory."""

import contextlib
import dataclasses
import logging
import time
from typing import Any

from cifar10_estimator.cluster.tf_config import Cluster
from cifar10_estimator.config.schema import Config
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import lineage
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.reporting.metrics_file import MetricsFile
from cifar10_estimator.training.plan import Plan, make_plan
from cifar10_estimator.training.results import Results
from cifar10_estimator.training.strategy import Strategy
from cifar10_estimator.training.trainer import Trainer

logger = logging.getLogger(__name__)

_POLL_SECS, _BUCKET_POLL_SECS = 0.5, 3.0
_REMINDER_SECS = 60.0


def _as_the_chiefs(own: Plan, run: dict[str, Any]) -> Plan:
    """The subsets, the batch sizes, and so the run's length, are known to the chief alone."""
    strategy = Strategy(run["batch_sizes"], synchronous=run["synchronous"])
    history = lineage.history_of(own.job_dir, own.config)
    dataset = own.dataset.drawn(history.data.index) if history.data else own.dataset
    return make_plan(own.config, own.devices, strategy, dataset, history, own.job_dir)


def follow_checkpoints(config: Config, job_dir: JobDirectory, cluster: Cluster) -> None:
    chief = cluster.workers[0]
    history = dataclasses.replace(lineage.history_of(job_dir, config), loaded_statistics=frozenset())
    plan, run = make_plan(config, history=history, job_dir=job_dir), None
    # Two machines cannot append to one object.
    metrics_file = (
        MetricsFile(job_dir.path, plan.model.task.best, "evaluator-metrics.csv") if job_dir.is_remote else None
    )
    if not cluster.has_evaluator:
        logger.info(
            "The chief's TF_CONFIG lists no evaluator, so the chief exports and writes the result; this task only "
            'validates. To hand it that work, add "evaluator" to every task\'s "cluster".'
        )
    validated, heard, reminded = -1, time.monotonic(), time.monotonic()
    has_seen_chief = False
    while True:
        # A chief that trains alone starts no server.
        chief_is_up = cluster.is_listening(chief) or job_dir.is_in_use()
        chief_is_up |= cluster.workers == [chief] and not cluster.servers and job_dir.is_claimed()
        job_dir.refresh()
        heard, steps = time.monotonic() if chief_is_up else heard, job_dir.saved_steps()
        has_seen_chief |= chief_is_up
        has_left = steps and has_seen_chief and not chief_is_up
        was_stopped = has_left and job_dir.last_run().get("stopped_at") == steps[-1]
        if steps and (steps[-1] != validated or was_stopped):
            if run != job_dir.last_run():
                run = job_dir.last_run()
                plan = _as_the_chiefs(plan, run)
                results = Results(Trainer(plan), metrics_file)
            is_last = was_stopped or steps[-1] >= plan.length.total_steps
            if is_last and cluster.has_evaluator:
                results.finish()
                return
            with contextlib.suppress(FileNotFoundError):  # a newer checkpoint has replaced it
                (results.validate if cluster.has_evaluator else results.watch)(steps[-1])
            if is_last:
                return
            validated, reminded = steps[-1], time.monotonic()
            continue
        if time.monotonic() - heard > config.cluster_timeout:
            raise UserError(
                f"{cluster.describe(chief)} has been away for {config.cluster_timeout:g} seconds and {job_dir} has "
                "no final checkpoint; start it, and share the job directory with it."
            )
        if time.monotonic() - reminded > _REMINDER_SECS:
            reminded = time.monotonic()
            logger.info(f"Waiting for a checkpoint in {job_dir}.")
        time.sleep(_BUCKET_POLL_SECS if job_dir.is_remote else _POLL_SECS)
