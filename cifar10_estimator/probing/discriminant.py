"""Linear discriminant analysis: each class is a normal distribution, and all have one covariance.

It takes no steps, and where a class has few examples it often beats a logistic regression.
"""

import numpy as np

from cifar10_estimator.errors import import_extra

PENALTIES = [30, 10, 3, 1, 0.3, 0.1, 0.03]  # added to the variances of standardised features
_OF_ABSENT_CLASS = 3  # times the lowest bias


class Discriminant:
    def __init__(self, features: np.ndarray, labels: np.ndarray, classes: int) -> None:
        self._counts = np.bincount(labels, minlength=classes)
        sums = np.zeros((classes, features.shape[1]), np.float32)
        np.add.at(sums, labels, features)
        self._means = sums / self._counts.clip(1).astype(np.float32)[:, None]
        within = features - self._means[labels]
        self._covariance = within.T @ within / len(labels)

    def fit(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """The kernel and the bias. Their logits are far too sure."""
        linalg = import_extra("scipy.linalg", "pretrained", "A probe")
        widened = self._covariance + penalty * np.eye(len(self._covariance), dtype=np.float32)
        kernel = linalg.cho_solve(linalg.cho_factor(widened), self._means.T)
        bias = np.log(self._counts.clip(1) / self._counts.sum()) - 0.5 * (self._means.T * kernel).sum(0)
        return kernel, np.where(self._counts > 0, bias, _OF_ABSENT_CLASS * bias.min())
