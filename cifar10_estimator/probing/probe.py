"""A model with a fitted head, and its scores from the same features."""

import logging

import numpy as np

from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.models.contract import Values
from cifar10_estimator.probing.features import Features, logits_of
from cifar10_estimator.probing.head import Head, Labelled, fit_head
from cifar10_estimator.tasks.contract import Evaluator
from cifar10_estimator.towers.inference import Predictor

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 1024


class Probe:
    def __init__(self, predictor: Predictor, weights: Values, config: Config, data: DataSpec) -> None:
        self._model, self._weights = predictor.model, weights
        self._exact = Features(predictor, weights, config, data)
        self.features = Features(predictor.rough, weights, config, data) if predictor.rough else self._exact

    def fit(self, train: Examples, validation: Examples) -> Head:
        both = (Labelled(self.features(each), each.labels) for each in (train, validation))
        return fit_head(next(both), next(both), self._model.task, has_bias=len(self._model.head) > 1)

    def fitted_head(self, train: Examples, validation: Examples) -> Values:
        head, count = self.fit(train, validation), len(train) + len(validation)
        logger.info(
            f"Fitted the head to the features of {count:,} images, of which {self.features.computed:,} were not in "
            f"the cache. Validation chose the penalty {head.penalty:.0e}."
        )
        return dict(zip(self._model.head, (head.kernel, head.bias)))

    def evaluate(self, examples: Examples) -> Evaluator:
        """As `Predictor.evaluate` does."""
        model, features, evaluator = self._model, self.features(examples), self._model.task.evaluator()
        for start in range(0, len(examples), _ROWS_AT_ONCE):
            logits = logits_of(model, self._weights, features[start : start + _ROWS_AT_ONCE])
            if self.features is not self._exact and len(close := np.flatnonzero(model.task.close_calls(logits))):
                logits[close] = logits_of(model, self._weights, self._exact(examples.select(start + close)))
            evaluator.update(logits, examples.labels[start : start + _ROWS_AT_ONCE])
        return evaluator
