"""Times one method of getting per-example gradients. Run it in a fresh process, for the memory figure."""

import functools
import time
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import IMAGE
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.machine import peak_memory_mb
from cifar10_estimator.models.adapters import ClassifierModel
from cifar10_estimator.models.contract import Context, initial_weights, trainable_shapes
from cifar10_estimator.models.loading import create_model
from cifar10_estimator.per_example.methods import per_example_gradient_norms, per_example_gradients
from cifar10_estimator.reporting.summaries import Summaries
from cifar10_estimator.tasks.contract import LOGITS
from cifar10_estimator.tasks.single_label import SingleLabel, cross_entropy
from cifar10_estimator.towers.devices import choose_devices

_LEAST_SECS, _MOST_RUNS = 1.0, 20


def time_method(config: Config, method: str, batch: int, graph_dir: Path) -> dict[str, Any]:
    """`method` may also be `norms`, or `batch` for the ordinary gradient of the mean loss."""
    dataset = open_dataset(config, config.model)
    model = create_model(config, dataset.spec.shape, SingleLabel(dataset.spec.class_names, config))
    assert isinstance(model, ClassifierModel)
    train = dataset.subsets["train"]
    positions = np.arange(batch) % len(train)
    inputs = (
        initial_weights(model, 0, lambda: [train.read(positions)]),
        train.read(positions),
        train.labels[positions],
    )
    backend = choose_devices(config, warn=False).backend

    def batch_gradient(weights: dict[str, Tensor], images: Tensor, labels: Tensor) -> list[Tensor]:
        logits = model.apply(weights, {IMAGE: images}, Context(backend)).outputs[LOGITS]
        return tf.gradients(
            tf.reduce_mean(cross_entropy(logits, labels)), [weights[n] for n in trainable_shapes(model)]
        )

    references = {"batch": batch_gradient, "norms": functools.partial(per_example_gradient_norms, model.architecture)}
    timed: Any = references.get(method) or functools.partial(per_example_gradients, model.architecture, method=method)
    run = tf.function(lambda *tensors: timed(*tensors), autograph=False)
    tensors = tf.nest.map_structure(tf.constant, inputs)
    summaries = Summaries(graph_dir)
    summaries.graph(run.get_concrete_function(*tensors).graph)
    summaries.close()
    seconds: list[float] = []
    while len(seconds) < 2 or (sum(seconds[1:]) < _LEAST_SECS and len(seconds) <= _MOST_RUNS):
        began = time.perf_counter()
        tf.reshape(tf.nest.flatten(run(*tensors))[0], [-1])[0].numpy()  # waits for a GPU
        seconds.append(time.perf_counter() - began)
    return {"ms_per_example": 1000 * float(np.median(seconds[1:])) / batch, "peak_memory_mb": peak_memory_mb()}
