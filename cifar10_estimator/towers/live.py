"""Validation on the replicas that train, as a part of their graph."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from cifar10_estimator.compat import Tensor, tf, traced, v1
from cifar10_estimator.data.examples import Examples, aligned_images
from cifar10_estimator.tasks.contract import LOGITS
from cifar10_estimator.towers.inference import LEAST_EXAMPLES, Predictor
from cifar10_estimator.towers.replica import Handles, Replica
from cifar10_estimator.towers.variables import Variables

_MOST_ROUNDS, _MOST_BYTES = 32, 2**26  # of one call

ToWeights = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]  # from the state


class LivePredictor:
    """It runs a Predictor's program, so that is compiled once. A call takes many rounds of a batch over all towers."""

    def __init__(self, predictor: Predictor, variables: Variables, to_weights: ToWeights, count: int) -> None:
        """`count` is the number of examples."""
        self._shape, devices = predictor.model.shape, predictor.devices.towers[: len(variables.handles)]
        self._size = max(LEAST_EXAMPLES, math.ceil(min(count, predictor.batch_size) / len(devices)))
        rounds = math.ceil(count / (self._size * len(devices)))
        most = min(_MOST_ROUNDS, max(1, _MOST_BYTES // (self._size * len(devices) * math.prod(self._shape))))

        def read_weights(handles: Handles) -> list[Tensor]:
            weights = to_weights(Replica(variables.layout, handles, merged=False))
            return [vector.join(weights) for vector in predictor.vectors]

        read = traced(read_weights, predictor.devices.xla)
        self._fed: list[Tensor] = []
        self._logits: list[Tensor] = []
        for handles in variables.handles:
            with tf.device(next(iter(handles.values())).device):
                values, before = read(handles), list[Tensor]()
                for _ in range(math.ceil(rounds / math.ceil(rounds / most))):
                    self._fed.append(v1.placeholder(tf.uint8, (None, *self._shape)))
                    with tf.control_dependencies(before):  # a round's activations are free before the next
                        self._logits += (before := [predictor.tower(values, self._fed[-1])[LOGITS]])
        self._is_compiled = False

    def logits(self, session: Any, examples: Examples) -> Iterator[np.ndarray]:
        room = len(self._fed) * self._size
        for images in examples.batches(room):
            filled = aligned_images(room, self._shape)
            filled[: len(images)], filled[len(images) :] = images, 0
            feeds = dict(zip(self._fed, filled.reshape(-1, self._size, *self._shape)))
            if not self._is_compiled:  # one tower compiles, and the others load its program
                self._is_compiled = session.run(self._logits[0], feeds) is not None
            yield np.concatenate(session.run(self._logits, feeds))[: len(images)]
