"""Open sets of choices. A row names its object as module:name, so that --help need not import TensorFlow."""

import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from cifar10_estimator.errors import UserError

OPTIMIZERS = {
    "momentum": "cifar10_estimator.optim.optimizers:Momentum",
    "nesterov": "cifar10_estimator.optim.optimizers:Nesterov",
    "sgd": "cifar10_estimator.optim.optimizers:Sgd",
    "adam": "cifar10_estimator.optim.optimizers:Adam",
    "adamw": "cifar10_estimator.optim.optimizers:AdamW",
    "muon": "cifar10_estimator.optim.optimizers:Muon",
}


class UsualRate(NamedTuple):
    most: float  # for a network that starts from scratch
    times_adams: float  # for a network whose rate is known for Adam, as a pretrained one's is


_OF_SGD, _OF_ADAM = UsualRate(0.1, 10), UsualRate(1e-3, 1)
USUAL_RATES = {
    **dict.fromkeys(("momentum", "nesterov", "sgd"), _OF_SGD),
    **dict.fromkeys(("adam", "adamw"), _OF_ADAM),
    "muon": UsualRate(0.02, 4),
}


def rate_for(optimizer: str, rate: float, known_for: str) -> float:
    """From a `rate` that suits another optimiser. The user's own optimiser gets that rate."""
    own, other = USUAL_RATES.get(optimizer), USUAL_RATES[known_for]
    if own is None or own == other:
        return rate
    return min(own.most, round(rate * own.times_adams, 12) if other == _OF_ADAM else rate)


AUGMENTATIONS = {
    "none": "cifar10_estimator.data.batching.augment:unchanged",
    "crop": "cifar10_estimator.data.batching.augment:crop",
    "crop_flip": "cifar10_estimator.data.batching.augment:crop_flip",
    "alternating_flip": "cifar10_estimator.data.batching.augment:alternating_flip",
    "cifarnet": "cifar10_estimator.data.batching.augment:cifarnet",
    "vgg": "cifar10_estimator.data.batching.augment:vgg",
    "inception": "cifar10_estimator.data.batching.augment:inception",
    "photo": "cifar10_estimator.data.batching.augment:photo",
}


def look_up(table: Mapping[str, str], name: str, flag: str) -> Any:
    if name not in table:
        raise UserError(f"{flag}={name} is not known; choose from {', '.join(table)}.")
    return pkgutil.resolve_name(table[name])
