"""Each example's gradient, or its norm, by any of four methods, in chunks that fit a memory budget."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import GradientMethod
from cifar10_estimator.data.contract import IMAGE
from cifar10_estimator.errors import UserError
from cifar10_estimator.models.adapters import ClassifierModel
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.contract import Context, Tap, masks_in, trainable_shapes
from cifar10_estimator.models.network import Network
from cifar10_estimator.per_example import layerwise
from cifar10_estimator.tasks.contract import LOGITS
from cifar10_estimator.tasks.single_label import cross_entropy
from cifar10_estimator.towers.averaging import run_towers
from cifar10_estimator.towers.devices import choose_backend

DEFAULT_MEMORY_MB = 1024
_MOST_COPIES = 16  # each is a network of its own in the graph

Weights = Mapping[str, Tensor]
Result = Any  # gradients by name, or squared norms


@dataclasses.dataclass(frozen=True)
class _Request:
    method: GradientMethod
    norms_only: bool
    backend: Backend


class _Differentiator:
    def __init__(self, model: ClassifierModel, request: _Request) -> None:
        self._model, self._request, self._wanted = model, request, list(trainable_shapes(model))
        self.chunk = tf.function(self._chunk, autograph=False)

    def _losses(self, images: Tensor, labels: Tensor, weights: Weights, taps: list[Tap] | None = None) -> Tensor:
        context = Context(self._request.backend, taps=taps, unfused=True)
        return cross_entropy(self._model.apply(weights, {IMAGE: images}, context).outputs[LOGITS], labels)

    def _of_one(self, weights: Weights, image: Tensor, label: Tensor) -> list[Tensor]:
        own = {name: tf.identity(value) for name, value in weights.items()}
        loss = self._losses(image[None], label[None], own)
        return tf.gradients(loss, [own[name] for name in self._wanted], unconnected_gradients="zero")

    def _jacobian(self, weights: Weights, images: Tensor, labels: Tensor) -> list[Tensor]:
        sources = [weights[name] for name in self._wanted]
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(sources)
            losses = self._losses(images, labels, weights)
        return tape.jacobian(losses, sources, "zero", parallel_iterations=1, experimental_use_pfor=False)

    def _layerwise(self, weights: Weights, images: Tensor, labels: Tensor) -> list[Tensor]:
        losses = functools.partial(self._losses, images, labels)
        found = layerwise.gradients(losses, weights, self._wanted, self._request.backend)
        return [found[n] if n in found else tf.zeros([tf.shape(labels)[0], *weights[n].shape]) for n in self._wanted]

    def _vectorized(self, weights: Weights, images: Tensor, labels: Tensor) -> list[Tensor]:
        return tf.vectorized_map(lambda pair: self._of_one(weights, *pair), (images, labels), warn=False)

    def _copies(self, weights: Weights, images: Tensor, labels: Tensor) -> list[Tensor]:
        each = (self._of_one(weights, *pair) for pair in zip(tf.unstack(images), tf.unstack(labels)))
        return [tf.stack(rows) for rows in zip(*each)]

    def _chunk(self, weights: Weights, masks: Weights, images: Tensor, labels: Tensor) -> Result:
        method, backend = self._request.method, self._request.backend
        weights = {name: value * masks[name] if name in masks else value for name, value in weights.items()}
        if method is GradientMethod.LAYERWISE and self._request.norms_only:
            losses = functools.partial(self._losses, images, labels)
            return layerwise.squared_norms(losses, weights, self._wanted, backend, masks)
        each = {
            GradientMethod.LAYERWISE: self._layerwise,
            GradientMethod.VECTORIZED: self._vectorized,
            GradientMethod.COPIES: self._copies,
            GradientMethod.JACOBIAN: self._jacobian,
        }[method](weights, images, labels)
        gradients = {name: g * masks[name] if name in masks else g for name, g in zip(self._wanted, each)}
        if not self._request.norms_only:
            return gradients
        return tf.reduce_sum([tf.reduce_sum(tf.square(g), list(range(1, g.shape.rank))) for g in gradients.values()], 0)


class _Traced:
    """What has been traced of one network. It does not keep the network alive."""

    def __init__(self, network: Network) -> None:
        self.model = model = ClassifierModel(cast(Network, weakref.proxy(network)))
        self.differentiator = functools.cache(lambda request: _Differentiator(model, request))


_traced: "weakref.WeakKeyDictionary[Network, _Traced]" = weakref.WeakKeyDictionary()


def _chunk_size(model: ClassifierModel, request: _Request, memory_mb: float) -> int:
    """From an estimate of one example's floats: activations, their gradients, and the weights' gradients."""
    traced = model.declaration
    activations = sum(math.prod(call.output.shape[1:]) for call in traced.calls)
    skips_dense = request.norms_only and request.method is GradientMethod.LAYERWISE
    gradients = sum(
        math.prod(spec.shape)
        for spec in traced.specs.values()
        if spec.trainable and not (skips_dense and len(spec.shape) == 2)
    )
    size = max(1, int(memory_mb * 2**20 / 4 / (4 * activations + gradients)))
    return min(size, _MOST_COPIES) if request.method is GradientMethod.COPIES else size


def _joined(results: Sequence[Result]) -> Result:
    return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)


def _in_chunks(run: Callable[[Tensor, Tensor], Result], images: Tensor, labels: Tensor, size: int) -> Result:
    results: list[Result] = []
    for start in range(0, images.shape[0], size):
        with tf.control_dependencies(tf.nest.flatten(results[-1:])):  # one chunk's memory at a time
            results.append(run(images[start : start + size], labels[start : start + size]))
    return _joined(results)


def _compute(
    network: Network,
    weights: Weights,
    images: Tensor,
    labels: Tensor,
    method: str,
    norms_only: bool,
    memory_mb: float,
    devices: Sequence[str] | None,
) -> Result:
    if method not in list(GradientMethod):
        raise UserError(f"method={method!r} is not known; choose from {', '.join(GradientMethod)}.")
    images, labels = tf.convert_to_tensor(images), tf.cast(labels, tf.int32)
    if images.shape[1:] != network.shape or not images.shape[0] or labels.shape != images.shape[:1]:
        raise UserError(
            f"Images of shape {images.shape} and labels of {labels.shape} do not fit; pass a known number n of "
            f"examples, as [n, {', '.join(map(str, network.shape))}] and [n]."
        )
    traced = _traced[network] = _traced.get(network) or _Traced(network)
    specs = traced.model.weights
    if lacking := specs.keys() - weights.keys():
        raise UserError(f"The weights lack {min(lacking)}; pass those of load_model or create_network.")
    on_gpus = "GPU" in devices[0].upper() if devices else bool(tf.config.get_visible_devices("GPU"))
    backend = choose_backend(network.config, on_gpus, tf.float32, own_kernels=method == GradientMethod.LAYERWISE)
    request = _Request(GradientMethod(method), norms_only, backend)
    differentiator = traced.differentiator(request)

    values = {name: tf.convert_to_tensor(weights[name]) for name in specs}
    masks = {name: tf.convert_to_tensor(mask) for name, mask in masks_in(weights, specs).items()}
    size = _chunk_size(traced.model, request, memory_mb)

    def tower(images: Tensor, labels: Tensor) -> Result:
        return _in_chunks(lambda *chunk: differentiator.chunk(values, masks, *chunk), images, labels, size)

    return _joined(run_towers(tower, devices, images, labels)[0]) if devices else tower(images, labels)


def per_example_gradients(
    network: Network,
    weights: Weights,
    images: Tensor,
    labels: Tensor,
    *,
    method: str = "layerwise",
    memory_mb: float = DEFAULT_MEMORY_MB,
    devices: Sequence[str] | None = None,
) -> dict[str, Tensor]:
    """By trainable variable, each example's gradient of its cross-entropy: [examples, *variable's shape].

    The network runs as at inference, with stored statistics and no dropout, so examples are independent.
    `memory_mb` bounds each device's working memory; the result itself comes on top.
    """
    return _compute(network, weights, images, labels, method, False, memory_mb, devices)


def per_example_gradient_norms(
    network: Network,
    weights: Weights,
    images: Tensor,
    labels: Tensor,
    *,
    method: str = "layerwise",
    memory_mb: float = DEFAULT_MEMORY_MB,
    devices: Sequence[str] | None = None,
) -> Tensor:
    """The norms of `per_example_gradients` over all variables, without holding the gradients: [examples]."""
    return tf.sqrt(_compute(network, weights, images, labels, method, True, memory_mb, devices))
