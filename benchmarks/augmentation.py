"""What augmentation costs a CPU's step: python -m benchmarks.augmentation

It times a batch as the host makes it, a batch as a GPU makes it but on the CPU, and the step, in CPU-seconds over all
threads. The two ways differ only in the policies, for which the host has Pillow.
"""

import itertools
import time
from collections.abc import Callable

import numpy as np

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from cifar10_estimator.data.batching.batches import Batches, InputShard
from cifar10_estimator.data.label_kinds import CLASSES
from cifar10_estimator.data.on_device.batches import DeviceBatches
from cifar10_estimator.data.opening import dataset_of
from cifar10_estimator.data.sources.arrays import Arrays, Part
from cifar10_estimator.tools.benchmark import take_steps

STEPS = 20
CASES = [{"num_layers": 20, "auto_augment": policy} for policy in ("randaugment", "trivialaugment")]


def cpu_ms(work: Callable[[int], object]) -> float:
    work(0)  # it may compile
    began = time.process_time()
    for step in range(STEPS):
        work(step)
    return 1000 * (time.process_time() - began) / STEPS


def step_ms(settings: dict) -> float:
    times, left = [], itertools.chain([1] * (2 * STEPS), [0])

    def after_call(_: int) -> int:
        times.append(time.process_time())
        return next(left)

    take_steps(ce.make_config(**settings, synthetic=True), 3 * STEPS, after_call)
    return 1000 * float(np.mean(np.diff(times[STEPS:])))


def compare(settings: dict) -> str:
    config, rng = ce.make_config(**settings), np.random.default_rng(0)
    part = Part(rng.integers(0, 256, (2048, 32, 32, 3), np.uint8), rng.integers(0, 10, 2048))
    dataset, size = dataset_of(Arrays(CLASSES, "0123456789", {"train": part}), config), config.train_batch_size
    batches = Batches(dataset, "train", InputShard(size, 0, size), 0, True, config)
    on_device, step = DeviceBatches(batches, 0, 0), step_ms(settings)
    compiled = tf.function(on_device.batch, jit_compile=True, autograph=False)
    host = cpu_ms(batches)
    device = cpu_ms(lambda n: compiled({name: x[0] for name, x in on_device.chunk(range(n, n + 1)).items()}, None))
    return f"host {host:.1f}, devices' {device:.1f}, step {step:.0f} CPU-ms: {(device - host) / step:+.1%}"


if __name__ == "__main__":
    for case in CASES:
        print(case, compare(case), flush=True)
