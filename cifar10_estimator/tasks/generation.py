"""A GAN's task: a discriminator and a generator that train in turn, and are judged by eye."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.fields import Trait, flag_name
from cifar10_estimator.config.schema import FIELDS, Config, settings_with
from cifar10_estimator.errors import UserError
from cifar10_estimator.tasks.contract import Objective, Task

GENERATOR, DISCRIMINATOR, NOISE = "generator", "discriminator", "z"
_SAMPLES = 64

DISCRIMINATING = Objective(
    f"{DISCRIMINATOR}/", ("loss",), lambda logits, _: [tf.nn.softplus(-logits["real"]) + tf.nn.softplus(logits["fake"])]
)
GENERATING = Objective(f"{GENERATOR}/", ("loss",), lambda logits, _: [tf.nn.softplus(-logits["fake"])])


class Generation(Task):
    outputs, best = 0, None

    def __init__(self, config: Config, latent_size: int) -> None:
        for setting in settings_with(Trait.NEEDS_LABELS):
            if getattr(config, setting) != FIELDS[setting].default:
                raise UserError(f"{flag_name(setting)} is for classifiers; drop it.")
        # The noise is fixed, so that sheets of different steps can be compared.
        self.samples = {NOISE: np.random.default_rng(0).standard_normal((_SAMPLES, latent_size), np.float32)}

    def objectives(self, has_penalty: bool = False) -> Sequence[Objective]:
        return DISCRIMINATING, GENERATING

    def predictions(self, logits: Tensor) -> NoReturn:
        self.evaluator()

    def evaluator(self) -> NoReturn:
        raise UserError("This job holds a GAN, which classifies nothing; load its generator from export/final.")
