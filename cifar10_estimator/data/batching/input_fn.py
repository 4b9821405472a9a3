"""Batches as tf.data pipelines, made ahead of the step that needs them."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.data.batching.batches import Batches
from cifar10_estimator.data.contract import IMAGE, LABEL, Batch, Shape
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.errors import UserError

_PREFETCH = 2
_LARGE_IMAGE_BYTES = 64 * 64 * 3  # above this, work on an image is long enough to gain from threads
# An exception on a tf.data thread reaches the caller only as the text of an OpError.
_faults: list[UserError | OSError] = []


@contextlib.contextmanager
def plain_input_errors() -> Iterator[None]:
    """Raises a fault in the data as itself."""
    try:
        yield
    except tf.errors.OpError:
        if _faults:
            raise _faults[0] from None
        raise
    finally:
        _faults.clear()


def _pipeline(numbers: tf.data.Dataset, make: Callable[[int], Batch], specs: dict[str, Any]) -> tf.data.Dataset:
    """Gives (features, labels), as Estimator takes them."""

    def guarded(number: int) -> list[np.ndarray]:
        try:
            batch = make(number)
        except (UserError, OSError) as error:
            _faults.append(error)
            raise
        return [batch[name] for name in specs]

    def load(number: Tensor) -> tuple[Batch, Tensor]:
        arrays = tf.numpy_function(guarded, [number], [spec.dtype for spec in specs.values()])
        features = {name: tf.ensure_shape(array, specs[name].shape) for name, array in zip(specs, arrays)}
        labels = features.pop(LABEL)
        return features, labels

    # Decoding and resizing release the interpreter lock, so large images gain from threads.
    threads = min(os.cpu_count() or 1, 16) if math.prod(specs[IMAGE].shape[1:]) > _LARGE_IMAGE_BYTES else None
    options = tf.data.Options()
    # There is nothing to tune, and closing a session waits up to a minute for the tuner's sleeping thread.
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    return numbers.map(tf.autograph.experimental.do_not_convert(load), num_parallel_calls=threads).with_options(options)


def training_input(batches: Batches, first_step: Tensor) -> tf.data.Dataset:
    specs = {name: tf.TensorSpec(array.shape, array.dtype) for name, array in batches.template.items()}
    return _pipeline(tf.data.Dataset.range(first_step, tf.int64.max), batches, specs).prefetch(_PREFETCH)


def evaluation_input(examples: Examples, batch_size: int, shape: Shape) -> tf.data.Dataset:
    """Every example once, in order, with a short last batch."""
    count = math.ceil(len(examples) / batch_size)

    def make(number: int) -> Batch:
        positions = np.arange(number * batch_size, min((number + 1) * batch_size, len(examples)))
        return {IMAGE: examples.read(positions), LABEL: examples.labels[positions]}

    @tf.autograph.experimental.do_not_convert
    def with_size(features: dict[str, Tensor], labels: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        # Estimator averages the loss over batches; dividing by this makes that the mean over examples.
        return {**features, "mean_batch_size": tf.constant(len(examples) / count)}, labels

    labels = tf.TensorSpec((None, *examples.labels.shape[1:]), examples.labels.dtype)
    specs = {IMAGE: tf.TensorSpec((None, *shape), tf.uint8), LABEL: labels}
    return _pipeline(tf.data.Dataset.range(count), make, specs).map(with_size).prefetch(_PREFETCH)
