"""The flags of the commands that open a trained job."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cifar10_estimator import gpus
from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.storage import Storage
from cifar10_estimator.cli.arguments import Parsed, option, parse
from cifar10_estimator.config.fields import Field, Trait
from cifar10_estimator.config.parsing import parse_settings
from cifar10_estimator.config.schema import Config, settings_with
from cifar10_estimator.errors import UserError

if TYPE_CHECKING:
    from cifar10_estimator.tools.trained import TrainedModel

_CHECKPOINT = option("checkpoint", str, "latest", "latest, best or a step.")


def subset_option(default: str) -> Field:
    return option(
        "subset", str, default, "Which records; test is eval.", choices=("train", "validation", "eval", "test")
    )


def subset_of(parsed: Parsed) -> str:
    return parsed.options["subset"].replace("test", "eval")


def parse_job(words: Sequence[str], usage: str, options: Sequence[Field], rest: bool = False) -> Parsed:
    usage += "\nThe data folder, batch size and tower count default to the job's own."
    parsed = parse(words, usage, [*options, _CHECKPOINT], settings_with(Trait.FOR_INFERENCE), rest)
    job_dir, checkpoint = parse_settings(parsed.settings).get("job_dir"), parsed.options["checkpoint"]
    if not job_dir or not (is_bucket(job_dir) or Storage(job_dir).path.is_dir()):
        raise UserError(
            f"--job-dir{f'={job_dir} does not exist' if job_dir else ' is missing'}; give a training run's folder."
        )
    if checkpoint not in ("latest", "best") and not checkpoint.isdecimal():
        raise UserError(f"--checkpoint={checkpoint} is not known; give latest, best or a step number.")
    return parsed


def open_job(parsed: Parsed) -> "TrainedModel":
    from cifar10_estimator.jobs.directory import JobDirectory
    from cifar10_estimator.tools.trained import TrainedModel

    settings = parse_settings(parsed.settings)
    job_dir = JobDirectory(settings.pop("job_dir"))
    config = Config() if job_dir.is_original else job_dir.settings()[0]
    gpus.show_only_first(settings.get("num_gpus", config.num_gpus))
    return TrainedModel(job_dir, parsed.options["checkpoint"], **settings)
