"""A Keras model as a Model."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import numpy as np

from cifar10_estimator.compat import Tensor, tf, v1
from cifar10_estimator.compat.keras import before_activation, keras
from cifar10_estimator.config.fields import flag_name
from cifar10_estimator.config.models import KERAS_APPLICATION, KERAS_FILE
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import IMAGE, Batch, Shape
from cifar10_estimator.errors import UserError, as_users_fault, first_line, where_raised
from cifar10_estimator.files import replacing
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.classifying import embeddings_of, last_layer, outputs_over_views, signatures_of
from cifar10_estimator.models.contract import Applied, Context, Model, RandomContext, Role, Values, WeightSpec
from cifar10_estimator.models.declaration import ops_with_gradient
from cifar10_estimator.models.keras.template import Pass, Template, only_output
from cifar10_estimator.tasks.contract import LOGITS, PENALTY, Task

_NEED_OUR_LAYERS = ("per_example_clip", "activation_summaries", "batch_norm_epsilon")
_RESHAPE_OR_AVERAGE = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape", "Pack", "ConcatV2"}
_RESHAPE_OR_AVERAGE |= {"Transpose", "AddV2", "AddN", "Mul", "RealDiv", "Mean", "Sum"}
_SOFTMAX, _SIGMOID = "Softmax", "Sigmoid"
_TINY = 1e-30


def _final_activation(output: Tensor, images: Tensor) -> str:
    """The one that every way from the images to the output ends in, but for reshaping and averaging."""
    ends, seen, frontier = set(), set(), [output.op]
    while frontier:
        if (op := frontier.pop()) not in seen:
            seen.add(op)
            if op.type in _RESHAPE_OR_AVERAGE:
                frontier += [each.op for each in op.inputs]
            elif op.type in (_SOFTMAX, _SIGMOID) or images.op in ops_with_gradient(op.outputs):
                ends.add(op.type)
    return ends.pop() if ends in ({_SOFTMAX}, {_SIGMOID}) else ""


def _are_probabilities(found: Tensor, activation: str) -> bool:
    """Scaled ones are taken for logits."""
    output = np.asarray(found, np.float32)
    return 0 <= output.min() <= output.max() <= 1.001 and (
        activation == _SIGMOID or np.allclose(output.sum(1), 1, 1e-2)
    )


class KerasModel(Model):
    channels_first_fault = "Keras chooses its own layout"

    def __init__(self, model: Any, config: Config, shape: Shape, task: Task) -> None:
        self._config, self.name, self.shape, self.task = config, config.model, shape, task
        for name in _NEED_OUR_LAYERS:
            if getattr(config, name) != getattr(Config, name):
                raise UserError(f"{flag_name(name)} does not apply to a Keras model; drop it.")
        size = "×".join(map(str, shape))
        with as_users_fault(f"--model={self.name} fails on {size} images", "correct the model, or --image-size"):
            if not model.built:
                model(np.zeros((2, *shape), np.float32))
            self._template = Template(model, config.freeze)
            with tf.Graph().as_default():
                stand_ins = {name: v1.placeholder(tf.float32, v.shape) for name, v in self._template.variables.items()}
                context = Context(random=RandomContext(0, tf.constant(0, tf.int64), 0, 2))
                traced = self._template(stand_ins, images := v1.placeholder(tf.float32, (2, *shape)), context)
            self._check(traced)
            self._activation = _final_activation(traced.output, images)
            if self._activation and before_activation(traced.output) is None:
                output = only_output(model(np.random.default_rng(0).uniform(0, 255, (2, *shape)).astype(np.float32)))
                self._activation = self._activation if _are_probabilities(output, self._activation) else ""
        if self._activation:
            self.warnings = [
                f"the model ends in a {self._activation.lower()}, so what goes into that is taken as its logits."
            ]
        self.signatures = signatures_of(self, embeddings_of(traced.last_dense, traced.output) is not None)
        self.objectives = task.objectives(has_penalty=bool(traced.losses))
        reached = ops_with_gradient([traced.output, *filter(tf.is_tensor, traced.losses)])
        trainable = set(map(id, model.trainable_variables))
        specs = {
            name: dataclasses.replace(
                self._spec(name, v, id(v) in trainable), has_gradient=stand_ins[name].op in reached
            )
            for name, v in self._template.variables.items()
        }
        for layer in traced.moments:
            mean, variance = map(self._template.name_of, (layer.moving_mean, layer.moving_variance))
            decay = layer.momentum if config.batch_norm_decay == Config.batch_norm_decay else config.batch_norm_decay
            specs[mean] = dataclasses.replace(specs[mean], role=Role.MEAN, decay=decay)
            specs[variance] = dataclasses.replace(specs[variance], role=Role.VARIANCE, decay=decay, mean=mean)
        self.weights, self.head = specs, last_layer(specs)

    def _check(self, traced: Pass) -> None:
        is_one = tf.is_tensor(traced.output)
        allowed = [[2, self.task.outputs]]
        if self.task.has_classes and self.task.outputs == 2:  # one logit can tell two classes apart
            allowed.append([2, 1])
        if not (is_one and traced.output.shape.rank == 2 and list(traced.output.shape) in allowed):
            found = f"shape {traced.output.shape[1:]} for each image" if is_one else "several outputs"
            raise UserError(
                f"--model={self.name} gives {found}; make it give one logit for each of {self.task.outputs} classes."
            )
        if traced.assigned:
            name = min(traced.assigned)
            raise UserError(
                f"A layer of --model={self.name} changes {name} by itself, which towers cannot share; remove it."
            )

    def _spec(self, name: str, variable: Any, trainable: bool) -> WeightSpec:
        is_trained = trainable and not (self._config.freeze and re.search(self._config.freeze, name))
        if is_trained and variable.constraint is not None:
            raise UserError(f"{name} has a Keras constraint, which the update does not apply; remove it.")
        role = Role.KERNEL if name.endswith("kernel") and len(variable.shape) > 1 else Role.PARAMETER
        first = variable.numpy()  # now, as it is asked for within a graph
        return WeightSpec(tuple(variable.shape), lambda _: first, role if is_trained else Role.FROZEN)

    def training_fault(self, backend: Backend, compiled: bool) -> str:
        for layer in (layer for layer in self._template.layers if compiled and not layer.supports_jit):
            return f"its layer {type(layer).__name__} does not support that"

        @tf.function(autograph=False, jit_compile=compiled)
        def gradients(images: Tensor, step: Tensor, *flat: Tensor) -> list[Tensor]:
            weights = dict(zip(self.weights, flat))
            trained = [weights[name] for name, spec in self.weights.items() if spec.trainable]
            with tf.GradientTape() as tape:
                tape.watch(trained)
                context = Context(backend, self.objectives[0], RandomContext(0, step, 0, 2))
                outputs = self.apply(weights, {IMAGE: images}, context).outputs
            return tape.gradient(outputs, trained, unconnected_gradients="zero")

        specs = [tf.TensorSpec((2, *self.shape), tf.uint8), tf.TensorSpec([], tf.int64)]
        specs += [tf.TensorSpec(spec.shape) for spec in self.weights.values()]
        try:
            gradients.get_concrete_function(*specs)
            if compiled:
                gradients.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")
        except Exception as error:  # the model is the user's own code
            return f"{type(error).__name__}{where_raised(error)} ({first_line(error)})"
        return ""

    def _logits(self, output: Tensor) -> Tensor:
        inside = before_activation(output) if self._activation else output
        logits = tf.cast(output if inside is None else inside, tf.float32)
        if inside is None:
            rest = tf.math.log(tf.maximum(1 - logits, _TINY)) if self._activation == _SIGMOID else 0
            logits = tf.math.log(tf.maximum(logits, _TINY)) - rest
        return logits if logits.shape[1] == self.task.outputs else tf.pad(logits, [(0, 0), (1, 0)])

    def apply(self, weights: Mapping[str, Tensor], batch: Batch, context: Context) -> Applied:
        def classify(images: Tensor) -> tuple[Tensor, Tensor | None]:
            found = self._template(weights, images, context)
            return self._logits(found.output), embeddings_of(found.last_dense, found.output)

        images = tf.cast(batch[IMAGE], tf.float32)
        if context.random is None:
            return Applied(
                outputs_over_views(self, classify, images, self._config.test_time_augmentation, context), {}, {}
            )
        found = self._template(weights, images, context)
        logits = self._logits(found.output)
        statistics: dict[str, Tensor] = {}
        for layer, moments in found.moments.items():
            statistics |= dict(zip(map(self._template.name_of, (layer.moving_mean, layer.moving_variance)), moments))
        penalties = [tf.reduce_sum(tf.cast(each, tf.float32)) for each in found.losses]
        return Applied({LOGITS: logits} | ({PENALTY: tf.reduce_sum(penalties)} if penalties else {}), statistics, {})

    def save(self, path: Path, weights: Values) -> None:
        """As a .keras file. Any weight that is not given has its first value."""
        variables = self._template.variables
        first = {name: variables[name].numpy() for name in weights}
        try:
            for name, value in weights.items():
                variables[name].assign(value)
            with replacing(path) as scratch, catch_warnings(action="ignore"):
                self._template.model.save(scratch)
        except (NotImplementedError, TypeError) as error:
            raise UserError(
                f"Keras cannot save --model={self.name} ({first_line(error)}); give its layers a get_config."
            ) from None
        finally:
            for name, value in first.items():
                variables[name].assign(value)

    def runner(self, path: Path) -> Callable[..., Values]:
        """What `save` wrote, as Keras loads it: a function from `image=` to the logits."""
        own = {type(each).__name__: type(each) for each in self._template.layers}
        with tf.device("/device:CPU:0"), catch_warnings(action="ignore"):
            loaded = keras.saving.load_model(path, own, compile=False, safe_mode=False)
        for layer in Template(loaded, "").layers:
            if layer.compute_dtype in ("float16", "bfloat16"):  # the job is evaluated in float32
                layer.dtype_policy = "float32"

        def run(image: np.ndarray) -> Values:
            with tf.device("/device:CPU:0"):
                return {LOGITS: self._logits(only_output(loaded(np.float32(image)))).numpy()}

        return run

    def keep_source(self, path: Path) -> None:
        if self.name.startswith(KERAS_APPLICATION) or self.name.endswith(KERAS_FILE):
            self.save(path, {})
