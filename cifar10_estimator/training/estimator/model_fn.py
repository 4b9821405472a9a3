"""The Estimator's model_fn, in its three modes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.compat import EstimatorSpec, ModeKeys, PredictOutput, Tensor, tf, v1
from cifar10_estimator.data.contract import IMAGE, Batch
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.classification import LOGITS, cross_entropy, predictions_of
from cifar10_estimator.models.contract import DEFAULT_SIGNATURE, Context, Values
from cifar10_estimator.towers.inference import Classifier
from cifar10_estimator.towers.variables import GLOBAL_STEP, Variables
from cifar10_estimator.training.calls import Calls
from cifar10_estimator.training.estimator.hooks import LoopHook
from cifar10_estimator.training.loop import Loop
from cifar10_estimator.training.plan import Plan
from cifar10_estimator.training.state import starting_values

Read = Callable[[str], Values]  # a checkpoint, by its path
_MOST_CLASSES_IN_A_MATRIX = 2000


class _Restorer(v1.train.Saver):
    """Restores through NumPy, so that a checkpoint fits any placement and may lack optional state."""

    def __init__(self, saved: dict[str, Any], load: Callable[[Any, Values], None], read: Read) -> None:
        super().__init__(saved, sharded=True)
        self._load, self._read = load, read

    def restore(self, sess: Any, save_path: str) -> None:
        self._load(sess, self._read(save_path))


def _scaffold(saved: dict[str, Any], load: Callable[[Any, Values | None], None], read: Read = checkpoints.read) -> Any:
    nothing_missing = tf.constant([], tf.string)
    return v1.train.Scaffold(
        init_op=tf.no_op(),
        init_fn=lambda _, session: load(session, None),
        ready_op=nothing_missing,
        ready_for_local_init_op=nothing_missing,
        saver=_Restorer(saved, load, read),
    )


def training_spec(plan: Plan, calls: Calls, folder: Path, make_loop: Callable[..., Loop]) -> EstimatorSpec:
    variables = calls.variables

    def load(session: Any, stored: Values | None) -> None:
        plan.strategy.start(session, lambda: variables.write(starting_values(plan, stored), session))

    return EstimatorSpec(
        ModeKeys.TRAIN,
        loss=calls.loss,
        train_op=calls.train_op,
        scaffold=_scaffold({GLOBAL_STEP: variables.step}, load),
        # The chief's hooks run first, so a NaN is reported by the Loop before Estimator sees it.
        training_chief_hooks=[LoopHook(folder, calls, make_loop)],
    )


def _metrics(logits: Tensor, labels: Tensor) -> dict[str, Any]:
    """`confusion` is a matrix. Where that would be too large, `confusion_pairs` has its entries that are not zero."""
    classes, pairs = logits.shape[1], tf.stack([tf.cast(labels, tf.int64), tf.argmax(logits, 1)], 1)
    local = {"trainable": False, "collections": [v1.GraphKeys.LOCAL_VARIABLES]}
    if classes <= _MOST_CLASSES_IN_A_MATRIX:
        counts = v1.Variable(tf.zeros([classes, classes], tf.int64), **local)
        update = counts.scatter_nd_add(pairs, tf.ones_like(labels, tf.int64)).op
        right, total, confusion = tf.linalg.trace(counts), tf.reduce_sum(counts), {"confusion": tf.identity(counts)}
    else:
        seen = v1.Variable(tf.zeros([0], tf.int64), shape=[None], **local)
        update = seen.assign(tf.concat([seen, pairs[:, 0] * classes + pairs[:, 1]], 0)).op
        codes, _, times = tf.unique_with_counts(tf.sort(seen), tf.int64)
        right, total = tf.math.count_nonzero(tf.equal(seen // classes, seen % classes)), tf.size(seen, tf.int64)
        confusion = {"confusion_pairs": tf.stack([codes // classes, codes % classes, times], 1)}
    return {
        name: (value, update) for name, value in ({"accuracy": right / total, "examples": total} | confusion).items()
    }


def confusion_pairs(metrics: Mapping[str, Any]) -> np.ndarray:
    """From an evaluation's metrics: rows of a true class, a predicted one, and how often that happened."""
    if "confusion" not in metrics:
        return metrics["confusion_pairs"]
    return np.column_stack([np.argwhere(metrics["confusion"]), metrics["confusion"][metrics["confusion"] > 0]])


def _inference_spec(classifier: Classifier, features: Batch, labels: Tensor, mode: str, read: Read) -> EstimatorSpec:
    model, images = classifier.model, features[IMAGE]
    if model.is_gan:
        raise UserError("This job holds a GAN, which classifies nothing; load its generator from export/final.")
    # Placeholders mean Estimator.export_saved_model, whose graph has to load in plain TensorFlow.
    is_export = mode == ModeKeys.PREDICT and all(op.type != "IteratorGetNext" for op in images.graph.get_operations())
    is_compiled, loaded = classifier.devices.xla and not is_export, Values()
    layout = {} if is_compiled else {name: (spec.shape, spec.dtype) for name, spec in model.weights.items()}
    variables = Variables(layout, [dict.fromkeys(layout, classifier.devices.host)])
    weights = variables.replicas[0].read(dict)

    def load(session: Any, stored: Values | None) -> None:
        if stored is None:
            raise UserError("There is no checkpoint yet; train first.")
        values = inference_weights(model, stored)
        variables.write(values | {GLOBAL_STEP: stored[GLOBAL_STEP]}, session)
        loaded.update(values if is_compiled else {})

    scaffold = _scaffold(variables.saved if is_export else {GLOBAL_STEP: variables.step}, load, read)
    if is_export:
        logits = model.apply(weights, {IMAGE: images}, Context()).outputs[LOGITS]
    else:
        logits = classifier.compiled_logits(loaded, images) if is_compiled else classifier.logits(weights, images)
    if mode == ModeKeys.PREDICT:
        predictions = predictions_of(logits)
        outputs = {DEFAULT_SIGNATURE: PredictOutput(predictions)}
        return EstimatorSpec(mode, predictions, export_outputs=outputs, scaffold=scaffold)
    labels = tf.cast(labels, tf.int32)
    size = features.get("mean_batch_size", tf.cast(tf.size(labels), tf.float32))
    loss = tf.reduce_sum(cross_entropy(logits, labels)) / size
    return EstimatorSpec(mode, loss=loss, eval_metric_ops=_metrics(logits, labels), scaffold=scaffold)


def inference_spec(
    classifier: Classifier, features: Batch, labels: Tensor, mode: str, read: Read = checkpoints.read
) -> EstimatorSpec:
    """Only the towers leave the host."""
    with tf.device(classifier.devices.host):
        return _inference_spec(classifier, features, labels, mode, read)
