"""main.py ray"""

import importlib.util

from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.cluster.ray.connection import configure_ray
from cifar10_estimator.config.fields import option
from cifar10_estimator.errors import UserError

_USAGE = """usage: cifar10-estimator ray --workers=N --ps=K [--ray-address=A] [--sync] [training flags]

Trains through sharded parameter-server actors. --train-batch-size and --num-gpus are for each worker."""
_OPTIONS = [
    option("workers", int, 2, "Worker actors.", least=1),
    option("ps", int, 1, "Parameter-server actors.", least=1),
    option("worker_batch_sizes", tuple[int, ...], (), "One for each worker, if they differ.", least=1),
    option("worker_gradient_scales", tuple[float, ...], (), "One for each worker, if they differ."),
    option("ray_address", str, "", "A running Ray cluster; if unset, a local one is started."),
]


def run(words: list[str]) -> None:
    config, options = parse_training(words, _USAGE, _OPTIONS)
    if config.num_workers not in (None, options["workers"]):
        raise UserError(f"--num-workers={config.num_workers}, but --workers={options['workers']}; drop the first.")
    sizes = list(options["worker_batch_sizes"]) or [config.train_batch_size] * options["workers"]
    scales = list(options["worker_gradient_scales"]) or [config.gradient_scale] * options["workers"]
    if not len(sizes) == len(scales) == options["workers"]:
        raise UserError(f"There are {options['workers']} workers; give each one batch size and one gradient scale.")
    if not importlib.util.find_spec("ray"):
        raise UserError("Ray is not installed; run: pip install '.[ray]'")
    configure_ray(options["ray_address"])
    from cifar10_estimator.cluster.ray.driver import train_on_ray
    from cifar10_estimator.jobs.directory import JobDirectory

    with JobDirectory.for_run(config.job_dir) as job_dir:
        train_on_ray(config, job_dir, sizes, scales, options["ps"], options["ray_address"])
