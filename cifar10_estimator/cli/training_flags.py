"""The flags that every training command takes."""

from collections.abc import Sequence
from typing import Any

from cifar10_estimator.cli.arguments import parse
from cifar10_estimator.config.building import build_config
from cifar10_estimator.config.fields import Field, option
from cifar10_estimator.config.schema import FLAGS, Config
from cifar10_estimator.errors import UserError
from cifar10_estimator.pruning.settings import parse_pruning

_HPARAMS = option("hparams", str, "", "Any of the settings, as name=value,... or a JSON or text file.", repeatable=True)


def parse_training(
    words: Sequence[str], usage: str, options: Sequence[Field] = (), gan: bool = False, needs_job_dir: bool = True
) -> tuple[Config, dict[str, Any]]:
    parsed = parse(words, usage, [*options, _HPARAMS], FLAGS)
    config = build_config({**parsed.settings, "hparams": parsed.options["hparams"]}, gan)
    parse_pruning(config.pruning_hparams)
    if needs_job_dir and not config.job_dir:
        raise UserError("--job-dir is missing; give a folder for checkpoints and results, or see --help.")
    return config, parsed.options
