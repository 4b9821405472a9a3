"""The kernels as differentiable functions. All are one op, the layer that layer.h describes.

Each function is right by itself. In a graph, it also takes over work from the op that made its input: `moments` reads
what that op can measure as it writes, and a convolution or a pool does the norm, bias or ReLU before it.
The op that was taken over is then dropped, unless something else reads it.
"""

import math
from typing import Any, NamedTuple

from cifar10_estimator.compat import Tensor, tf, v1
from cifar10_estimator.kernels.loading import library

_OP = "ImageLayer"


class Window(NamedTuple):
    kind: str
    size: int
    stride: int
    top: int  # of padding
    left: int
    rows: int  # of the output
    columns: int
    channels: int


class _Input(NamedTuple):
    """relu(batch_norm(x) + shortcut). A list is empty where that part is absent."""

    x: Tensor
    shortcut: list[Tensor]
    norm: list[Tensor]  # scale, offset, mean and variance
    relu: bool = False
    epsilon: float = 0.0


def fits(x: Tensor, shortcut: Tensor | None = None) -> bool:
    are_images = x.dtype == tf.float32 and x.shape.rank == 4 and all(x.shape[1:])
    return are_images and (shortcut is None or shortcut.shape == x.shape)


def _unchanged(x: Tensor) -> Window:
    return Window("average_pool", 1, 1, 0, 0, *x.shape[1:])


def tiles(x: Tensor, size: int, stride: int) -> bool:
    """Whether the windows cover x exactly."""
    return size == stride and not any(side % size for side in x.shape[1:3])


