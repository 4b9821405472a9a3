"""Fits a dense layer to features, by one of two methods."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.errors import import_extra
from cifar10_estimator.probing import discriminant, regression
from cifar10_estimator.tasks.contract import Task

_LEAST_SPREAD = 0.02  # of the features' mean deviation: one that hardly varies is mostly rounding
_KEPT_COVARIANCES = 10


class Labelled(NamedTuple):
    features: np.ndarray
    labels: np.ndarray

    def select(self, rows: np.ndarray | slice) -> "Labelled":
        return Labelled(self.features[rows], self.labels[rows])


class Method(NamedTuple):
    penalty: float
    is_discriminant: bool = False
    temperature: float = 1  # it divides the logits

    def __str__(self) -> str:
        return f"a {'discriminant' if self.is_discriminant else 'regression'} with the penalty {self.penalty:.0e}"


class Head(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray
    method: Method

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


@functools.cache
def _blas() -> Any:
    import_extra("scipy.linalg", "pretrained", "A probe")  # which brings a library of its own
    return import_extra("threadpoolctl", "pretrained", "A probe").ThreadpoolController()


def on_one_thread() -> contextlib.AbstractContextManager:
    """Between many small products, NumPy's and SciPy's threads spin, and keep the cores from each other."""
    return _blas().limit(limits=1, user_api="blas")


class Fitter:
    """Fits heads to any of some examples."""

    def __init__(self, task: Task, examples: Labelled, has_bias: bool = True) -> None:
        self.task, self.examples, self.has_bias = task, examples, has_bias
        count, width = examples.features.shape
        self._mean = examples.features.mean(0) if has_bias else np.zeros(width, np.float32)
        centred = examples.features - self._mean
        spread = np.sqrt(np.square(centred).mean(0))
        self._spread = np.maximum(spread, _LEAST_SPREAD * spread.mean() + 1e-12)
        self._plain = centred / self._spread
        self._span = np.linalg.qr(self._plain.T)[0] if count < width else None  # fewer axes hold all examples
        if self._span is not None:
            self._plain = self._plain @ self._span
        self._discriminants = functools.lru_cache(_KEPT_COVARIANCES)(self._discriminant_of)

    @functools.cached_property
    def _regression(self) -> regression.Regression:
        return regression.Regression(self.task, self._plain, self.examples.labels, self.has_bias)

    def _discriminant_of(self, rows: bytes) -> discriminant.Discriminant:
        own = np.frombuffer(rows, bool)
        return discriminant.Discriminant(self._plain[own], self.examples.labels[own], self.task.outputs)

    def fit(self, rows: np.ndarray | None, method: Method) -> Head:
        """`rows` has a boolean for each example, or is None for all."""
        rows = np.ones(len(self._plain), bool) if rows is None else rows
        if method.is_discriminant:
            kernel, bias = self._discriminants(rows.tobytes()).fit(method.penalty)
        else:
            kernel, bias = self._regression.fit(rows, method.penalty)
        kernel = (kernel if self._span is None else self._span @ kernel) / self._spread[:, None]
        bias = bias - self._mean @ kernel
        kernel, bias = ((each / method.temperature).astype(np.float32) for each in (kernel, bias))
        return Head(kernel, bias, method)
