"""Exports side by side: accuracy, non-zero weights, bytes and latency, each measured on the export itself."""

import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.compat import tf
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.exports import litert
from cifar10_estimator.exports.zeros import Zeros
from cifar10_estimator.files import plain_path
from cifar10_estimator.tasks.contract import LOGITS, Task, scored

_ROUNDS, _CALLS = 15, 5
_MOST_SECONDS = 20  # a large model gets fewer rounds and calls
_BATCH = 100

Classify = Callable[[np.ndarray], Any]


class Comparison(NamedTuple):
    """Both are by the exports' names."""

    figures: dict[str, dict[str, float]]
    layers: dict[str, dict[str, dict[str, float]]]  # as in Zeros


def _load(path: Path) -> Classify:
    if path.is_file():
        run = litert.runner(path.read_bytes())
        return lambda images: run(image=images)[LOGITS]
    loaded = tf.saved_model.load(str(plain_path(path)))
    return lambda images: loaded.signatures["serving_default"](image=tf.constant(images))[LOGITS].numpy()


def _score(classify: Classify, examples: Examples, task: Task) -> dict[str, float]:
    evaluator = scored(task, map(classify, examples.batches(_BATCH)), examples.labels)
    return {task.best.name: float(evaluator.metrics()[task.best.name])} if task.best else {}


def _latencies(classifiers: Mapping[str, Classify], images: np.ndarray) -> dict[str, float]:
    """Median milliseconds a call. The models take turns, so that a drifting machine slows them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in classifiers}
    for classify in classifiers.values():
        classify(images)  # the first call of a size allocates
    for _ in range(_ROUNDS):
        for name, classify in classifiers.items():
            for _ in range(_CALLS):
                began = time.perf_counter()
                classify(images)
                seconds[name].append(time.perf_counter() - began)
                if seconds[name][-1] > _MOST_SECONDS / _ROUNDS:
                    break
        if sum(map(sum, seconds.values())) > _MOST_SECONDS:
            break
    return {name: 1000 * float(np.median(each)) for name, each in seconds.items()}


def compare(exports: Mapping[str, tuple[Path, Zeros]], examples: Examples, task: Task) -> Comparison:
    figures, layers, classifiers = {}, {}, {}
    for name, (path, zeros) in exports.items():
        content = [file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()]
        classifiers[name] = _load(path)
        nonzero_weights, layers[name] = zeros
        figures[name] = {
            **_score(classifiers[name], examples, task),
            "nonzero_weights": nonzero_weights,
            "bytes": sum(map(len, content)),
            "compressed_bytes": sum(len(zlib.compress(part)) for part in content),
        }
    for batch in (1, _BATCH):
        images = examples.read(np.arange(batch) % len(examples))
        for name, milliseconds in _latencies(classifiers, images).items():
            figures[name][f"latency_ms_batch_{batch}"] = milliseconds
    return Comparison(figures, layers)
