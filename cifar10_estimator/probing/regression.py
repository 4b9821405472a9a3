"""A dense layer that has the least of the task's own loss and a penalty. For classes, that is a logistic regression."""

from collections.abc import Callable

import numpy as np

from cifar10_estimator.compat import cpu_session, tf, v1
from cifar10_estimator.data.contract import LABEL
from cifar10_estimator.errors import import_extra
from cifar10_estimator.tasks.contract import LOGITS, Task

# On half the squared weights, beside the mean loss, for standardised features.
PENALTIES: list[float] = np.logspace(1, -5, 13).tolist()
_BIAS_INPUT = 10  # so large that the penalty hardly holds the bias back, which a rare tag needs
_CHUNK = 8192

SummedLoss = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[float, np.ndarray]]


def _summed_loss(task: Task, width: int, like: np.ndarray) -> SummedLoss:
    """From features, labels and a kernel to the loss and its gradient."""
    with tf.Graph().as_default():
        inputs = [
            v1.placeholder(tf.float32, (None, width)),
            v1.placeholder(like.dtype, (None, *like.shape[1:])),
            v1.placeholder(tf.float32, (width, task.outputs)),
        ]
        loss = tf.reduce_sum(task.objectives()[0].measure({LOGITS: inputs[0] @ inputs[2]}, {LABEL: inputs[1]})[0])
        run = cpu_session(plain=True).make_callable([loss, *tf.gradients(loss, inputs[2])], inputs)

    def of(features: np.ndarray, labels: np.ndarray, kernel: np.ndarray) -> tuple[float, np.ndarray]:
        chunks = [slice(start, start + _CHUNK) for start in range(0, len(labels), _CHUNK)]
        losses, gradients = zip(*(run(features[chunk], labels[chunk], kernel) for chunk in chunks))
        return float(sum(losses)), np.sum(gradients, 0)

    return of


class Regression:
    """By L-BFGS. The loss is divided by the count of all examples, so a penalty that suits a part suits the whole."""

    def __init__(self, task: Task, features: np.ndarray, labels: np.ndarray, has_bias: bool) -> None:
        self._labels, self._outputs = labels, task.outputs
        # Along its principal axes, each weight can be given the scale of its own curvature. A fit then takes few steps.
        variances, self._axes = np.linalg.eigh(features.T @ features / len(features))
        self._variances = np.r_[variances.clip(0), _BIAS_INPUT**2]
        self._turned = np.pad(features @ self._axes, [(0, 0), (0, 1)], constant_values=_BIAS_INPUT if has_bias else 0)
        self._summed_loss = _summed_loss(task, len(self._variances), labels)
        self._last: dict[bytes, np.ndarray] = {}  # by the rows that it was fitted to

    def fit(self, rows: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """The kernel and the bias. It starts from the last fit to the same rows, which saves steps."""
        minimize = import_extra("scipy.optimize", "pretrained", "A probe").minimize
        features, labels, count = self._turned[rows], self._labels[rows], len(rows)
        units = 1 / np.sqrt(self._variances[:, None] / (2 * self._outputs) + penalty)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat.reshape(len(units), -1) * units
            loss, gradient = self._summed_loss(features, labels, weights.astype(np.float32))
            penalised = loss / count + penalty / 2 * np.square(weights).sum()
            return penalised, ((gradient / count + penalty * weights) * units).ravel()

        first = self._last.get(rows.tobytes(), np.zeros((len(units), self._outputs)))
        limits = {"maxiter": 100, "maxcor": 5, "ftol": 1e-5}
        found = minimize(objective, (first / units).ravel(), method="L-BFGS-B", jac=True, options=limits)
        self._last[rows.tobytes()] = weights = (found.x.reshape(first.shape) * units).astype(np.float32)
        return self._axes @ weights[:-1], _BIAS_INPUT * weights[-1]
