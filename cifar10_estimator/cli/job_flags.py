"""The flags of the commands that open a trained job."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cifar10_estimator import gpus
from cifar10_estimator.cli.arguments import Parsed, parse
from cifar10_estimator.config.fields import Field, Trait
from cifar10_estimator.config.job_options import CHECKPOINT, check_job
from cifar10_estimator.config.parsing import parse_settings
from cifar10_estimator.config.schema import Config, settings_with

if TYPE_CHECKING:
    from cifar10_estimator.tools.job import TrainedJob


def parse_job(words: Sequence[str], usage: str, options: Sequence[Field], rest: bool = False) -> Parsed:
    usage += "\nThe data folder, batch size and tower count default to the job's own."
    parsed = parse(words, usage, [*options, CHECKPOINT], settings_with(Trait.FOR_INFERENCE), rest)
    check_job(parse_settings(parsed.settings).get("job_dir", ""), parsed.options["checkpoint"])
    return parsed


def open_job(parsed: Parsed) -> "TrainedJob":
    from cifar10_estimator.jobs.directory import JobDirectory
    from cifar10_estimator.tools.job import TrainedJob

    settings = parse_settings(parsed.settings)
    job_dir = JobDirectory(settings.pop("job_dir"))
    config = Config() if job_dir.is_original else job_dir.settings()[0]
    gpus.show_only_first(settings.get("num_gpus", config.num_gpus))
    return TrainedJob(job_dir, parsed.options["checkpoint"], **settings)
