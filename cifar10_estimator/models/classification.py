"""What every classifier shares, whatever its layers: its outputs, its loss and its signatures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config import references
from cifar10_estimator.config.schema import LossSettings
from cifar10_estimator.config.values import BALANCED
from cifar10_estimator.data.contract import IMAGE, LABEL, OTHER_LABEL, OTHER_SHARE, Batch
from cifar10_estimator.data.manifest import Shape
from cifar10_estimator.errors import UserError, as_users_fault, listed
from cifar10_estimator.models.contract import DEFAULT_SIGNATURE, ENCODED_IMAGE, Objective, Signature

LOGITS, CLASSES, PROBABILITIES, EMBEDDINGS = "logits", "classes", "probabilities", "embeddings"
PENALTY = "penalty"  # an output of a training pass: what the model's own regularisers add to the loss


def _cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), 1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return _cross_entropy(tf.one_hot(labels, logits.shape[1]), logits)


def predictions_of(logits: Tensor) -> dict[str, Tensor]:
    return {CLASSES: tf.argmax(logits, 1), PROBABILITIES: tf.nn.softmax(logits), LOGITS: logits}


def embeddings_of(last_dense: tuple[Tensor, Tensor] | None, scores: Tensor) -> Tensor | None:
    """What the last dense layer took, given its input and output, if that layer is the one that makes the scores."""
    return last_dense[0] if last_dense and last_dense[1].shape[1:] == scores.shape[1:] else None


def inference_outputs(logits: Tensor, embeddings: Tensor | None) -> dict[str, Tensor]:
    return predictions_of(logits) | ({} if embeddings is None else {EMBEDDINGS: tf.cast(embeddings, tf.float32)})


def classifier_signatures(shape: Shape, has_embeddings: bool) -> dict[str, Signature]:
    outputs = CLASSES, PROBABILITIES, LOGITS, *[EMBEDDINGS] * has_embeddings
    return {
        DEFAULT_SIGNATURE: Signature({IMAGE: tf.TensorSpec((None, *shape), tf.uint8)}, outputs),
        "serving_bytes": Signature({ENCODED_IMAGE: tf.TensorSpec([None], tf.string)}, outputs),
    }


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


@dataclass(frozen=True, eq=False)
class Loss:
    smoothing: float = 0.0
    class_weights: np.ndarray | None = None
    function: Callable[[Tensor, Tensor], Tensor] | None = None  # the user's, in place of the cross-entropy

    @classmethod
    def create(cls, settings: LossSettings, labels: np.ndarray, class_names: Sequence[str]) -> Self:
        """`labels` are those of the training examples."""
        weights = _class_weights(settings.class_weights, labels, class_names) if settings.class_weights else None
        function = _users_loss(settings.loss, len(class_names)) if settings.loss else None
        return cls(settings.label_smoothing, weights, function)

    def _measure(self, outputs: Mapping[str, Tensor], batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        logits, labels = outputs[LOGITS], batch[LABEL]
        classes = logits.shape[1]
        shares = tf.one_hot(labels, classes)
        if OTHER_LABEL in batch:
            shares += batch[OTHER_SHARE][:, None] * (tf.one_hot(batch[OTHER_LABEL], classes) - shares)
            labels = tf.where(batch[OTHER_SHARE] > 0.5, batch[OTHER_LABEL], labels)
        targets = shares * (1 - self.smoothing) + self.smoothing / classes
        entropy = _cross_entropy(targets, logits)
        losses = self.function(targets, logits) if self.function else entropy
        if self.class_weights is not None:
            losses *= tf.reduce_sum(shares * self.class_weights, 1)
        wrong = tf.cast(tf.not_equal(tf.argmax(logits, 1, tf.int32), labels), tf.float32)
        return losses + outputs[PENALTY] if PENALTY in outputs else losses, entropy, wrong

    def objective(self, has_penalty: bool = False) -> Objective:
        """Where more than the cross-entropy is minimised, that is measured too, as `objective`."""
        first = int(not (has_penalty or self.function or self.class_weights is not None))
        metrics = "objective", "cross_entropy", "train_error"
        return Objective("", metrics[first:], lambda outputs, batch: list(self._measure(outputs, batch))[first:])
