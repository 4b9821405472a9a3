"""main.py benchmark"""

import time
from pathlib import Path

from cifar10_estimator import gpus
from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.storage import Storage
from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.config.fields import option
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import write_json

_USAGE = """usage: cifar10-estimator benchmark [--synthetic] [--json=F] [training flags]

Times the real training step. --job-dir is needed only to keep the summaries or a --profile-steps trace."""
_LIMITING_SHARE = 0.05
_OPTIONS = [
    option("steps", int, 50, "Steps to time.", least=1),
    option("warmup", int, 10, "Steps to take first.", least=1),
    option("json", str, "", "A file to save the figures in."),
]


def _verdict(share: float, is_synthetic: bool) -> str:
    if is_synthetic:
        return (
            "--synthetic is neither decoded nor augmented; give --data-dir to learn whether the input limits the job."
        )
    waited = f"the steps waited for it {share:.0%} of the time"
    if share < _LIMITING_SHARE:
        return f"The devices limit this job, and not the input: {waited}."
    return f"The input limits this job: {waited}. More cores help, and so may --shrink-photos and --photo-cache-gb."


def run(words: list[str]) -> None:
    started = time.time()
    config, options = parse_training(words, _USAGE, _OPTIONS, needs_job_dir=False)
    gpus.show_only_first(config.num_gpus)
    if is_bucket(config.job_dir):
        raise UserError("Uploads would disturb the timing; give the benchmark a local --job-dir, or none.")
    if config.job_dir and (Storage(config.job_dir).path / "config.json").exists():
        raise UserError(f"{config.job_dir} holds a training run; give the benchmark another --job-dir, or none.")
    from cifar10_estimator.tools.benchmark import benchmark

    figures = benchmark(config, options["steps"], options["warmup"], started)
    print(
        f"{figures['images_per_sec']:,.1f} images/s (median of {options['steps']} steps; 10th to 90th percentile "
        f"{figures['images_per_sec_p10']:,.1f} to {figures['images_per_sec_p90']:,.1f})\n"
        f"first step after {figures['first_step_s']:.1f} s, peak memory {figures['peak_memory_mb']:,.0f} MiB\n"
        f"{_verdict(figures['input_wait_share'], config.synthetic)}"
    )
    if options["json"]:
        write_json(Path(options["json"]).expanduser(), figures)
