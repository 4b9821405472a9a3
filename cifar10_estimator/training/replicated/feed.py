"""Brings the towers their input, in chunks of many steps. The next chunk travels while this one is used."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.compat import Tensor, tf, v1
from cifar10_estimator.data.batches import Batches
from cifar10_estimator.data.contract import IMAGE, Batch
from cifar10_estimator.data.on_device import GATHERS
from cifar10_estimator.towers.variables import assign_arrays, unsaved_variable

_MOST_CHUNK_BYTES = 2**25


class Source(NamedTuple):
    """What one slice of the batch is made from, on its tower."""

    chunk: Batch  # each entry is [steps, examples, ...]
    images: Batch  # the whole training set, if it stays on the device


class Feed:
    """Chunk c holds the steps from c × `steps` on."""

    def __init__(
        self, batches: Batches, slices: Sequence[tuple[str, slice]], host: str, most_steps: int, most_bytes: int
    ) -> None:
        """`slices` gives each one's device and rows. A training set of up to `most_bytes` stays on the devices."""
        shape = (batches.example_count, *batches.shape)
        may_stay = math.prod(shape) <= most_bytes and not batches.is_regularised
        self._gather = GATHERS.get(batches.augmentation) if may_stay else None
        self._batches, self._make = batches, batches.choices if self._gather else batches
        template = batches.choices(0) if self._gather else batches.template
        self._dtypes = {name: array.dtype for name, array in template.items()}
        self.steps = max(1, min(most_steps, _MOST_CHUNK_BYTES // sum(array.nbytes for array in template.values())))

        self._images = {}
        for device in dict(slices) if self._gather else ():
            with tf.device(device):
                self._images[device] = unsaved_variable("images", shape, tf.uint8)
        with tf.device(host):
            self._fed = {n: v1.placeholder(each.dtype, (self.steps, *each.shape)) for n, each in template.items()}
        self._uploads: list[Any] = []
        self._swaps: list[Any] = []
        self.sources = [self._source(device, rows, host) for device, rows in slices]
        self._threads, self._current = ThreadPoolExecutor(2, "feed"), -1
        self._made: Future[dict[Tensor, np.ndarray]] = Future()
        self._upcoming: Future[None] = Future()

    def _source(self, device: str, rows: slice, host: str) -> Source:
        chunk = {}
        for name, fed in self._fed.items():
            with tf.device(host):
                # TensorFlow keeps int32 on the host, and pins only the buffers that it allocates itself.
                part = tf.cast(fed[:, rows], tf.int64) if fed.dtype == tf.int32 else fed[:, rows]
                part = tf.raw_ops.DeepCopy(x=part) if part.shape == fed.shape or self.steps == 1 else part
            with tf.device(device):
                upcoming, current = (unsaved_variable(name, part.shape, part.dtype) for _ in range(2))
                self._uploads.append(upcoming.assign(part, read_value=False))
                self._swaps.append(current.assign(upcoming.read_value(), read_value=False))  # it copies nothing
                chunk[name] = current.read_value()
        with tf.device(device):
            return Source(chunk, {IMAGE: self._images[device].read_value()} if self._gather else {})

    def batch(self, source: Source, number: Tensor) -> Batch:
        """On the tower: its slice of the batch of step `number`."""
        row = number % self.steps
        batch = {name: tf.cast(tf.gather(entry, row), self._dtypes[name]) for name, entry in source.chunk.items()}
        if not self._gather:
            return batch
        images = self._gather(source.images[IMAGE], batch)
        return {name: images if name == IMAGE else batch[name] for name in self._batches.template}

    def _make_chunk(self, chunk: int) -> dict[Tensor, np.ndarray]:
        made = [self._make(step) for step in range(chunk * self.steps, (chunk + 1) * self.steps)]
        return {fed: np.stack([each[name] for each in made]) for name, fed in self._fed.items()}

    def _upload(self, session: Any, chunk: int) -> None:
        arrays = self._made.result()
        self._made = self._threads.submit(self._make_chunk, chunk + 1)  # photos are decoded while others travel
        session.run(self._uploads, arrays)

    def start(self, session: Any, step: int) -> None:
        if self._images:
            images = self._batches.all_images()
            assign_arrays(session, [(variable, images) for variable in self._images.values()])
        self._made = self._threads.submit(self._make_chunk, step // self.steps)
        self._upcoming = self._threads.submit(self._upload, session, step // self.steps)

    def advance(self, session: Any, step: int) -> int:
        """Makes the step after `step` others available. Returns how many steps are, from that one on."""
        chunk, row = divmod(step, self.steps)
        if chunk != self._current:
            self._upcoming.result()
            session.run(self._swaps)
            self._current, self._upcoming = chunk, self._threads.submit(self._upload, session, chunk + 1)
        return self.steps - row

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
