"""Settings by name, under any of their spellings, to checked values."""

import re
from collections.abc import Mapping
from typing import Any

from cifar10_estimator.buckets import SCHEMES, is_bucket
from cifar10_estimator.config.choices import VariableStrategy
from cifar10_estimator.config.fields import Trait, flag_name, parse_boolean, parse_field
from cifar10_estimator.config.schema import FIELDS
from cifar10_estimator.errors import UserError, did_you_mean
from cifar10_estimator.hub import HUB

# Other spellings in circulation.
ALIASES = {
    "model_dir": "job_dir",
    "train_dir": "job_dir",
    "max_steps": "train_steps",
    "batch_size": "train_batch_size",
    "base_learning_rate": "learning_rate",
    "optimiser": "optimizer",
    "dataset_dir": "data_dir",
    "is_cpu_ps": "variable_strategy",
}


def checked_path(flag: str, path: str) -> str:
    if ("://" in path or path.startswith(("gs:/", "s3:/"))) and not is_bucket(path):  # a pathlib.Path drops a slash
        raise UserError(f"{flag} must be a local path, or begin with {' or '.join(SCHEMES)}; mount or copy {path}.")
    return re.sub(r"(?<=[^:/])/+$", "", path) if is_bucket(path) else path


def parse_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for spelling, value in settings.items():
        spelling = spelling.replace("-", "_")
        name = ALIASES.get(spelling, spelling)
        if name not in FIELDS:
            raise UserError(f"There is no setting {spelling}; {did_you_mean(name, FIELDS, 'see --help')}")
        if spelling == "is_cpu_ps":
            value = VariableStrategy.CPU if parse_boolean("--is-cpu-ps", value) else VariableStrategy.GPU
        value = parse_field(FIELDS[name], value, flag_name(spelling))
        if Trait.PATH in FIELDS[name].metadata["traits"] and not (name == "warm_start_from" and value.startswith(HUB)):
            value = checked_path(flag_name(spelling), value)
        if parsed.setdefault(name, value) != value:
            raise UserError(
                f"{flag_name(name)} is given as both {parsed[name]} and {value}, under two spellings; keep one."
            )
    return parsed
