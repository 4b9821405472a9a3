"""The layer vocabulary. A network calls these and never sees devices, towers or data formats."""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.kernels import ops as kernels
from cifar10_estimator.models import initializers
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.initializers import Initializer

ZEROS, ONES = initializers.constant(0), initializers.constant(1)
HE = initializers.fan_in(2)


@dataclass(frozen=True)
class WeightSpec:
    shape: tuple[int, ...]
    init: Initializer
    kind: str  # "kernel" and "other" are trained; "frozen" is not; "mean" and "variance" follow the batches
    rate: float = 1.0  # multiplies the learning rate

    @property
    def trainable(self) -> bool:
        return self.kind in ("kernel", "other")

    @property
    def is_statistic(self) -> bool:
        return self.kind in ("mean", "variance")


class Place(NamedTuple):
    """Where a tower's examples stand in the run, so that their randomness is the same on any tower."""

    seed: int
    step: Tensor
    offset: Tensor
    total: int


class Tap(NamedTuple):
    """One use of a weight: enough to get each example's gradient of `value` from `output`'s."""

    kind: str  # "conv", "dense" or "channel"
    value: Tensor
    input: Tensor
    output: Tensor
    stride: int = 1
    padding: int = 0


PoolMoments = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
_P = ParamSpec("_P")


def _layer(
    role: str,
) -> Callable[[Callable[Concatenate["Layers", _P], Tensor]], Callable[Concatenate["Layers", _P], Tensor]]:
    """Marks how a layer treats channels: "mix", "keep" or "flatten". Channel pruning follows these."""

    def decorate(method: Callable[Concatenate["Layers", _P], Tensor]) -> Callable[Concatenate["Layers", _P], Tensor]:
        @functools.wraps(method)
        def call(self: "Layers", /, *args: _P.args, **kwargs: _P.kwargs) -> Tensor:
            return self._call(role, functools.partial(method, self, *args, **kwargs), [*args, *kwargs.values()])

        return call

    return decorate


