"""Classification with one label for each image."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config import references
from cifar10_estimator.config.schema import LossSettings
from cifar10_estimator.config.values import BALANCED
from cifar10_estimator.data.contract import LABEL, OTHER_LABEL, OTHER_SHARE, Batch
from cifar10_estimator.errors import UserError, as_users_fault, listed
from cifar10_estimator.tasks.contract import LOGITS, PENALTY, Evaluator, Metric, Objective, Task
from cifar10_estimator.tasks.single_label_scores import Scores

CLASSES, PROBABILITIES = "classes", "probabilities"
_SAFE_LEAD = 0.3


def _cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), 1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return _cross_entropy(tf.one_hot(labels, logits.shape[1]), logits)


def _class_weights(given: str, labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    if given == BALANCED:
        counts = np.bincount(labels, minlength=len(names))
        return (len(labels) / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)
    weights = np.array(given.split(","), np.float32)
    if len(weights) != len(names):
        raise UserError(
            f"--class-weights has {len(weights):,} weights for {len(names):,} classes; give one for each, in the "
            f"order {listed(names)}."
        )
    return weights


def _users_loss(reference: str, classes: int) -> Callable[[Tensor, Tensor], Tensor]:
    function = references.load(reference, "--loss")

    def loss(targets: Tensor, logits: Tensor) -> Tensor:
        with as_users_fault(f"--loss={reference} fails", "correct it; it is called as loss(targets, logits)"):
            losses = tf.cast(function(targets, logits), tf.float32)
        if losses.shape != logits.shape[:1]:
            raise UserError(
                f"--loss={reference} gives shape {losses.shape} for {logits.shape[0]} examples; return one number for "
                "each example, so that towers can be averaged."
            )
        return losses

    with tf.Graph().as_default():
        loss(*[tf.zeros([3, classes])] * 2)
    return loss


class SingleLabel(Task):
    best = Metric("accuracy", higher_is_better=True, style=".2%")

    def __init__(self, names: Sequence[str], settings: LossSettings, labels: np.ndarray | None = None) -> None:
        """`labels` are those of the training examples. A model that is not trained needs none, nor the user's loss."""
        self._names, self.outputs, self._smoothing = names, len(names), settings.label_smoothing
        self._class_weights, self._function = None, None
        if labels is not None:
            self._class_weights = (
                _class_weights(settings.class_weights, labels, names) if settings.class_weights else None
            )
            self._function = _users_loss(settings.loss, len(names)) if settings.loss else None

    def _targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each class's share of each example, which mixup blends, and the label that has the larger."""
        labels, shares = batch[LABEL], tf.one_hot(batch[LABEL], self.outputs)
        if OTHER_LABEL in batch:
            shares += batch[OTHER_SHARE][:, None] * (tf.one_hot(batch[OTHER_LABEL], self.outputs) - shares)
            labels = tf.where(batch[OTHER_SHARE] > 0.5, batch[OTHER_LABEL], labels)
        return shares, labels

    def _measure(self, outputs: Mapping[str, Tensor], batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        logits, (shares, labels) = outputs[LOGITS], self._targets(batch)
        targets = shares * (1 - self._smoothing) + self._smoothing / self.outputs
        entropy = _cross_entropy(targets, logits)
        losses = self._function(targets, logits) if self._function else entropy
        if self._class_weights is not None:
            losses *= tf.reduce_sum(shares * self._class_weights, 1)
        wrong = tf.cast(tf.not_equal(tf.argmax(logits, 1, tf.int32), labels), tf.float32)
        return losses + outputs[PENALTY] if PENALTY in outputs else losses, entropy, wrong

    def objectives(self, has_penalty: bool = False) -> Sequence[Objective]:
        """Where more than the cross-entropy is minimised, that is measured too, as `objective`."""
        first = int(not (has_penalty or self._function or self._class_weights is not None))
        metrics = "objective", "cross_entropy", "train_error"
        return [Objective("", metrics[first:], lambda outputs, batch: list(self._measure(outputs, batch))[first:])]

    def predictions(self, logits: Tensor) -> dict[str, Tensor]:
        return {CLASSES: tf.argmax(logits, 1), PROBABILITIES: tf.nn.softmax(logits), LOGITS: logits}

    def close_calls(self, logits: np.ndarray) -> np.ndarray:
        second, first = np.partition(logits, -2, 1)[:, -2:].T
        return ~(first - second > _SAFE_LEAD)

    def evaluator(self) -> Evaluator:
        return Scores(self._names)
