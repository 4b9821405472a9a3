"""A Keras model as a pure function of named weights. Its own variables hold only the first values.

Batch norm and dropout are taken over, since towers must pool the one's moments and share out the other's draws.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.compat.keras import inner_layers, keras, own_weights, seed_states
from cifar10_estimator.models.batch_norm import Moments, Norm, batch_norm
from cifar10_estimator.models.contract import Context

_POLICIES = {tf.float32: "float32", tf.float16: "mixed_float16", tf.bfloat16: "mixed_bfloat16"}


@dataclass
class Pass:
    """One pass through the model, and what it found."""

    context: Context
    examples: int | None
    output: Any = None
    losses: list[Tensor] = field(default_factory=list)
    moments: dict[Any, Moments] = field(default_factory=dict)  # by batch-norm layer
    embeddings: Tensor | None = None  # what the last dense layer took
    assigned: list[str] = field(default_factory=list)  # the weights that some layer changed by itself
    dropouts: int = 0


_current: ContextVar[Pass] = ContextVar("keras_pass")


def _normalise(layer: Any, is_frozen: bool, x: Tensor, training: bool | None) -> Tensor:
    current, shape, is_last = _current.get(), layer.moving_mean.shape, layer.axis % x.shape.rank == x.shape.rank - 1
    measures = training and layer.trainable and not is_frozen and current.context.random is not None
    stored = None if measures else (layer.moving_mean.value, layer.moving_variance.value)
    gamma, beta = (
        layer.gamma.value if layer.scale else tf.ones(shape),
        layer.beta.value if layer.center else tf.zeros(shape),
    )
    x = tf.cast(x if is_last else keras.ops.moveaxis(x, layer.axis, -1), layer.compute_dtype)
    y, moments = batch_norm(current.context, x, Norm(gamma, beta, layer.epsilon, stored))
    if measures:
        current.moments[layer] = moments
    return y if is_last else keras.ops.moveaxis(y, -1, layer.axis)


def _drop(layer: Any, x: Tensor, training: bool | None = False) -> Tensor:
    current = _current.get()
    if not (training and layer.rate and current.context.random):
        return x
    given = layer.noise_shape or [None] * x.shape.rank
    shape = [side or own for side, own in zip(given, x.shape)]
    if len(given) != x.shape.rank or None in shape or shape[0] != current.examples:
        return keras.layers.Dropout.call(layer, x, training)  # its rows are not the examples
    current.dropouts += 1
    return x * current.context.random.dropout_factors(f"dropout{current.dropouts}", shape, layer.rate, x.dtype)


def _dense(layer: Any, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    _current.get().embeddings = x if x.shape.rank == 2 else None
    return type(layer).call(layer, x, *arguments, **keywords)


def _walk(layer: Any, prefix: str, seen: dict[Any, str]) -> dict[Any, str]:
    """Each layer's path. Keras's own paths change when a model is saved and loaded."""
    if layer not in seen:
        seen[layer] = prefix
        for inner in inner_layers(layer):
            _walk(inner, f"{prefix}{inner.name}/", seen)
    return seen


def _is(layer: Any, kind: Any) -> bool:
    return type(layer).call is kind.call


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
        for layer in self._layers:
            self._take_over(layer, freeze)

    def name_of(self, variable: Any) -> str:
        return self._names[id(variable)]

    def _take_over(self, layer: Any, freeze: str) -> None:
        for key, value in list(vars(layer).items()):
            if isinstance(value, tf.Tensor) and hasattr(value, "numpy"):  # a graph cannot use an eager tensor
                setattr(layer, key, value.numpy())
        if _is(layer, keras.layers.BatchNormalization) and layer.built and not getattr(layer, "renorm", False):
            names = map(self.name_of, (layer.moving_mean, layer.moving_variance))
            is_frozen = bool(freeze) and any(re.search(freeze, name) for name in names)
            layer.call = lambda inputs, training=None, mask=None: _normalise(layer, is_frozen, inputs, training)
        elif _is(layer, keras.layers.Dropout):
            layer.call = lambda inputs, training=False: _drop(layer, inputs, training)
        elif _is(layer, keras.layers.Dense):
            layer.call = lambda inputs, *arguments, **keywords: _dense(layer, inputs, *arguments, **keywords)

    @contextmanager
    def _running(self, current: Pass) -> Iterator[None]:
        policies, token = [layer.dtype_policy for layer in self._layers], _current.set(current)
        try:
            for layer in self._layers:
                layer.dtype_policy = _POLICIES[current.context.backend.dtype]
                if isinstance(layer, keras.layers.Normalization):  # it keeps copies of its weights
                    layer.finalize_state()
            yield
        finally:
            _current.reset(token)
            for layer, policy in zip(self._layers, policies):
                layer.dtype_policy = policy

    def __call__(self, weights: Mapping[str, Tensor], pixels: Tensor, context: Context) -> Pass:
        current, random = Pass(context, pixels.shape[0]), context.random
        mapping = [(self.variables[name], value) for name, value in weights.items() if name in self.variables]
        draw = functools.partial(tf.random.stateless_uniform, minval=0, maxval=2**30, dtype=tf.int32)
        # Other seeds for each layer, tower and step.
        seeds = random.draw(draw, "keras", 1, [len(self._seeds), 2])[0] if random else tf.zeros([len(self._seeds), 2])
        others = [*zip(self._seeds, tf.unstack(tf.cast(seeds, self._seeds[0].dtype))), *self._constants]
        with keras.StatelessScope([*mapping, *others], collect_losses=True) as scope, self._running(current):
            given = {name: scope.get_current_value(variable) for name, variable in self.variables.items()}
            current.output = self.model(pixels, training=random is not None)
            current.losses = self.model.losses if random else []
            current.assigned = [n for n, v in self.variables.items() if scope.get_current_value(v) is not given[n]]
        return current