class Layers:
    """One pass through a network, over weights that are given by name."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        backend: Backend,
        epsilon: float,
        place: Place | None = None,
        pool_moments: PoolMoments | None = None,
        taps: list[Tap] | None = None,
        unfused: bool = False,
    ) -> None:
        """A `place` makes it a training pass. `unfused` spells batch norm out, for per-example gradients."""
        self.training = place is not None
        self._weights, self._backend, self._epsilon = weights, backend, epsilon
        self._place, self._pool_moments, self._taps = place, pool_moments, taps
        self._unfused, self._prefix = unfused, ""
        self._moments: dict[str, tuple[Tensor, Tensor]] = {}  # by the stored mean's name
        self._activations: dict[str, Tensor] = {}

    def _call(self, role: str, layer: Callable[[], Tensor], arguments: list[Any]) -> Tensor:
        return layer()

    def _get(self, name: str, spec: WeightSpec) -> Tensor:
        # A training pass is not given the statistics, as it does not read them.
        return None if spec.is_statistic and self.training else self._weights[self._prefix + name]

    def _tap(self, tap: Tap) -> Tensor:
        if self._taps is not None:
            self._taps.append(tap)
        return tap.output

    def _channel_weight(self, name: str, x: Tensor, init: Initializer, rate: float = 1.0) -> Tensor:
        value = self._get(name, WeightSpec((self.channels(x),), init, "other", rate))
        if self._taps is None:
            return value
        return self._tap(Tap("channel", value, x, tf.tile(value[None], [tf.shape(x)[0], 1])))

    def _batch_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        backend, x = self._backend, tf.cast(x, tf.float32)
        axes = [0, *backend.spatial_axes(x)]
        mean = tf.reduce_mean(x, axes)
        return mean, tf.reduce_mean(tf.square(x - backend.per_channel(tf.stop_gradient(mean), x)), axes)

    def _shared_moments(self, name: str, x: Tensor) -> tuple[Tensor, Tensor]:
        moments = self._moments[self._prefix + name] = self._batch_moments(x)
        return self._pool_moments(*moments) if self._pool_moments else moments

    def _random(self, draw: Callable[..., Tensor], name: str, count: int, shape: list[int]) -> Tensor:
        assert self._place
        seed, step, offset, total = self._place
        key = tf.stack([tf.constant(seed << 32 | zlib.crc32((self._prefix + name).encode()), tf.int64), step])
        return tf.slice(draw([total, *shape], key, alg="philox"), [offset] + [0] * len(shape), [count, *shape])

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Puts `name/` before the names of the layers inside."""
        outer = self._prefix
        self._prefix = f"{outer}{name}/"
        try:
            yield
        finally:
            self._prefix = outer

    def channels(self, x: Tensor) -> int:
        return self._backend.channels(x)

    def record(self, name: str, x: Tensor) -> Tensor:
        """Offers x to --activation-summaries."""
        self._activations[self._prefix + name] = x
        return x

    def weight(self, name: str, shape: tuple[int, ...], init: Initializer = ZEROS, trainable: bool = True) -> Tensor:
        """A float32 weight for use in your own ops."""
        return self._get(name, WeightSpec(tuple(shape), init, "other" if trainable else "frozen"))

    def per_channel(self, name: str, x: Tensor, init: Initializer = ZEROS, rate: float = 1.0) -> Tensor:
        """A learned number for each channel, shaped to broadcast against x."""
        return self._backend.per_channel(self._channel_weight(name, x, init, rate), x)

    @_layer("mix")
    def conv(
        self,
        name: str,
        x: Tensor,
        channels: int,
        size: int = 3,
        stride: int = 1,
        *,
        bias: bool = False,
        init: Initializer = HE,
        trainable: bool = True,
        input_moment: Tensor | None = None,
    ) -> Tensor:
        """Pads (size - 1) // 2 on every side.

        Given its input's second moment, the kernel is normalised to give outputs of unit variance.
        """
        inputs, padding = self.channels(x), (size - 1) // 2
        spec = WeightSpec((size, size, inputs, channels), init, "kernel" if trainable else "frozen")
        kernel = self._get(f"{name}/kernel", spec)
        if input_moment is not None:
            kernel *= self._get(f"{name}/input_scale", WeightSpec((inputs,), ONES, "other"))[:, None]
            moment = tf.reshape(input_moment, [-1, 1])
            kernel *= tf.math.rsqrt(tf.reduce_sum(tf.square(kernel) * moment, [0, 1, 2]) + 1e-8)
        y = self._tap(Tap("conv", kernel, x, self._backend.convolve(x, kernel, stride, padding), stride, padding))
        return self.bias(name, y) if bias else y

    def deconv(
        self, name: str, x: Tensor, channels: int, size: int = 4, stride: int = 2, *, init: Initializer = HE
    ) -> Tensor:
        """A transposed convolution, which makes the image `stride` times larger."""
        kernel = self._get(f"{name}/kernel", WeightSpec((size, size, self.channels(x), channels), init, "kernel"))
        kernel = tf.cast(tf.transpose(kernel, [0, 1, 3, 2]), x.dtype)
        sides = [x.shape[axis] * stride for axis in self._backend.spatial_axes(x)]

        def transposed(x: Tensor, layout: str) -> Tensor:
            shape = [*sides, channels] if layout == "NHWC" else [channels, *sides]
            y = tf.nn.conv2d_transpose(x, kernel, [tf.shape(x)[0], *shape], stride, "SAME", layout)
            return tf.ensure_shape(y, [x.shape[0], *shape])

        return self._backend.in_layout(transposed, x)

    @_layer("mix")
    def dense(self, name: str, x: Tensor, units: int, *, bias: bool = True, init: Initializer = HE) -> Tensor:
        if x.shape.rank != 2:
            raise ValueError(f"the dense layer {name} got shape {x.shape}; flatten or global_pool first")
        kernel = self._get(f"{name}/kernel", WeightSpec((x.shape[1], units), init, "kernel"))
        y = self._tap(Tap("dense", kernel, x, tf.matmul(x, tf.cast(kernel, x.dtype))))
        return self.bias(name, y) if bias else y

    @_layer("keep")
    def bias(self, name: str, x: Tensor, init: Initializer = ZEROS) -> Tensor:
        return self._backend.add_bias(x, self._channel_weight(f"{name}/bias", x, init))

    @_layer("keep")
    def norm(
        self,
        name: str,
        x: Tensor,
        *,
        shortcut: Tensor | None = None,
        relu: bool = False,
        scale: bool = True,
        offset: bool = True,
    ) -> Tensor:
        """Batch norm; then `shortcut` is added and ReLU applied, in the same pass where the device can."""
        backend, shape, epsilon = self._backend, (self.channels(x),), self._epsilon
        gamma = self._channel_weight(f"{name}/gamma", x, ONES) if scale else tf.ones(shape)
        beta = self._channel_weight(f"{name}/beta", x, ZEROS) if offset else tf.zeros(shape)
        mean_name = f"{name}/moving_mean"
        mean = self._get(mean_name, WeightSpec(shape, ZEROS, "mean"))
        variance = self._get(f"{name}/moving_variance", WeightSpec(shape, ONES, "variance"))

        if x.shape.rank == 2 or self._pool_moments or self._unfused:
            if self.training:
                mean, variance = self._shared_moments(mean_name, x)
            gain = gamma * tf.math.rsqrt(variance + epsilon)
            y = (x - backend.per_channel(mean, x)) * backend.per_channel(gain, x) + backend.per_channel(beta, x)
        elif not self.training:
            y = backend.fused_norm(x, gamma, beta, epsilon, (mean, variance))[0]
        elif backend.own_kernels and kernels.fits(x) and (shortcut is None or shortcut.shape == x.shape):
            y, mean, variance = kernels.batch_norm(x, gamma, beta, shortcut, epsilon, relu)
            self._moments[self._prefix + mean_name] = mean, variance
            return y
        else:
            y, mean, variance = backend.fused_norm(x, gamma, beta, epsilon, None)
            self._moments[self._prefix + mean_name] = mean, variance
        y = y if shortcut is None else y + shortcut
        return tf.nn.relu(y) if relu else y

    @_layer("keep")
    def center(self, name: str, x: Tensor) -> Tensor:
        """Subtracts each channel's mean: the batch's in training, the stored one otherwise."""
        mean = self._get(f"{name}/ma_mu", WeightSpec((self.channels(x),), ZEROS, "mean"))
        if self.training:
            mean = self._shared_moments(f"{name}/ma_mu", x)[0]
        return x - self._backend.per_channel(mean, x)

    @_layer("keep")
    def relu(self, x: Tensor, leak: float = 0.0) -> Tensor:
        return tf.nn.leaky_relu(x, leak) if leak else tf.nn.relu(x)

    @_layer("keep")
    def max_pool(self, x: Tensor, size: int = 2, stride: int = 2) -> Tensor:
        return self._backend.max_pool(x, size, stride)

    @_layer("keep")
    def average_pool(self, x: Tensor, size: int = 2, stride: int = 2) -> Tensor:
        return self._backend.in_layout(lambda x, layout: tf.nn.avg_pool2d(x, size, stride, "SAME", layout), x)

    @_layer("keep")
    def global_pool(self, x: Tensor, maximum: bool = False) -> Tensor:
        return (tf.reduce_max if maximum else tf.reduce_mean)(x, self._backend.spatial_axes(x))

    @_layer("flatten")
    def flatten(self, x: Tensor) -> Tensor:
        """In row, column, channel order whatever the data format, so that checkpoints move freely."""
        return tf.reshape(self._backend.as_last(x), [-1, math.prod(x.shape[1:])])

    def unflatten(self, x: Tensor, rows: int, columns: int) -> Tensor:
        return self._backend.from_last(tf.reshape(x, [-1, rows, columns, x.shape[1] // (rows * columns)]))

    @_layer("keep")
    def dropout(self, name: str, x: Tensor, rate: float = 0.5) -> Tensor:
        if not self.training:
            return x
        shape = list(self._backend.as_last(x).shape[1:])
        # Raw bits: XLA makes floats of them differently from TensorFlow's own kernels.
        bits = functools.partial(tf.random.stateless_uniform, minval=None, maxval=None, dtype=tf.int32)
        kept = self._random(bits, name, x.shape[0], shape) >= round((rate - 0.5) * 2**32)
        return x * self._backend.from_last(tf.cast(kept, x.dtype) / (1 - rate))

    def pad_channels(self, x: Tensor, channels: int) -> Tensor:
        """Widens x with zero channels, equally on both sides."""
        extra = channels - self.channels(x)
        return self._backend.pad(x, channels=(extra // 2, extra - extra // 2))

    def local_response_norm(self, x: Tensor, radius: int, bias: float, alpha: float, beta: float) -> Tensor:
        # The window sum as a 1×1 convolution: tf.nn.lrn is slow on CPUs and has no channels first.
        index = tf.range(self.channels(x))
        window = tf.cast(tf.abs(index[:, None] - index) <= radius, tf.float32)[None, None] * alpha
        wide = tf.cast(x, tf.float32)
        energy = self._backend.convolve(tf.square(wide), window, 1, 0) + bias
        return tf.cast(wide * tf.exp(-beta * tf.math.log(energy)), x.dtype)
