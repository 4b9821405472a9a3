"""TensorFlow and Estimator, made to fit together. Every use of a private name of either lives in this folder."""

import contextlib
import copy
import errno
import importlib
import importlib.util
import itertools
import logging
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from cifar10_estimator.errors import UserError

SUPPORTED_TENSORFLOW = "2.22"
_OURS = "cifar10_"

Tensor = Any

# Someone who set the log level wants to see the logs.
_QUIET = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# TensorFlow leaves oneDNN off on AVX2 processors, and rebuilds its primitives at every step there.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE", "false")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drops what native code writes to standard error, as some of it ignores the log level."""
    if not _QUIET:
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)


def check_version(version: str) -> None:
    if not version.startswith(SUPPORTED_TENSORFLOW + "."):
        raise UserError(
            f"TensorFlow {version} is not supported; run: pip install 'tensorflow=={SUPPORTED_TENSORFLOW}.*'"
        )


def _make_estimator_importable() -> None:
    exports: Any = importlib.import_module("tensorflow.python.util.tf_export")
    exports.ESTIMATOR_API_NAME = "estimator"
    names = exports._Attributes
    exports.API_ATTRS["estimator"] = names("_estimator_api_names", "_estimator_api_constants")
    exports.API_ATTRS_V1["estimator"] = names("_estimator_api_names_v1", "_estimator_api_constants_v1")

    sys.modules["tensorflow.python.distribute.estimator_training"] = importlib.import_module(f"{__name__}.coordinator")

    # The package's own __init__ imports TPU modules that no longer exist, so it must not run.
    if "tensorflow_estimator" not in sys.modules:
        spec = importlib.util.find_spec("tensorflow_estimator")
        if spec is None:
            raise UserError("tensorflow-estimator is missing; run: pip install tensorflow-estimator==2.15.0")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)


with quietly():
    import tensorflow as tf

    check_version(tf.__version__)
    _make_estimator_importable()
    from tensorflow_estimator.python.estimator.estimator import Estimator as Estimator
    from tensorflow_estimator.python.estimator.export.export import ServingInputReceiver as ServingInputReceiver
    from tensorflow_estimator.python.estimator.export.export_output import PredictOutput as PredictOutput
    from tensorflow_estimator.python.estimator.exporter import Exporter as Exporter
    from tensorflow_estimator.python.estimator.mode_keys import ModeKeys as ModeKeys
    from tensorflow_estimator.python.estimator.model_fn import EstimatorSpec as EstimatorSpec
    from tensorflow_estimator.python.estimator.run_config import RunConfig as RunConfig
    from tensorflow_estimator.python.estimator.training import EvalSpec as EvalSpec
    from tensorflow_estimator.python.estimator.training import TrainSpec as TrainSpec
    from tensorflow_estimator.python.estimator.training import train_and_evaluate as train_and_evaluate

_levels = {log: log.level for log in (tf.get_logger(), logging.getLogger("absl")) if _QUIET}
for _log in _levels:
    _log.setLevel(logging.ERROR)

v1 = tf.compat.v1


def restore_log_levels() -> None:
    """For a program that drives Estimator itself, and so reads its log. A level that it has set since is kept."""
    for log, level in _levels.items():
        if log.level == logging.ERROR:
            log.setLevel(level)


@contextlib.contextmanager
def plain_file_errors(path: object) -> Iterator[None]:
    """TensorFlow reports a full disk as it does a lack of memory. This raises the system's own error instead."""
    try:
        yield
    except tf.errors.OpError as error:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO):
            if os.strerror(number) in error.message:
                raise OSError(number, os.strerror(number), str(path)) from None
        raise


class OneProcessConfig(RunConfig):
    """Hides TF_CONFIG from Estimator: cluster/ starts the servers, and each task drives its own session."""

    def __init__(self, target: str, **settings: Any) -> None:
        self._target = target
        hidden = os.environ.pop("TF_CONFIG", None)
        try:
            super().__init__(save_summary_steps=0, log_step_count_steps=None, **settings)
        finally:
            if hidden is not None:
                os.environ["TF_CONFIG"] = hidden

    @property
    def master(self) -> str:
        return self._target


def _without_optimisers(config: Any) -> Any:
    """They cost more than they gain on a small graph, or on a few runs."""
    config = copy.deepcopy(config)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return config


def cpu_session(plain: bool = False) -> Any:
    """On the default graph. A `plain` one skips the optimisers."""
    config = v1.ConfigProto(device_count={"GPU": 0})
    return v1.Session(config=_without_optimisers(config) if plain else config)


def callers_thread_session() -> Any:
    """A plain one for the CPU, which never queues for the threads of a step that may be waiting for its result."""
    config = v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
    return v1.Session(config=_without_optimisers(config))


