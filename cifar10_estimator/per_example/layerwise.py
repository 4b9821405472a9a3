"""Each example's gradient from the layers' inputs and output gradients, in one backward pass.

Goodfellow 2015 (arXiv 1510.01799); for convolutions, Rochette et al. 2019 (arXiv 1912.06015).
These functions build graph ops: call them inside a tf.function or a graph.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.errors import UserError
from cifar10_estimator.kernels import ops as kernels
from cifar10_estimator.models.backend import Backend, cut_into_patches
from cifar10_estimator.models.contract import Tap, TapKind

# (weights, a list for the layers to add their taps to) → each example's loss
TappedLosses = Callable[[Mapping[str, Tensor], list[Tap]], Tensor]


class _Use(NamedTuple):
    tap: Tap
    output_gradient: Tensor
    weights: list[str]  # those that the tap's value is made from


def _reachable(start: Tensor, names: Mapping[object, str], barriers: set[object]) -> list[str]:
    """The weights that a tensor depends on, not looking behind the barriers."""
    found, seen, frontier = [], set(barriers), [start]
    while frontier:
        tensor = frontier.pop()
        if tensor.ref() not in seen:
            seen.add(tensor.ref())
            if tensor.ref() in names:
                found.append(names[tensor.ref()])
            else:
                frontier.extend(tensor.op.inputs)
    return found


def _backward(
    losses_of: TappedLosses, weights: Mapping[str, Tensor], wanted: list[str]
) -> tuple[list[_Use], dict[str, Tensor]]:
    own = {name: tf.identity(value) for name, value in weights.items()}
    taps: list[Tap] = []
    losses = losses_of(own, taps)
    names = {own[name].ref(): name for name in wanted}
    if untapped := _reachable(losses, names, {tap.value.ref() for tap in taps}):
        name = min(untapped)
        raise UserError(f"The layerwise method cannot follow how {name} is used; choose the vectorized method.")
    sources = [(tap, _reachable(tap.value, names, set())) for tap in taps]
    sources = [(tap, made_from) for tap, made_from in sources if made_from]
    gradients = tf.gradients(tf.reduce_sum(losses), [tap.output for tap, _ in sources], unconnected_gradients="zero")
    return [_Use(tap, gradient, made_from) for (tap, made_from), gradient in zip(sources, gradients)], own


def _shifted(tap: Tap, x: Tensor) -> list[Tensor]:
    """For each place in the kernel, the input that it meets at each output pixel."""
    size, stride = tap.value.shape[0], tap.stride
    x = tf.pad(x, [(0, 0), (tap.padding,) * 2, (tap.padding,) * 2, (0, 0)])
    rows, columns = (x.shape[axis] - size + 1 for axis in (1, 2))
    # Slices copy whole runs of channels; extract_patches goes element by element.
    return [x[:, i : i + rows : stride, j : j + columns : stride] for i in range(size) for j in range(size)]


def _patches(tap: Tap, x: Tensor) -> Tensor:
    """[examples, output pixels, kernel rows × columns × channels]"""
    lie_apart = tap.value.shape[0] == tap.stride > 1 and not tap.padding
    patches = cut_into_patches(x, tap.stride) if lie_apart else tf.concat(_shifted(tap, x), 3)
    return tf.reshape(patches, [-1, patches.shape[1] * patches.shape[2], patches.shape[3]])


def _of_value(use: _Use, backend: Backend) -> Tensor:
    """[examples, *the tapped value's shape]"""
    tap, dy = use.tap, tf.cast(use.output_gradient, tf.float32)
    if tap.kind is TapKind.TILED:
        return dy
    x = tf.cast(tap.input, tf.float32)
    if tap.kind is TapKind.DENSE:
        return tf.matmul(x[:, :, None], dy[:, None, :])
    shape = tuple(tap.value.shape)
    if tap.kind is TapKind.DEPTHWISE:
        x, dy = backend.as_last(x), backend.as_last(dy)
        x = x if shape[3] == x.shape[3] else tf.repeat(x, shape[3] // x.shape[3], 3)
        return tf.reshape(tf.stack([tf.reduce_sum(each * dy, [1, 2]) for each in _shifted(tap, x)], 1), [-1, *shape])
    if (own := kernels.kernel_gradients(tap.output, dy)) is not None:
        return own
    patches = _patches(tap, backend.as_last(x))
    dy = tf.reshape(backend.as_last(dy), [-1, patches.shape[1], shape[3]])
    return tf.reshape(tf.matmul(patches, dy, transpose_a=True), [-1, *shape])


def _of_weights(use: _Use, own: Mapping[str, Tensor], backend: Backend) -> Iterator[tuple[str, Tensor]]:
    gradients, value = _of_value(use, backend), use.tap.value
    if value is not own[use.weights[0]]:  # made from weights, as a normalised kernel is
        sources = [own[name] for name in use.weights]
        chained = tf.vectorized_map(lambda one: tf.gradients(value, sources, one), gradients, warn=False)
        return zip(use.weights, chained)
    return iter([(use.weights[0], gradients)])


def _summed(uses: list[_Use], own: Mapping[str, Tensor], backend: Backend) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for use in uses:
        for name, gradients in _of_weights(use, own, backend):
            found[name] = found[name] + gradients if name in found else gradients
    return found


def gradients(
    losses_of: TappedLosses, weights: Mapping[str, Tensor], wanted: list[str], backend: Backend
) -> dict[str, Tensor]:
    return _summed(*_backward(losses_of, weights, wanted), backend)


def squared_norms(
    losses_of: TappedLosses,
    weights: Mapping[str, Tensor],
    wanted: list[str],
    backend: Backend,
    masks: Mapping[str, Tensor],
) -> Tensor:
    """A dense layer's gradients are never formed, and each other layer's are dropped once summed."""
    uses, own = _backward(losses_of, weights, wanted)
    counts = Counter(name for use in uses for name in use.weights)
    terms, formed = [], []
    for use in uses:
        name = use.weights[0]
        if use.tap.kind is TapKind.DENSE and counts[name] == 1:
            x, dy = (tf.square(tf.cast(t, tf.float32)) for t in (use.tap.input, use.output_gradient))
            reach = tf.matmul(x, masks[name]) if name in masks else tf.reduce_sum(x, 1, keepdims=True)
            terms.append(tf.reduce_sum(reach * dy, 1))
        else:
            formed.append(use)
    for name, each in _summed(formed, own, backend).items():
        each = tf.reshape(each * masks[name] if name in masks else each, [-1, own[name].shape.num_elements()])
        terms.append(tf.reduce_sum(tf.square(each), 1))
    return tf.reduce_sum(terms, 0)
