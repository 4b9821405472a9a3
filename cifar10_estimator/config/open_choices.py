"""The settings of --recipe=auto, which stay open until auto/ has chosen them."""

from typing import Any

from cifar10_estimator.config.choices import AUTO
from cifar10_estimator.config.fields import flag_name
from cifar10_estimator.config.recipes import CHOSEN
from cifar10_estimator.config.schema import Config
from cifar10_estimator.errors import UserError

_LIMITS = "time_budget_minutes", "max_model_mb"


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
            raise UserError(f"{flag_name(name)} guides --recipe=auto; add that, or drop it.")


def require_settled(config: Config) -> None:
    if config.pinned:
        raise UserError(
            "--recipe=auto makes its choice in `train`, on one machine; run it there, and use the flags that it prints."
        )
