"""A classifier's logits, computed on all towers."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from cifar10_estimator.compat import Tensor, tf, v1
from cifar10_estimator.data.contract import IMAGE
from cifar10_estimator.models.classification import LOGITS
from cifar10_estimator.models.contract import Context, Model, Values
from cifar10_estimator.towers.averaging import run_towers
from cifar10_estimator.towers.devices import Devices, session_config
from cifar10_estimator.towers.packing import Bucket
from cifar10_estimator.towers.variables import assign_arrays, unsaved_variable

_T = TypeVar("_T")


def with_filled_batch(function: Callable[[Tensor], _T], batch: Tensor, towers: int = 1) -> _T:
    """Fills a short batch up to two examples a tower, and drops their results.

    Not every kernel takes an empty batch, and on one example oneDNN convolves hundreds of times slower.
    """
    count, rest = tf.shape(batch)[0], batch.shape[1:]
    filled = tf.pad(batch, [(0, tf.maximum(2 * towers - count, 0))] + [(0, 0)] * len(rest))
    filled.set_shape((None, *rest))
    return tf.nest.map_structure(lambda output: output[:count], function(filled))


class Classifier:
    """Always in float32, so that it agrees with the export."""

    def __init__(self, model: Model, classes: int, devices: Devices) -> None:
        self.model, self.classes, self.devices = model, classes, devices
        self._lock = threading.Lock()
        self._compiled: _CompiledTowers | None = None

    def _apply(self, weights: Mapping[str, Tensor], images: Tensor, compiled: bool = False) -> Tensor:
        has_first = self.devices.on_gpus or compiled
        backend = dataclasses.replace(self.devices.backend, dtype=tf.float32, has_channels_first_ops=has_first)
        return self.model.apply(weights, {IMAGE: images}, Context(backend)).outputs[LOGITS]

    def logits(self, weights: Mapping[str, Tensor], images: Tensor) -> Tensor:
        """Builds the towers into the current graph, without XLA."""
        tower, devices = tf.function(self._apply, autograph=False), self.devices.towers

        def on_towers(filled: Tensor) -> Tensor:
            return tf.concat(run_towers(lambda part: tower(weights, part), devices, filled)[0], 0)

        return with_filled_batch(on_towers, images, len(devices))

    def compiled_logits(self, weights: Values, images: Tensor) -> Tensor:
        """Calls towers that outlive the graph. `weights` may be filled in later, but only once.

        Estimator makes a new graph and session for each evaluation, and XLA's programs end with their session.
        """

        def run(images: np.ndarray) -> np.ndarray:
            with self._lock:
                apply = functools.partial(self._apply, compiled=True)
                self._compiled = self._compiled or _CompiledTowers(apply, self.model, self.devices)
                return self._compiled(weights, images)

        return tf.ensure_shape(tf.numpy_function(run, [images], tf.float32), (None, self.classes))


class _CompiledTowers:
    """A session of its own, with the weights on each tower."""

    def __init__(self, apply: Callable[[Mapping[str, Tensor], Tensor], Tensor], model: Model, devices: Devices) -> None:
        self._bucket = bucket = Bucket({name: spec.shape for name, spec in model.weights.items()})
        self._shape, self._size = model.shape, 0
        self._loaded: Values | None = None
        tower = tf.function(lambda flat, images: apply(bucket.unpack(flat), images), autograph=False, jit_compile=True)
        self._variables, self._fed, self._logits = [], [], []
        with tf.Graph().as_default():
            for device in devices.towers:
                with tf.device(device):
                    self._variables.append(unsaved_variable("weights", [sum(bucket.sizes)], tf.float32))
                    self._fed.append(v1.placeholder(tf.uint8, (None, *model.shape)))
                    self._logits.append(tower(self._variables[-1].read_value(), self._fed[-1]))
            config = session_config(devices)
            config.use_per_session_threads = True  # its caller waits on a thread of the shared pool
            self._session = v1.Session(config=config)

    def __call__(self, weights: Values, images: np.ndarray) -> np.ndarray:
        if weights is not self._loaded:
            flat = np.concatenate([np.ravel(weights[name]) for name in self._bucket.shapes])
            assign_arrays(self._session, [(variable, flat) for variable in self._variables])
            self._loaded = weights
        # Every slice is filled up to the largest so far, as each size is another program.
        count, towers, compiled_size = len(images), len(self._fed), self._size
        self._size = max(compiled_size, math.ceil(count / towers))
        filled = np.zeros((towers, self._size, *self._shape), np.uint8)
        filled.reshape(-1, *self._shape)[:count] = images
        feeds = dict(zip(self._fed, filled))
        if self._size != compiled_size:  # one tower compiles, and the others load its program
            self._session.run(self._logits[0], feeds)
        return np.concatenate(self._session.run(self._logits, feeds))[:count]
