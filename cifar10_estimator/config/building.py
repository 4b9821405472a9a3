"""The one way to a checked Config: defaults by model and by recipe, then what the user gave."""

import contextlib
import json
import os
from typing import Any

from cifar10_estimator.buckets.storage import Storage
from cifar10_estimator.config.choices import Schedule, VariableStrategy
from cifar10_estimator.config.fields import Trait
from cifar10_estimator.config.hparams import read_hparams
from cifar10_estimator.config.models import KERAS_FILE, MODELS, ModelRecord, model_record
from cifar10_estimator.config.parsing import parse_settings
from cifar10_estimator.config.recipes import RECIPES
from cifar10_estimator.config.schema import FIELDS, Config, settings_with
from cifar10_estimator.errors import UserError, did_you_mean
from cifar10_estimator.files import read_text


def _merge(*layers: dict[str, Any]) -> dict[str, Any]:
    """A layer that sets a quantity in either of its units drops what earlier layers said in both."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, field in FIELDS.items():
            if (twin := field.metadata.get("twin")) and (name in layer or twin in layer):
                merged[name] = merged[twin] = field.default  # which means unset
        merged.update(layer)
    return merged


def wrong_kind(model: str, wanted_gan: bool) -> UserError:
    return UserError(
        f"--model={model} is {'not ' * wanted_gan}a GAN; use `main.py {'train' if wanted_gan else 'gan'}`."
    )


def _checked_record(model: str, gan: bool) -> ModelRecord:
    if model.endswith((".h5", ".hdf5")):
        raise UserError(f"--model={model} is in Keras's old format; load it in Keras 3 and save it as a .keras file.")
    if ":" not in model and model not in MODELS and not model.endswith(KERAS_FILE):
        advice = did_you_mean(model, MODELS, f"choose from {', '.join(MODELS)}")
        raise UserError(
            f"--model={model} is not known; {advice} Others are written keras:MobileNetV2, saved.keras or "
            "my_module:MyNet."
        )
    record = model_record(model, gan)
    if record.is_gan != gan:
        raise wrong_kind(model, gan)
    return record


def _check(config: Config) -> None:
    if model_record(config.model).has_depth and (config.num_layers < 8 or (config.num_layers - 2) % 6):
        below = max(8, (config.num_layers - 2) // 6 * 6 + 2)
        raise UserError(f"--num-layers={config.num_layers} is not 6n+2; use {below} or {below + 6}.")
    boundaries = config.lr_boundary_steps or config.lr_boundary_epochs
    if config.lr_schedule == Schedule.PIECEWISE:
        if len(config.lr_factors) != len(boundaries) + 1:
            raise UserError(
                f"{len(boundaries)} boundaries need {len(boundaries) + 1} --lr-factors, "
                f"not {len(config.lr_factors)}; give one more factor than boundaries."
            )
        if list(boundaries) != sorted(boundaries):
            raise UserError(f"The learning-rate boundaries {boundaries} are out of order; sort them.")
    if config.train_steps is None and config.train_epochs is None:
        raise UserError("The run has no length; give --train-steps or --train-epochs.")
    if config.lr_schedule == Schedule.EXPONENTIAL and not (config.decay_steps or config.decay_epochs):
        raise UserError("The exponential schedule never drops; give --decay-steps or --decay-epochs.")
    if config.num_gpus == 0 and (config.variable_strategy == VariableStrategy.GPU or config.require_gpus):
        flag = "--require-gpus" if config.require_gpus else "--variable-strategy=GPU"
        raise UserError(f"{flag} contradicts --num-gpus=0; drop one of them.")
    if config.noise_multiplier and config.per_example_clip is None:
        raise UserError("--noise-multiplier is in units of --per-example-clip; give that too.")
    if config.accumulate_steps > config.train_batch_size:
        raise UserError("--accumulate-steps is larger than --train-batch-size; lower it.")
    if config.resume_from and config.warm_start_from:
        raise UserError("--resume-from and --warm-start-from both give the first weights; drop one of them.")
    config.profile_range  # noqa: B018 (raises if malformed)


def _began_at_usual_rate(job_dir: str) -> bool:
    """Earlier releases gave a saved Keras model no rate of its own, and their jobs go on as they began."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # it is named when the job is opened
        stored = json.loads(read_text(Storage(job_dir).path / "config.json"))
        return stored["config"]["learning_rate"] == Config.learning_rate
    return False


def build_config(settings: dict[str, Any], gan: bool = False) -> Config:
    """Later layers win: built-in defaults, the model's, the recipe's, `hparams`, then the settings."""
    settings = dict(settings)
    sources = settings.pop("hparams", [])
    sources = sources if isinstance(sources, list) else [sources]
    hparams = _merge(*(parse_settings(read_hparams(str(source))) for source in sources))
    given = _merge(hparams, parse_settings(settings))
    recipe_name = given.get("recipe", Config.recipe)
    model = given.get("model", RECIPES[recipe_name].get("model", "dcgan" if gan else Config.model))
    record = _checked_record(model, gan)
    recipe = {**RECIPES[recipe_name], **record.recipe_overrides.get(recipe_name, {})}
    if hparams.get("decay_steps") and "lr_schedule" not in hparams:
        recipe["lr_schedule"] = Schedule.EXPONENTIAL  # old hparams strings name its steps, never the schedule
    defaults = dict(record.defaults)
    if model.endswith(KERAS_FILE) and "learning_rate" not in given and _began_at_usual_rate(given.get("job_dir", "")):
        del defaults["learning_rate"]
    if record.batch_per_tower:
        defaults["train_batch_size"] = record.batch_per_tower * max(1, given.get("num_gpus", Config.num_gpus))
    merged = parse_settings(_merge(defaults, recipe, given, {"model": model}))
    for name in settings_with(Trait.PATH):
        if name in merged:
            merged[name] = os.path.expanduser(merged[name])
    config = Config(**merged)
    _check(config)
    return config


def make_config(**settings: Any) -> Config:
    """A checked Config. Settings have the flags' names, with underscores."""
    return build_config(settings)
