import contextlib
import io
import json
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cifar10_estimator import StepReport, make_config
from cifar10_estimator.cli import main
from cifar10_estimator.cluster.launcher import held_addresses
from cifar10_estimator.compat import tf, v1
from cifar10_estimator.data.examples import Examples, pixels_of_array
from cifar10_estimator.data.label_kinds import CLASSES
from cifar10_estimator.data.opening import dataset_of, read_source
from cifar10_estimator.data.sources.arrays import Arrays, Part
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.models.contract import Context
from cifar10_estimator.models.loading import create_model
from cifar10_estimator.tasks.single_label import SingleLabel
from cifar10_estimator.towers.devices import session_config
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.state import starting_values
from cifar10_estimator.training.step.calls import Calls
from cifar10_estimator.training.step.inputs import Inputs
from tests import rounding, warm

ROOT = Path(__file__).parents[1]
PYTHON = warm.executable()
MAIN, COLD_MAIN = ([python, str(ROOT / "main.py")] for python in (PYTHON, sys.executable))
BATCH_FILES = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]
TINY, TINY_PLAIN = "tests.networks:Tiny", "tests.networks:Plain"
SMOOTH, SMOOTH_PLAIN = "tests.networks:Smooth", "tests.networks:SmoothPlain"
SMOOTH_LARGE = "tests.networks:SmoothLarge"


def with_slow(usual, further):
    """A test's cases. The `further` ones run with `-m slow`, and in CI."""
    return [*usual, *(pytest.param(*(c if isinstance(c, tuple) else [c]), marks=pytest.mark.slow) for c in further)]


def command(*words):
    main([str(word) for word in words])


def cifar_batches():
    """By file name: labels, and images as rows of planes. Each class has a colour."""
    rng = np.random.default_rng(0)
    colours, batches = rng.integers(30, 200, (10, 3, 1)), {}
    for name in BATCH_FILES:
        labels = rng.integers(0, 10, 37 if name == "test_batch" else 40)
        planes = colours[labels] + rng.integers(0, 50, (len(labels), 3, 1024))
        batches[name] = labels, planes.reshape(-1, 3072).astype(np.uint8)
    return batches


def write_cifar_binary(folder):
    folder.mkdir(parents=True)
    for name, (labels, planes) in cifar_batches().items():
        (folder / f"{name}.bin").write_bytes(np.column_stack([labels, planes]).astype(np.uint8).tobytes())


def example_of(features):
    """From bytes, numbers and lists of numbers, without the package's own writer."""

    def feature(value):
        values = value if isinstance(value, list) else [value]
        kind = "bytes" if isinstance(value, bytes) else "float" if isinstance(values[0], float) else "int64"
        return {f"{kind}_list": {"value": list(map(int, values)) if kind == "int64" else values}}

    return tf.train.Example(features={"feature": {n: feature(v) for n, v in features.items()}}).SerializeToString()


def write_records(path, examples):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for example in examples:
            writer.write(example_of(example))


def free_addresses(count):
    with held_addresses(count) as addresses:
        return addresses


def from_arrays(pixels, labels):
    index = Arrays(CLASSES, "0123456789", {"train": Part(pixels, labels.astype(np.int32))}).index
    return Examples(index, pixels_of_array(pixels))


def as_given(config, like=None):
    """All of the data's images, with no subset drawn."""
    dataset = dataset_of(read_source(config, like=like), config, like)
    return Examples(dataset.index, dataset.pixels)


def save_v1(path, values):
    """A checkpoint as TensorFlow 1's Saver writes it."""
    with tf.Graph().as_default(), v1.Session() as session:
        variables = {name: v1.Variable(v1.placeholder(tf.float32, value.shape)) for name, value in values.items()}
        for name, variable in variables.items():
            variable.load(values[name], session)
        return v1.train.Saver(variables).save(session, str(path), write_meta_graph=False)


def encoded(pixels, kind="PNG"):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, kind)
    return content.getvalue()


def slim_example(pixels, label, kind="PNG"):
    return {"image/encoded": encoded(pixels, kind), "image/format": kind.encode(), "image/class/label": label}


class Steps:
    """Takes training steps in a graph, and keeps the state before and after, and each step's outputs."""

    def __init__(self, count=1, start=None, **settings):
        defaults = {"synthetic": "data_dir" not in settings, "num_layers": 8, "train_batch_size": 10, "seed": 1}
        defaults["steps_per_call"] = 1
        self.plan = plan = make_plan(make_config(**defaults | settings))
        inputs = Inputs(plan)
        self.batches = inputs.batches
        self.before = starting_values(plan) | (start or {})
        with tf.Graph().as_default() as self.graph, tf.device(plan.devices.host):
            calls, self.outputs = Calls(inputs), []
            with v1.Session(config=session_config(plan.devices)) as session, contextlib.closing(calls):
                calls.variables.write(self.before, session)
                calls.start(session, 0)
                for _ in range(count):
                    given = calls.arguments(min(1, calls.most_steps(session)), detailed=True)
                    taken = calls.taken(session, session.run(given.fetches, given.feed_dict))
                    self.outputs.append(StepReport(1, 0, taken.history, taken.details))
                self.replicas = [calls.variables.read(session, n) for n in range(len(calls.variables.replicas))]
        self.after = self.replicas[0]

    @property
    def op_types(self):
        """Of the ops within the step's functions."""
        return [node.op for function in self.graph.as_graph_def().library.function for node in function.node_def]

    def assert_reached_by(self, values, names=None):
        """Within the rounding that this network allows."""
        limit = rounding.SMOOTH if self.plan.config.model in (SMOOTH, SMOOTH_PLAIN, SMOOTH_LARGE) else rounding.KINKED
        rounding.assert_same_update(values, self.after, self.before, limit, names)


def unflatten(vector, like, names):
    """A FlatWorker's vector by name: it holds the trainable weights end to end, in the network's order."""
    ends = np.cumsum([like[name].size for name in names])
    return {name: part.reshape(like[name].shape) for name, part in zip(names, np.split(vector, ends))}


def model_named(name, shape=(32, 32, 3), classes=10, kept=None, **settings):
    config = make_config(model=name, **settings)
    return create_model(config, shape, SingleLabel(list(map(str, range(classes))), config), kept)


def infer(model, weights, images):
    """One pass in plain TensorFlow."""
    return model.apply(tf.nest.map_structure(tf.constant, weights), {"image": images}, Context())


def logits_of(network, weights, images):
    return infer(model_of(network), weights, images).outputs["logits"]


def untied(weights):
    """Identity kernels put exact ties into max pooling, where rounding picks among equally right gradients."""
    rng = np.random.default_rng(0)
    return {
        name: value + rng.normal(0, 0.01, value.shape).astype(np.float32) if value.ndim == 4 else value
        for name, value in weights.items()
    }


def assert_same(actual, expected, tolerance=1e-5):
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=tolerance, atol=tolerance, err_msg=name)


def latest(job):
    return checkpoints.newest_whole(Path(job))[1]


def result_of(job):
    return json.loads(Path(job, "result.json").read_text())


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, "the process ended too soon"
        time.sleep(0.02)


def serve(export_dir, signature="serving_default", **inputs):
    loaded = tf.saved_model.load(str(export_dir))
    outputs = loaded.signatures[signature](**{name: tf.constant(value) for name, value in inputs.items()})
    return {name: value.numpy() for name, value in outputs.items()}
