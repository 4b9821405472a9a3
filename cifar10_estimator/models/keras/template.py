"""A Keras model as a pure function of named weights. Its own variables hold only the first values.

Batch norm and dropout are taken over, since towers must pool the one's moments and share out the other's draws.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.compat.keras import augments_images, inner_layers, keras, own_weights, seed_states
from cifar10_estimator.models.backend import is_faulty_in_onednn
from cifar10_estimator.models.batch_norm import Moments, Norm, batch_norm
from cifar10_estimator.models.contract import Context
from cifar10_estimator.models.keras import on_kernels

_POLICIES = {tf.float32: "float32", tf.float16: "mixed_float16", tf.bfloat16: "mixed_bfloat16"}


@dataclass
class Pass:
    """One pass through the model, and what it found."""

    context: Context
    examples: int | None
    output: Any = None
    losses: list[Tensor] = field(default_factory=list)
    moments: dict[Any, Moments] = field(default_factory=dict)  # by batch-norm layer
    last_dense: tuple[Tensor, Tensor] | None = None  # its input and its output
    assigned: list[str] = field(default_factory=list)  # the weights that some layer changed by itself
    dropouts: int = 0


def _normalise(
    current: Pass, layer: Any, is_frozen: bool, inputs: Tensor, training: bool | None = None, mask: Any = None
) -> Tensor:
    shape, is_last = layer.moving_mean.shape, layer.axis in (-1, inputs.shape.rank - 1)
    measures = training and layer.trainable and not is_frozen and current.context.random is not None
    stored = None if measures else (layer.moving_mean.value, layer.moving_variance.value)
    gamma = layer.gamma.value if layer.scale else tf.ones(shape)
    beta = layer.beta.value if layer.center else tf.zeros(shape)
    x = tf.cast(inputs if is_last else keras.ops.moveaxis(inputs, layer.axis, -1), layer.compute_dtype)
    y, moments = batch_norm(current.context, x, Norm(gamma, beta, layer.epsilon, stored))
    if measures:
        current.moments[layer] = moments
    return y if is_last else keras.ops.moveaxis(y, -1, layer.axis)


def _drop(current: Pass, layer: Any, inputs: Tensor, training: bool | None = False) -> Tensor:
    if not (training and layer.rate and current.context.random):
        return inputs
    given = layer.noise_shape or [None] * inputs.shape.rank
    shape = [side or own for side, own in zip(given, inputs.shape)]
    if len(given) != inputs.shape.rank or None in shape or shape[0] != current.examples:
        return keras.layers.Dropout.call(layer, inputs, training)  # its rows are not the examples
    current.dropouts += 1
    factors = current.context.random.dropout_factors(f"dropout{current.dropouts}", shape, layer.rate, inputs.dtype)
    return current.context.backend.multiply(inputs, factors)


def _dense(current: Pass, layer: Any, inputs: Tensor, **keywords: Any) -> Tensor:
    outputs = keras.layers.Dense.call(layer, inputs, **keywords)
    current.last_dense = inputs, outputs
    return outputs


def _convolve(layer: Any, inputs: Tensor, kernel: Any) -> Tensor:
    (down, across), is_last = layer.strides, layer.data_format == "channels_last"
    pixels = inputs[:, ::down, ::across] if is_last else inputs[..., ::down, ::across]
    return keras.ops.conv(pixels, kernel, data_format=layer.data_format)


def _keeping_their_dtype(layers: list[Any]) -> list[Any]:
    """Those that were given float32 or float64 as their own, and those that augment, as some fail in 16 bits."""
    leaves = [each for each in layers if not (inner_layers(each) or isinstance(each, keras.layers.InputLayer))]
    wide = [each for each in layers if each.compute_dtype in ("float32", "float64")]
    pinned = [each for each in wide if each.dtype_policy is not keras.config.dtype_policy()]
    # Loading a file gives every layer a dtype of its own, which tells nothing where they are all alike.
    if len(wide) == len(layers) and len(set(pinned) & set(leaves)) >= 0.9 * len(leaves):
        pinned = []
    return pinned + [each for each in wide if augments_images(each)]


def _walk(layer: Any, prefix: str, seen: dict[Any, str]) -> dict[Any, str]:
    """Each layer's path. Keras's own paths change when a model is saved and loaded."""
    if layer not in seen:
        seen[layer] = prefix
        for inner in inner_layers(layer):
            _walk(inner, f"{prefix}{inner.name}/", seen)
    return seen


def only_output(outputs: Any) -> Any:
    """It may stand alone in a dict or a list."""
    return flat[0] if len(flat := keras.tree.flatten(outputs)) == 1 else outputs


def _is(layer: Any, kind: Any) -> bool:
    return type(layer).call is kind.call


def _eager_tensors(layer: Any) -> dict[str, Any]:
    """Its attributes that a graph could not use, as arrays."""
    return {key: x.numpy() for key, x in vars(layer).items() if isinstance(x, tf.Tensor) and hasattr(x, "numpy")}


class Template:
    def __init__(self, model: Any, freeze: str) -> None:
        self.model, paths = model, _walk(model, "", {})
        self._layers, self._seeds = list(paths), seed_states(list(paths))
        self.variables: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        for variable, path in ((variable, path) for layer, path in paths.items() for variable in own_weights(layer)):
            name = re.sub(r"[^\w.\-/]", "_", path + variable.name, flags=re.ASCII).lstrip("_.-/")
            name = f"{name}_{len(self.variables)}" if name in self.variables else name
            self.variables.setdefault(self._names.setdefault(id(variable), name), variable)
        # A counter or a table of indexes is no weight to train or to save.
        self._constants = [(v, v.numpy()) for v in self.variables.values() if v.dtype != "float32"]
        self.variables = {name: variable for name, variable in self.variables.items() if variable.dtype == "float32"}
        self._freeze, self._keep_dtype = freeze, set(_keeping_their_dtype(self._layers))
        convolutions = [layer for layer in self._layers if type(layer) is keras.layers.Conv2D and layer.built]
        self._subsampling = {each for each in convolutions if is_faulty_in_onednn(each.kernel.shape, max(each.strides))}
        self._arrays = {layer: _eager_tensors(layer) for layer in self._layers}

    @property
    def layers(self) -> list[Any]:
        return self._layers

    def name_of(self, variable: Any) -> str:
        return self._names[id(variable)]

    def _our_call(self, current: Pass, layer: Any) -> Any:
        if _is(layer, keras.layers.BatchNormalization) and layer.built and not getattr(layer, "renorm", False):
            names = map(self.name_of, (layer.moving_mean, layer.moving_variance))
            is_frozen = bool(self._freeze) and any(re.search(self._freeze, name) for name in names)
            return functools.partial(_normalise, current, layer, is_frozen)
        if _is(layer, keras.layers.Dropout):
            return functools.partial(_drop, current, layer)
        if _is(layer, keras.layers.Dense):
            return functools.partial(_dense, current, layer)
        return on_kernels.call_of(current.context.backend, layer)

    @contextmanager
    def _taken_over(self, current: Pass) -> Iterator[None]:
        """The model may still be in the user's hands, so each layer is left as it was found."""
        before = [dict(vars(layer)) for layer in self._layers]
        try:
            for layer in self._layers:
                call = self._our_call(current, layer)
                vars(layer).update(self._arrays[layer] | ({"call": call} if call else {}))
                if layer not in self._keep_dtype:
                    layer.dtype_policy = _POLICIES[current.context.backend.dtype]
                if layer in self._subsampling:
                    vars(layer)["convolution_op"] = functools.partial(_convolve, layer)
                if isinstance(layer, keras.layers.Normalization):  # it keeps copies of its weights
                    layer.finalize_state()
            yield
        finally:
            for layer, attributes in zip(self._layers, before):
                vars(layer).clear()
                vars(layer).update(attributes)

    def __call__(self, weights: Mapping[str, Tensor], pixels: Tensor, context: Context) -> Pass:
        current, random = Pass(context, pixels.shape[0]), context.random
        mapping = [(self.variables[name], value) for name, value in weights.items() if name in self.variables]
        draw = functools.partial(tf.random.stateless_uniform, minval=0, maxval=2**30, dtype=tf.int32)
        # Other seeds for each layer, tower and step.
        seeds = random.draw(draw, "keras", 1, [len(self._seeds), 2])[0] if random else tf.zeros([len(self._seeds), 2])
        others = [*zip(self._seeds, tf.unstack(tf.cast(seeds, self._seeds[0].dtype))), *self._constants]
        with keras.StatelessScope([*mapping, *others], collect_losses=True) as scope, self._taken_over(current):
            given = {name: scope.get_current_value(variable) for name, variable in self.variables.items()}
            current.output = only_output(self.model(pixels, training=random is not None))
            current.losses = self.model.losses if random else []
            current.assigned = [n for n, v in self.variables.items() if scope.get_current_value(v) is not given[n]]
        return current
