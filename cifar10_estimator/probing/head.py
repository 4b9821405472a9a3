"""Fits a dense layer to features, by the task's own loss and a penalty that held-out examples choose."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cifar10_estimator.compat import cpu_session, tf, v1
from cifar10_estimator.data.contract import LABEL
from cifar10_estimator.errors import import_extra
from cifar10_estimator.tasks.contract import LOGITS, Task, scored

# On half the squared weights, beside the mean loss, for centred features whose variances average one.
PENALTIES: list[float] = np.logspace(0, -5, 11).tolist()
_AS_GOOD = 1.05  # times the least validation loss
_BIAS_INPUT = 10  # so large that the penalty hardly holds the bias back, which a rare tag needs
_CHUNK = 8192


class Labelled(NamedTuple):
    features: np.ndarray
    labels: np.ndarray

    def select(self, rows: np.ndarray | slice) -> "Labelled":
        return Labelled(self.features[rows], self.labels[rows])


class Head(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray
    penalty: float
    on_axes: np.ndarray  # both, as its Fitter holds them

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


class Validated(NamedTuple):
    head: Head
    metrics: dict[str, float]
    error: float


def _summed_loss(task: Task, like: Labelled) -> Callable[[Labelled, np.ndarray], tuple[float, np.ndarray]]:
    """From examples and a kernel to the loss and its gradient."""
    with tf.Graph().as_default():
        shapes = (None, like.features.shape[1]), (like.features.shape[1], task.outputs)
        features, kernel = (v1.placeholder(tf.float32, shape) for shape in shapes)
        labels = v1.placeholder(like.labels.dtype, (None, *like.labels.shape[1:]))
        session = cpu_session(plain=True)
        loss = tf.reduce_sum(task.objectives()[0].measure({LOGITS: features @ kernel}, {LABEL: labels})[0])
        run = session.make_callable([loss, *tf.gradients(loss, kernel)], [features, labels, kernel])

    def of(examples: Labelled, weights: np.ndarray) -> tuple[float, np.ndarray]:
        chunks = (examples.select(slice(start, start + _CHUNK)) for start in range(0, len(examples.labels), _CHUNK))
        losses, gradients = zip(*(run(*chunk, weights) for chunk in chunks))
        return float(sum(losses)), np.sum(gradients, 0)

    return of


class Fitter:
    """Fits heads to any of some examples, by L-BFGS.

    The loss is always divided by the count of them all, so a penalty that suits a part of them suits the whole.
    """

    def __init__(self, task: Task, examples: Labelled, has_bias: bool = True) -> None:
        self.task, self.examples, count = task, examples, len(examples.labels)
        self._mean = examples.features.mean(0) if has_bias else np.zeros_like(examples.features[0])
        centred = examples.features - self._mean
        variances, axes = np.linalg.eigh(centred.T @ centred / count)
        scale = max(variances.mean(), 1e-12)
        # Along its principal axes, each weight can be given the scale of its own curvature. A fit then takes few steps.
        self._axes = axes[:, -count:] / np.sqrt(scale)
        self._variances = np.r_[variances[-count:].clip(0) / scale, _BIAS_INPUT**2]
        turned = np.pad(centred @ self._axes, [(0, 0), (0, 1)], constant_values=_BIAS_INPUT if has_bias else 0)
        self._turned = Labelled(turned, examples.labels)
        self._summed_loss = _summed_loss(task, self._turned)

    def fit(self, rows: np.ndarray | None, penalty: float, start: Head | None = None) -> Head:
        """`rows` has a boolean for each example, or is None for all. A `start` near the result saves steps."""
        minimize = import_extra("scipy.optimize", "pretrained", "A probe").minimize
        own, count = self._turned if rows is None else self._turned.select(rows), len(self.examples.labels)
        units = 1 / np.sqrt(self._variances[:, None] / (2 * self.task.outputs) + penalty)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat.reshape(len(units), -1) * units
            loss, gradient = self._summed_loss(own, weights.astype(np.float32))
            penalised = loss / count + penalty / 2 * np.square(weights).sum()
            return penalised, ((gradient / count + penalty * weights) * units).ravel()

        first = start.on_axes if start else np.zeros((len(units), self.task.outputs))
        limits = {"maxiter": 100, "maxcor": 5, "ftol": 1e-5}
        found = minimize(objective, (first / units).ravel(), method="L-BFGS-B", jac=True, options=limits)
        weights = found.x.reshape(first.shape) * units
        kernel = (self._axes @ weights[:-1]).astype(np.float32)
        return Head(kernel, (_BIAS_INPUT * weights[-1] - self._mean @ kernel).astype(np.float32), penalty, weights)

    def validated(self, validation: Labelled) -> Validated:
        """From strong penalties to weak ones, each fit starting from the last."""
        heads, losses = list[Head](), list[float]()
        for penalty in PENALTIES:
            heads.append(self.fit(None, penalty, heads[-1] if heads else None))
            losses.append(self.task.deciding_loss(heads[-1].logits(validation.features), validation.labels))
            if is_past_least(losses):
                break
        head = heads[safest_of(losses, _AS_GOOD)]
        evaluator = scored(self.task, [head.logits(validation.features)], validation.labels)
        return Validated(head, evaluator.metrics(), evaluator.error())


def is_past_least(losses: Sequence[float]) -> bool:
    """Whether weaker penalties than those of these losses need not be tried."""
    return bool(len(losses) - np.argmin(losses) > 2)


def safest_of(losses: Sequence[float], as_good: float) -> int:
    """The place of the strongest penalty whose loss is at most so many times the least."""
    return next(place for place, loss in enumerate(losses) if loss <= as_good * min(losses))
