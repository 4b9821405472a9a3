"""Open sets of choices. A row names its object as module:name, so that --help need not import TensorFlow."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from cifar10_estimator.errors import UserError

OPTIMIZERS = {
    "momentum": "cifar10_estimator.optim.optimizers:Momentum",
    "nesterov": "cifar10_estimator.optim.optimizers:Nesterov",
    "sgd": "cifar10_estimator.optim.optimizers:Sgd",
    "adam": "cifar10_estimator.optim.optimizers:Adam",
    "adamw": "cifar10_estimator.optim.optimizers:AdamW",
    "muon": "cifar10_estimator.optim.optimizers:Muon",
}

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
