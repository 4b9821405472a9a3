"""main.py [train]"""

import logging
import os
import time

from cifar10_estimator import gpus
from cifar10_estimator.cli import COMMANDS
from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.cluster.tf_config import Role, model_dir_in, read_tf_config

logger = logging.getLogger(__name__)

_USAGE = (
    "usage: cifar10-estimator [COMMAND] [flags]\n\nCommands, each with its own --help:\n"
    + "\n".join(f"  {name:<10} {purpose}" for name, purpose in COMMANDS.items())
    + "\n\nFlags of train. A model or a recipe may change the defaults shown."
)


def run(words: list[str]) -> None:
    started = time.monotonic()
    config, _ = parse_training(words, _USAGE, needs_job_dir=False)
    tf_config = os.environ.get("TF_CONFIG", "")
    cluster, model_dir = read_tf_config(tf_config, config), model_dir_in(tf_config)
    if not config.job_dir and not (cluster and cluster.task.role == Role.PS):
        config, _ = parse_training([f"--job-dir={model_dir}", *words], _USAGE)
    elif model_dir and config.job_dir and os.path.realpath(model_dir) != os.path.realpath(config.job_dir):
        logger.warning(f"--job-dir={config.job_dir} is used, and not TF_CONFIG's model_dir, {model_dir}.")
    gpus.show_only_first(config.num_gpus)
    if cluster:
        from cifar10_estimator.cluster.task import run_task

        run_task(config, cluster)
    else:
        from cifar10_estimator.auto.run import train

        train(config, started, gan=False)