def _sliding(kind: str, x: Tensor, size: int, stride: int, padding: int | None, channels: int) -> Window:
    """Without a `padding`, that is TensorFlow's SAME."""
    if padding is None:
        rows, columns = (math.ceil(side / stride) for side in x.shape[1:3])
        top, left = (max(0, size - 1 - (side - 1) % stride) // 2 for side in x.shape[1:3])
        return Window(kind, size, stride, top, left, rows, columns, channels)
    rows, columns = ((side + 2 * padding - size) // stride + 1 for side in x.shape[1:3])
    return Window(kind, size, stride, padding, padding, rows, columns, channels)


def _arguments(op: Any) -> tuple[_Input, list[Tensor], Window]:
    x, *rest = op.inputs
    shortcut, norm, kernel = (
        [rest.pop(0) for _ in range(op.get_attr(n))] for n in ("n_shortcut", "n_norm", "n_kernel")
    )
    window = Window(*map(op.get_attr, Window._fields))
    return _Input(x, shortcut, norm, op.get_attr("relu"), op.get_attr("epsilon")), kernel, window


def _producer(x: Tensor) -> Any:
    """The op of ours whose main output x is, if that is in the graph under construction."""
    if not tf.is_symbolic_tensor(x) or x.graph is not v1.get_default_graph():
        return None
    return x.op if x.op.type == _OP and x.value_index == 0 else None


def _once(x: Tensor) -> Tensor:
    """x as the layer that took it over gives it, so that it is not worked out twice."""
    return getattr(x, "taken_over_as", x) if _producer(x) else x


def _is_open(x: Tensor) -> bool:
    """Whether x is an activation that nothing reads yet, so that its first reader may work it out instead."""
    return bool(_producer(x)) and getattr(x, "is_activation", False) and not x.consumers()


def _layer(x: Tensor, window: Window, *kernel: Tensor) -> Tensor:
    x = _once(x)
    takes_over = _is_open(x)
    source = _arguments(x.op)[0] if takes_over else _Input(x, [], [])
    result = library().image_layer(**source._asdict(), kernel=kernel, **window._asdict(), n_y=int(takes_over))
    if takes_over:
        x.taken_over_as = result.y[0]
    return result.z


def _activation(source: _Input) -> Tensor:
    y = library().image_layer(**source._asdict(), kernel=[], **_unchanged(source.x)._asdict(), n_y=0).z
    if _producer(y):
        y.is_activation = True
    return y


def conv(x: Tensor, kernel: Tensor, stride: int, padding: int) -> Tensor:
    return _layer(x, _sliding("convolution", x, kernel.shape[0], stride, padding, kernel.shape[3]), kernel)


def conv_transpose(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """The gradient of the SAME convolution by `kernel` with respect to its input, where x is its output's."""
    shape = [x.shape[1] * stride, x.shape[2] * stride, kernel.shape[2]]

    def backward(large: Tensor, kernel: Tensor, small: Tensor) -> Any:
        source = _Input(large, [], [])._asdict()
        return library().image_layer_grad(**source, kernel=[kernel], dz=small, moments=[], dy=[], **window._asdict())

    @tf.custom_gradient
    def transposed(x: Tensor, kernel: Tensor) -> tuple[Tensor, Any]:
        def gradients(dy: Tensor) -> tuple[Tensor, Tensor]:
            return _layer(dy, window, kernel), backward(dy, kernel, x).dkernel[0]

        return backward(unread, kernel, x).dx, gradients

    unread = tf.ensure_shape(tf.zeros([tf.shape(x)[0], *shape]), [x.shape[0], *shape])
    window = _sliding("convolution", unread, kernel.shape[0], stride, None, x.shape[3])
    return transposed(_once(x), kernel)


def pool(kind: str, x: Tensor, size: int, stride: int, padding: int | None) -> Tensor:
    """`kind` is max_pool, or average_pool, which counts the padding as zeros."""
    return _layer(x, _sliding(kind, x, size, stride, padding, x.shape[3]))


def pad_channels(x: Tensor, channels: int) -> Tensor:
    """With zeros, half of them on each side."""
    return _layer(x, _unchanged(x)._replace(channels=channels))


def moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x, and each channel's mean and variance. Go on with this x, and its gradient takes theirs in as it is read."""
    if op := _producer(x):
        return op.outputs[0], op.outputs[1], op.outputs[2]
    return library().image_layer(**_Input(x, [], [])._asdict(), kernel=[], **_unchanged(x)._asdict(), n_y=0)[:3]


def normalise(x: Tensor, norm: list[Tensor], epsilon: float, shortcut: Tensor | None, relu: bool) -> Tensor:
    """`norm` is each channel's scale, offset, mean and variance."""
    return _activation(_Input(_once(x), [] if shortcut is None else [_once(shortcut)], norm, relu, epsilon))


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    ones = tf.ones(x.shape[3])
    return normalise(x, [ones, bias, tf.zeros(x.shape[3]), ones], 0, None, relu=False)


def relu(x: Tensor) -> Tensor:
    x = _once(x)
    return _activation((_arguments(x.op)[0] if _is_open(x) else _Input(x, [], []))._replace(relu=True))


def kernel_gradients(z: Tensor, dz: Tensor) -> Tensor | None:
    """Each example's own gradient of the kernel, if `conv` made z."""
    if not (op := _producer(z)):
        return None
    source, kernel, window = _arguments(op)
    return library().image_layer_kernel_grads(**source._asdict(), kernel=kernel, dz=dz, **window._asdict())


@tf.RegisterGradient(_OP)
def _layer_gradient(op: Any, dz: Tensor, dmean: Tensor, dvariance: Tensor, *dy: Tensor) -> list[Tensor]:
    def is_read(output: Tensor) -> bool:  # if not, its gradient is a tensor of zeros that need never be made
        return not tf.is_symbolic_tensor(output) or bool(output.consumers())

    source, kernel, window = _arguments(op)
    z, mean, variance, *y = op.outputs
    gradients = library().image_layer_grad(
        **source._asdict(),
        kernel=kernel,
        dz=dz,
        moments=[z, mean, dmean, dvariance] if is_read(mean) or is_read(variance) else [],
        dy=dy if any(map(is_read, y)) else [],
        **window._asdict(),
    )
    return tf.nest.flatten(gradients)
