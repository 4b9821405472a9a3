"""A model's predictions, computed on all towers."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.compat import Tensor, tf, traced, v1
from cifar10_estimator.data.contract import IMAGE
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.on_device.uploaded import Uploaded
from cifar10_estimator.models.contract import Context, Model, Values
from cifar10_estimator.tasks.contract import LOGITS, Evaluator, scored
from cifar10_estimator.towers.devices import Devices, session_config
from cifar10_estimator.towers.variables import Variables
from cifar10_estimator.towers.vectors import LARGE, group_by_kind

LEAST_EXAMPLES = 2  # not every kernel takes an empty batch, and on one example oneDNN is hundreds of times slower


@contextlib.contextmanager
def in_whole_float32() -> Iterator[None]:
    """For what is compiled and run in here. From the A100 on, a GPU otherwise multiplies in TF32, with ten bits."""
    had_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(had_tf32)


class _Towers(NamedTuple):
    fed: list[Tensor]
    outputs: list[dict[str, Tensor]]


class Predictor:
    """In float32, so that it agrees with the export, unless it is given another `dtype`.

    It has a session of its own, which serves every evaluation, as XLA's programs end with their session.
    """

    rough: "Predictor | None" = None

    def __init__(self, model: Model, devices: Devices, batch_size: int, dtype: Any = tf.float32) -> None:
        self.model, self.devices, self.batch_size, self.dtype = model, devices, batch_size, dtype
        self._lock, self._size = threading.Lock(), LEAST_EXAMPLES
        self._loaded: Values | None = None
        self._pixel_type: Any = None
        shapes = {name: spec.shape for name, spec in model.weights.items()}
        self.vectors = group_by_kind(shapes, lambda name: None, math.inf if devices.xla else LARGE)
        self._traces: dict[Any, Any] = {}  # by the pixels' type

    def tower(self, values: list[Tensor], images: Tensor) -> dict[str, Tensor]:
        """One trace serves every graph, so one compiled program does."""
        if images.dtype not in self._traces:
            shapes = [tf.TensorSpec(each.shape, each.dtype) for each in values]
            specs = shapes, tf.TensorSpec((None, *self.model.shape), images.dtype)
            self._traces[images.dtype] = traced(self._infer, self.devices.xla).get_concrete_function(*specs)
        return self._traces[images.dtype](values, images)

    def _infer(self, values: list[Tensor], images: Tensor) -> dict[str, Tensor]:
        """`values` are the `vectors`."""
        first = self.devices.on_gpus or self.devices.xla
        backend = dataclasses.replace(
            self.devices.backend.computing_in(self.dtype), has_channels_first_ops=first, is_compiled=False
        )
        weights = {name: x for vector, own in zip(self.vectors, values) for name, x in vector.split(own).items()}
        return self.model.apply(weights, {IMAGE: images}, Context(backend)).outputs

    def _build(self, pixel_type: Any) -> None:
        devices = self.devices
        self._pixel_type, self._loaded = pixel_type, None
        with tf.Graph().as_default(), tf.device(devices.host):
            layout = {each.first: each for each in self.vectors}
            homes = devices.towers if devices.on_gpus else [devices.host]
            self._variables = Variables(layout, [dict.fromkeys(layout, device) for device in homes])
            config = session_config(devices)
            config.use_per_session_threads = True  # its caller may wait on a thread of the shared pool
            self._session = v1.Session(config=config)
        self._towers: dict[Uploaded | None, _Towers] = {}

    def _towers_on(self, source: Uploaded | None) -> _Towers:
        """They are fed images, or rows of the `source`."""
        devices, towers = self.devices.towers, _Towers([], [])
        for number, (device, replica) in enumerate(zip(devices, self._variables.replicas * len(devices))):
            with self._session.graph.as_default(), tf.device(device):
                if source:
                    fed = v1.placeholder(tf.int64, (None,))
                    images = source.some_on(number, fed)
                else:
                    images = fed = v1.placeholder(self._pixel_type, (None, *self.model.shape))
                towers.fed.append(fed)
                towers.outputs.append(self.tower([each.read_value() for each in replica.values()], images))
        return towers

    def _run(self, weights: Values, given: np.ndarray, source: Uploaded | None) -> Values:
        pixel_type = np.uint8 if source else given.dtype
        with self._lock, in_whole_float32():
            if self._pixel_type is None or pixel_type != self._pixel_type:
                self._build(pixel_type)
            if source not in self._towers:
                self._towers[source] = self._towers_on(source)
            if weights is not self._loaded:
                self._variables.write(weights, self._session)
                self._loaded = weights
            # Under XLA every slice is filled up to the largest so far, as each size is another program.
            fed, wanted = self._towers[source]
            count, compiled_size = len(given), self._size
            self._size = max(compiled_size if self.devices.xla else LEAST_EXAMPLES, math.ceil(count / len(fed)))
            if missing := len(fed) * self._size - count:
                given = np.concatenate([given, np.zeros((missing, *given.shape[1:]), given.dtype)])
            feeds = dict(zip(fed, np.split(given, len(fed))))
            if self.devices.xla and self._size != compiled_size:  # one tower compiles, and the others load its program
                self._session.run(wanted[0], feeds)
            outputs = self._session.run(wanted, feeds)
        return {name: np.concatenate([each[name] for each in outputs])[:count] for name in outputs[0]}

    def __call__(self, weights: Values, images: np.ndarray) -> Values:
        """All of the model's outputs. The weights are loaded only if they are another object than the last time."""
        return self._run(weights, images, None)

    def in_batches(self, weights: Values, examples: Examples, size: int) -> Iterator[Values]:
        """The same. Images that lie on the towers already are not sent again."""
        if source := examples.pixels.uploaded:
            rows = source.rows_of(examples.index.places)
            return (self._run(weights, rows[start : start + size], source) for start in range(0, len(rows), size))
        return (self(weights, images) for images in examples.batches(size))

    def predict(self, weights: Values, images: np.ndarray) -> Values:
        """The same, by any quicker way that gives the same score."""
        return self(weights, images)

    def predictions(self, weights: Values, examples: Examples) -> Iterator[Values]:
        """A batch at a time."""
        return (self.predict(weights, images) for images in examples.batches(self.batch_size))

    def logits(self, weights: Values, examples: Examples) -> Iterator[np.ndarray]:
        return (found[LOGITS] for found in self.predictions(weights, examples))

    def close(self) -> None:
        """Frees its session. Another call would start a new one."""
        with self._lock:
            if self._pixel_type is not None:
                self._session.close()
            self._pixel_type = self._loaded = None
        if self.rough:
            self.rough.close()

    def evaluate(self, weights: Values, examples: Examples) -> Evaluator:
        return scored(self.model.task, self.logits(weights, examples), examples.labels)


class TwoPassPredictor(Predictor):
    """Faster on a CPU. It runs in 16 bits, and again in float32 where that might change a prediction."""

    rough: Predictor

    def __init__(self, model: Model, devices: Devices, batch_size: int) -> None:
        super().__init__(model, devices, batch_size)
        self.rough = Predictor(model, devices, batch_size, devices.quick_dtype)

    def predict(self, weights: Values, images: np.ndarray) -> Values:
        if not (close_calls := self.model.task.close_calls):
            return self(weights, images)
        found = self.rough(weights, images)
        close = close_calls(found[LOGITS])
        if close.any():
            for name, exact in self(weights, images[close]).items():
                found[name][close] = exact
        return found


def quick_predictor(model: Model, devices: Devices, batch_size: int) -> Predictor:
    has_16_bits = not devices.on_gpus and devices.quick_dtype in (tf.bfloat16, tf.int16)
    return (TwoPassPredictor if has_16_bits else Predictor)(model, devices, batch_size)
