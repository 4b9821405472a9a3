"""The settings of --recipe=auto, which stay open until auto/ has chosen them."""

from typing import Any

from cifar10_estimator.config.choices import AUTO
from cifar10_estimator.config.fields import flag_name
from cifar10_estimator.config.recipes import CHOSEN
from cifar10_estimator.config.schema import Config
from cifar10_estimator.errors import UserError

_LIMITS = "time_budget_minutes", "max_model_mb"
_GUIDING = "recipe", "model", "num_layers", "resume_from", "pruning_hparams", "train_steps", "train_epochs"


def says_what_to_train(given: dict[str, Any]) -> bool:
    return any(name in given for name in _GUIDING)


def implied_recipe(given: dict[str, Any], stored: dict[str, Any]) -> str:
    """Where none is given. `stored` are the settings of the job that the run would go on with."""
    is_auto = stored.get("recipe") == AUTO or any(given.get(name) for name in _LIMITS)
    return AUTO if is_auto else Config.recipe


def stored_choices(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a job's settings. It chooses once."""
    return {name: stored[name] for name in (*CHOSEN, *_LIMITS)} if stored.get("recipe") == AUTO else {}


def pinned_among(given: dict[str, Any]) -> tuple[str, ...]:
    """The settings that the choice must leave alone. There are none once it has been made."""
    is_settled = {"model", "image_size", "train_steps"} <= given.keys()  # a length in epochs sets its twin too
    return () if is_settled else tuple(given)


def check_limits(config: Config) -> None:
    for name in _LIMITS:
        if getattr(config, name) and config.recipe != AUTO:
            raise UserError(f"{flag_name(name)} guides --recipe=auto; drop it, or drop --recipe={config.recipe}.")


def require_settled(config: Config) -> None:
    if config.pinned:
        raise UserError(
            "--recipe=auto makes its choice in `train`, on one machine; run it there, and use the flags that it prints."
        )
