"""A trained model's scores on a subset."""

import functools
from typing import Any

import numpy as np

from cifar10_estimator.data.labels import texts
from cifar10_estimator.tasks.contract import TEMPERATURE, Mistake, figures_of
from cifar10_estimator.tools.trained import TrainedModel


class Evaluation:
    def __init__(self, trained: TrainedModel, subset: str) -> None:
        self.trained, self.subset, self.unseen = trained, subset, trained.to_score(subset)
        self.unseen.announce()
        self.examples = self.unseen.examples
        self.evaluator = trained.evaluate(self.examples)
        assert trained.model.task.best
        self.metric, self.metrics = trained.model.task.best, self.evaluator.metrics()
        self.mistakes = self.evaluator.mistakes()

    def _described(self, mistake: Mistake) -> dict[str, Any]:
        labels = np.array([self.examples.labels[mistake.position], mistake.predicted])
        truth, said = texts(labels, self.trained.data.class_names)
        probability = {} if mistake.probability is None else {"probability": mistake.probability}
        return {"id": self.examples.id_of(mistake.position), "true_label": truth, "label": said, **probability}

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """What `evaluate` prints."""
        temperature = self.trained.calibration.temperature
        return {
            "subset": self.subset,
            "global_step": self.trained.step,
            **figures_of(self.metrics),
            "eval_examples": len(self.examples),
            **({TEMPERATURE: temperature} if temperature else {}),
            **self.evaluator.details(),
            "worst_mistakes": list(map(self._described, self.mistakes)),
            **self.unseen.to_json(),
        }
