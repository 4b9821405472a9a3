"""Fits a dense layer to features, by the task's own loss and a penalty that validation chooses."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cifar10_estimator.compat import cpu_session, tf, v1
from cifar10_estimator.data.contract import LABEL
from cifar10_estimator.errors import import_extra
from cifar10_estimator.tasks.contract import LOGITS, Task, scored

# On half the squared weights, beside the mean loss, for centred features whose variances average one.
_PENALTIES = np.logspace(0, -5, 11)
_AS_GOOD = 1.05  # of the least validation loss. The strongest penalty within it wins, as it is the safer.
_BIAS_INPUT = 10  # so large that the penalty hardly holds the bias back, which a rare tag needs
_CHUNK = 8192


class Labelled(NamedTuple):
    features: np.ndarray
    labels: np.ndarray


class Head(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray
    penalty: float
    metrics: dict[str, float]  # on the validation examples, as is the `error`
    error: float


def _mean_loss(task: Task, train: Labelled) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    """From a kernel to the loss and its gradient."""
    with tf.Graph().as_default():
        shapes = (None, train.features.shape[1]), (train.features.shape[1], task.outputs)
        features, kernel = (v1.placeholder(tf.float32, shape) for shape in shapes)
        labels = v1.placeholder(train.labels.dtype, (None, *train.labels.shape[1:]))
        session = cpu_session(plain=True)
        losses = task.objectives()[0].measure({LOGITS: features @ kernel}, {LABEL: labels})[0]
        loss = tf.reduce_sum(losses) / len(train.labels)
        run = session.make_callable([loss, *tf.gradients(loss, kernel)], [features, labels, kernel])

    def of(weights: np.ndarray) -> tuple[float, np.ndarray]:
        chunks = (slice(start, start + _CHUNK) for start in range(0, len(train.labels), _CHUNK))
        losses, gradients = zip(*(run(train.features[rows], train.labels[rows], weights) for rows in chunks))
        return float(sum(losses)), np.sum(gradients, 0)

    return of


def fit_head(train: Labelled, validation: Labelled, task: Task, has_bias: bool = True) -> Head:
    """By L-BFGS, from strong penalties to weak ones, each fit starting from the last."""
    minimize = import_extra("scipy.optimize", "pretrained", "A probe").minimize
    mean = train.features.mean(0) if has_bias else np.zeros_like(train.features[0])
    centred = train.features - mean
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    scale = max(variances.mean(), 1e-12)
    axes = axes / np.sqrt(scale)
    variances = np.r_[variances.clip(0) / scale, _BIAS_INPUT**2]
    # Along its principal axes, each weight can be given the scale of its own curvature. A fit then takes few steps.
    turned = np.pad(centred @ axes, [(0, 0), (0, 1)], constant_values=_BIAS_INPUT if has_bias else 0)
    mean_loss, heads = _mean_loss(task, Labelled(turned, train.labels)), list[Head]()
    weights = np.zeros((len(variances), task.outputs))

    def objective(flat: np.ndarray, units: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        own = flat.reshape(len(units), -1) * units
        loss, gradient = mean_loss(own.astype(np.float32))
        return loss + penalty / 2 * np.square(own).sum(), ((gradient + penalty * own) * units).ravel()

    for penalty in _PENALTIES.tolist():
        units = 1 / np.sqrt(variances[:, None] / (2 * task.outputs) + penalty)
        limits = {"maxiter": 100, "maxcor": 5, "ftol": 1e-5}
        found = minimize(objective, (weights / units).ravel(), (units, penalty), "L-BFGS-B", True, options=limits)
        weights = found.x.reshape(weights.shape) * units
        kernel = (axes @ weights[:-1]).astype(np.float32)
        bias = (_BIAS_INPUT * weights[-1] - mean @ kernel).astype(np.float32)
        evaluator = scored(task, [validation.features @ kernel + bias], validation.labels)
        heads.append(Head(kernel, bias, penalty, evaluator.metrics(), evaluator.error()))
        if len(heads) - np.argmin([head.metrics["loss"] for head in heads]) > 2:
            break
    least = min(head.metrics["loss"] for head in heads)
    return next(head for head in heads if head.metrics["loss"] <= _AS_GOOD * least)