def set_default_device(estimator: Estimator, placement: Any) -> None:
    """A device, or a function from an op to one, for training ops that name none.

    RunConfig takes only a function, and under one tf.function traces a tower anew for each device.
    """
    estimator._device_fn = placement


def evaluate_on_host(estimator: Any) -> None:
    """Estimator gives its own counters and mean loss no device, so they would land on the first GPU.

    They are all that its evaluation's graph holds, as the towers run in the predictor's session.
    """

    def on_host(method: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            usual, estimator._session_config = estimator._session_config, _without_optimisers(estimator._session_config)
            try:
                with tf.device("/device:CPU:0"):
                    return method(*arguments, **keywords)
            finally:
                estimator._session_config = usual

        return call

    estimator._evaluate_build_graph = on_host(estimator._evaluate_build_graph)
    estimator._evaluate_run = on_host(estimator._evaluate_run)


def evaluate_by(estimator: Any, latest_checkpoint: Callable[[], str], evaluate: Callable[[], dict[str, Any]]) -> None:
    """For train_and_evaluate, which calls these two after each checkpoint. A subclass may not override them."""
    estimator.latest_checkpoint, estimator.evaluate = latest_checkpoint, lambda **arguments: evaluate()


def _count_our_traces_by_name() -> None:
    """TensorFlow numbers a trace by all the ops made so far, and a compiled program is cached under that number."""
    module: Any = importlib.import_module("tensorflow.python.eager.polymorphic_function.concrete_function")
    usual, counts = module._inference_name, defaultdict[str, Iterator[int]](itertools.count)
    module._inference_name = lambda name: (
        f"__inference_{name}_{next(counts[name])}" if name.startswith(_OURS) else usual(name)
    )


def _sum_bias_gradients_in_float32() -> None:
    """On a CPU, BiasAddGrad keeps its sums in bfloat16, and so loses half of one over a few thousand pixels."""
    entry = importlib.import_module("tensorflow.python.framework.ops").gradient_registry._registry["BiasAdd"]
    usual = entry["type"]

    def gradient(op: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        if dy.dtype != tf.bfloat16 or dy.shape.rank is None:
            return usual(op, dy)
        channels = 1 if op.get_attr("data_format") in ("NCHW", b"NCHW") else dy.shape.rank - 1
        return dy, tf.reduce_sum(dy, [axis for axis in range(dy.shape.rank) if axis != channels])

    entry["type"] = gradient


_count_our_traces_by_name()
_sum_bias_gradients_in_float32()


def traced(function: Callable[..., Any], xla: bool) -> Any:
    """A tf.function whose program another process will find in the compile cache."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    call.__name__ = _OURS + function.__name__.strip("_")
    return tf.function(call, autograph=False, jit_compile=xla or None)


def redirect(output: Tensor, source: Tensor, input_number: int = 0) -> None:
    """Makes the op that gives `output`, in a graph that has not run yet, read `source` instead."""
    output.op._update_input(input_number, source)


def passes_gradient(op: Any) -> bool:
    """False for an op such as StopGradient or Round."""
    try:
        return importlib.import_module("tensorflow.python.framework.ops").get_gradient_function(op) is not None
    except LookupError:  # a function's call, whose gradient is made when it is needed
        return True


def saving_listeners(hook: Any) -> list[Any]:
    """The listeners that Estimator attached to a CheckpointSaverHook."""
    return hook._listeners


def last_evaluation(listeners: list[Any], step: int) -> dict[str, Any] | None:
    """The metrics of this step, if train_and_evaluate's listener is among these and has evaluated it."""
    found = (getattr(getattr(listener, "eval_result", None), "metrics", None) for listener in listeners)
    return next((metrics for metrics in found if metrics and metrics["global_step"] == step), None)


def tensor_proto(serialized: bytes) -> Any:
    return importlib.import_module("tensorflow.core.framework.tensor_pb2").TensorProto.FromString(serialized)


def read_saved_graph(serialized: bytes) -> list[Any]:
    """The nodes of a .meta file; none if it is damaged."""
    with contextlib.suppress(importlib.import_module("google.protobuf.message").DecodeError):
        return list(v1.MetaGraphDef.FromString(serialized).graph_def.node)
    return []


def saved_model_proto(graph: Any) -> Any:
    protos = importlib.import_module("tensorflow.core.protobuf.saved_model_pb2")
    return protos.SavedModel(saved_model_schema_version=1, meta_graphs=[graph])


def litert_schema() -> Any:
    return importlib.import_module("tensorflow.lite.python.schema_py_generated")


def read_trace(serialized: bytes) -> Any:
    return importlib.import_module("tensorflow.tsl.profiler.protobuf.xplane_pb2").XSpace.FromString(serialized)
