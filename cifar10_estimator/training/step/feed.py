"""Brings the towers their input, in chunks of many steps. The next chunk travels while this one is used."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.compat import Tensor, tf, v1
from cifar10_estimator.data.contract import Batch
from cifar10_estimator.data.on_device.batches import CHOICES, OTHER_IMAGE, DeviceBatches
from cifar10_estimator.towers.variables import assign_arrays, fed_variable
from cifar10_estimator.training.plan import Plan
from cifar10_estimator.training.step.inputs import Inputs

_MOST_CHUNK_BYTES = 2**25
_MOST_SHARED_STEPS, _MOST_SHARED_BYTES = 10, 2**22  # where towers share the host's memory, more gains nothing


class Source(NamedTuple):
    """What one slice of the batch is made from, on its tower. Tensors let one compiled program serve every tower."""

    chunk: Batch  # each entry is [steps, examples, ...]
    images: Tensor | None  # the whole training set, if it stays on the device
    tower: Tensor
    start: Tensor  # the slice's first row in the batch
    seed: Tensor
    number: Tensor | None = None  # of the batch, if that is not the step's


Sources = list[list[Source]]  # for each tower, one for each round of gradient accumulation


def batch_of(inputs: Inputs, source: Source, step: Tensor) -> Batch:
    """On the tower: its slice of the batch that follows `step` others."""
    batch, template = {}, inputs.batches.template
    for name, entry in source.chunk.items():
        steps, number = entry.shape[0], step if source.number is None else source.number
        own = entry[0] if steps == 1 else tf.gather(entry, number % steps)
        batch[name] = tf.cast(own, template[name].dtype) if own.dtype == tf.int64 and name in template else own
    return inputs.on_device.batch(batch, source.images) if CHOICES in batch and inputs.on_device else batch


def _sources(plan: Plan, chunk: Batch, moved: Callable[[str, Tensor], Tensor] = lambda name, part: part) -> Sources:
    """`moved` is called on a tower's device, with its part of an entry."""

    def source(tower: int, rows: slice) -> Source:
        from_end = slice(plan.split.shard.size - rows.stop, plan.split.shard.size - rows.start)
        with tf.device(plan.devices.host):
            parts = {name: x[:, from_end if name == OTHER_IMAGE else rows] for name, x in chunk.items()}
            # TensorFlow keeps int32 on the host.
            parts = {name: tf.cast(x, tf.int64) if x.dtype == tf.int32 else x for name, x in parts.items()}
        with tf.device(plan.devices.towers[tower]):
            own = {name: moved(name, part) for name, part in parts.items()}
            return Source(own, None, *(tf.constant(each, tf.int64) for each in (tower, rows.start, plan.seed)))

    return [[source(tower, rows) for rows in own] for tower, own in enumerate(plan.split.tower_rows)]


def sources_of(inputs: Inputs, batch: Batch) -> Sources:
    """For one step on a batch that is given. Entries that the plan's batches lack are ignored."""
    plan, template = inputs.plan, inputs.batches.template
    with tf.device(plan.devices.host):
        chunk = {
            name: tf.ensure_shape(batch[name], each.shape)[None] for name, each in template.items() if name in batch
        }
    return _sources(plan, chunk)


class Feed:
    """Chunk c holds the batches from c × `steps` on."""

    def __init__(self, inputs: Inputs, counter: Any = None) -> None:
        """`counter` is the variable that numbers the batches, if the steps do not."""
        plan, devices, on_device = inputs.plan, inputs.plan.devices, inputs.on_device
        self._host, self._batches, self._on_device = devices.host, inputs.batches, on_device
        template = (
            {n: x[0] for n, x in on_device.chunk(range(1), True).items()} if on_device else self._batches.template
        )
        most_steps = plan.steps_per_call if plan.steps_per_call > 1 or not devices.towers_gather else _MOST_SHARED_STEPS
        most_bytes = _MOST_CHUNK_BYTES if devices.are_apart else _MOST_SHARED_BYTES
        self.steps = max(1, min(most_steps, most_bytes // sum(array.nbytes for array in template.values())))

        with tf.device(devices.host):
            self._fed = {n: v1.placeholder(each.dtype, (self.steps, *each.shape)) for n, each in template.items()}
            number = None if counter is None else counter.read_value()
        self._uploads: list[Any] = []
        self._swaps: list[Any] = []
        self._images: list[Any] = []
        self.sources: Sources = []
        for tower, own in enumerate(_sources(plan, self._fed, self._buffered)):
            with tf.device(devices.towers[tower]):
                images = self._kept_images(on_device, tower) if on_device and on_device.stays else None
            self.sources.append([source._replace(images=images, number=number) for source in own])
        self._threads, self._current = ThreadPoolExecutor(2, "feed"), -1
        self._made: Future[dict[Tensor, np.ndarray]] = Future()
        self._upcoming: Future[None] = Future()
        self.waited_secs = 0.0  # in the last `advance`

    def _kept_images(self, on_device: DeviceBatches, tower: int) -> Tensor:
        if on_device.uploaded:
            self._images.append(v1.Variable(on_device.uploaded.all_on(tower), trainable=False, collections=[]))
        else:
            assert on_device.images is not None
            self._images.append(fed_variable("images", on_device.images.shape, tf.uint8))
        return self._images[-1].read_value()

    def _buffered(self, name: str, part: Tensor) -> Tensor:
        if part.dtype == self._fed[name].dtype and (part.shape == self._fed[name].shape or self.steps == 1):
            with tf.device(self._host):  # TensorFlow pins only the buffers that it allocates itself
                part = tf.raw_ops.DeepCopy(x=part)
        upcoming, current = (fed_variable(name, part.shape, part.dtype) for _ in range(2))
        self._uploads.append(upcoming.assign(part, read_value=False))
        self._swaps.append(current.assign(upcoming.read_value(), read_value=False))  # it copies nothing
        return current.read_value()

    def _make_chunk(self, chunk: int) -> dict[Tensor, np.ndarray]:
        steps = range(chunk * self.steps, (chunk + 1) * self.steps)
        if self._on_device:
            return {self._fed[name]: entry for name, entry in self._on_device.chunk(steps).items()}
        made = list(map(self._batches, steps))
        stack = np.stack if self.steps > 1 else lambda alone: alone[0][None]
        return {fed: stack([each[name] for each in made]) for name, fed in self._fed.items()}

    def _upload(self, session: Any, chunk: int) -> None:
        arrays = self._made.result()
        self._made = self._threads.submit(self._make_chunk, chunk + 1)  # photos are decoded while others travel
        session.run(self._uploads, arrays)

    def start(self, session: Any, number: int) -> None:
        if self._on_device and self._on_device.uploaded:
            session.run([variable.initializer for variable in self._images])
        elif self._on_device and self._on_device.images is not None:
            assign_arrays(session, [(variable, self._on_device.images) for variable in self._images])
        self._made = self._threads.submit(self._make_chunk, number // self.steps)
        self._upcoming = self._threads.submit(self._upload, session, number // self.steps)

    def advance(self, session: Any, number: int) -> int:
        """Makes the batch after `number` others available. Returns how many batches are, from that one on."""
        chunk, row = divmod(number, self.steps)
        began, self.waited_secs = time.perf_counter(), 0.0
        if chunk != self._current:
            self._upcoming.result()
            self.waited_secs = time.perf_counter() - began
            session.run(self._swaps)
            self._current, self._upcoming = chunk, self._threads.submit(self._upload, session, chunk + 1)
        return self.steps - row

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
