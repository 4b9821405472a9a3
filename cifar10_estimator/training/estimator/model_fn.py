"""The Estimator's model_fn, in its three modes."""

from collections.abc import Callable
from typing import Any

from cifar10_estimator.compat import EstimatorSpec, ModeKeys, PredictOutput, Tensor, tf, v1
from cifar10_estimator.data.contract import IMAGE, Batch
from cifar10_estimator.errors import UserError
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.contract import DEFAULT_SIGNATURE, Context, Model, Values
from cifar10_estimator.tasks.contract import LOGITS, Evaluator
from cifar10_estimator.towers.inference import Predictor
from cifar10_estimator.towers.variables import GLOBAL_STEP, Variables
from cifar10_estimator.towers.vectors import Vector
from cifar10_estimator.training.estimator.hooks import LoopHook
from cifar10_estimator.training.step.calls import Calls
from cifar10_estimator.training.trainer import Trainer


class _Restorer(v1.train.Saver):
    """Restores through NumPy, so that a checkpoint fits any placement and may lack optional state."""

    def __init__(self, saved: dict[str, Any], load: Callable[[Any, Values], None]) -> None:
        super().__init__(saved, sharded=True)
        self._load = load

    def restore(self, sess: Any, save_path: str) -> None:
        self._load(sess, checkpoints.read(save_path))


def _scaffold(saved: dict[str, Any], load: Callable[[Any, Values | None], None]) -> Any:
    nothing_missing = tf.constant([], tf.string)
    return v1.train.Scaffold(
        init_op=tf.no_op(),
        init_fn=lambda _, session: load(session, None),
        ready_op=nothing_missing,
        ready_for_local_init_op=nothing_missing,
        saver=_Restorer(saved, load),
    )


def training_spec(trainer: Trainer, calls: Calls, hook: LoopHook) -> EstimatorSpec:
    variables = calls.variables

    def load(session: Any, stored: Values | None) -> None:
        trainer.plan.strategy.start(session, lambda: variables.write(trainer.starting_values(stored), session))

    return EstimatorSpec(
        ModeKeys.TRAIN,
        loss=calls.loss,
        train_op=calls.train_op,
        scaffold=_scaffold({GLOBAL_STEP: variables.step}, load),
        # The chief's hooks run first, so a NaN is reported by the Loop before Estimator sees it.
        training_chief_hooks=[hook],
    )


def _metric_ops(evaluator: Evaluator, logits: Tensor, labels: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """The batch's losses, and the evaluator's metrics as Estimator takes them."""
    losses = tf.numpy_function(evaluator.update, [logits, labels], tf.float64)
    blank = {name: value for name, value in evaluator.metrics().items() if name != "loss"}
    dtypes = [value.dtype for value in blank.values()]
    values = tf.numpy_function(lambda: list(map(evaluator.metrics().get, blank)), [], dtypes)
    return losses, {name: (value, losses.op) for name, value in zip(blank, values)}


def _export_spec(model: Model, images: Tensor) -> EstimatorSpec:
    """For Estimator.export_saved_model, whose graph has to load in plain TensorFlow."""
    layout = {name: Vector({name: spec.shape}, spec.dtype) for name, spec in model.weights.items()}
    variables = Variables(layout, [dict.fromkeys(layout, "")])
    weights = {name: variable.read_value() for name, variable in variables.replicas[0].items()}
    predictions = model.task.predictions(model.apply(weights, {IMAGE: images}, Context()).outputs[LOGITS])
    scaffold = _scaffold(variables.saved, lambda session, stored: variables.write(_trained(model, stored), session))
    outputs = {DEFAULT_SIGNATURE: PredictOutput(predictions)}
    return EstimatorSpec(ModeKeys.PREDICT, predictions, export_outputs=outputs, scaffold=scaffold)


def _trained(model: Model, stored: Values | None) -> Values:
    if stored is None:
        raise UserError("There is no checkpoint yet; train first.")
    return inference_weights(model, stored) | {GLOBAL_STEP: stored[GLOBAL_STEP]}


def inference_spec(predictor: Predictor, features: Batch, labels: Tensor, mode: str) -> EstimatorSpec:
    """The towers run in the predictor's own session."""
    model = predictor.model
    images = features[IMAGE]
    evaluator = predictor.model.task.evaluator()
    if mode == ModeKeys.PREDICT and all(op.type != "IteratorGetNext" for op in images.graph.get_operations()):
        return _export_spec(model, images)
    variables, loaded = Variables({}, [{}]), Values()

    def load(session: Any, stored: Values | None) -> None:
        loaded.update(_trained(model, stored))
        variables.write(loaded, session)

    scaffold = _scaffold(variables.saved, load)
    logits = tf.numpy_function(lambda batch: predictor.predict(loaded, batch)[LOGITS], [images], tf.float32)
    logits.set_shape((None, model.task.outputs))
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, model.task.predictions(logits), scaffold=scaffold)
    losses, metrics = _metric_ops(evaluator, logits, tf.cast(labels, model.task.label_type))
    size = features.get("mean_batch_size", tf.cast(tf.shape(logits)[0], tf.float32))
    loss = tf.cast(tf.reduce_sum(losses), tf.float32) / size
    return EstimatorSpec(mode, loss=tf.reshape(loss, []), eval_metric_ops=metrics, scaffold=scaffold)
