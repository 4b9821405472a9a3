"""The whole of tf.estimator, back where TensorFlow 2.15 had it."""

import importlib
import importlib.util
import logging
import os
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from tensorflow.python.tools.module_util import get_parent_dir_for_name
from tensorflow.python.training import server_lib
from tensorflow.python.util import tf_export

from cifar10_estimator import ports
from cifar10_estimator.compat import restore_log_levels, tf, v1

logger = logging.getLogger(__name__)

_API = "tensorflow_estimator.python.estimator.api"
_LEGACY_KERAS = "TF_USE_LEGACY_KERAS"


class _RemovedTpuModule(types.ModuleType):
    """TPUEstimator imports these, and needs none of them under use_tpu=False."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*arguments: Any, **keywords: Any) -> None:
            raise NotImplementedError(f"TensorFlow has dropped {name}, which TPUs need; set use_tpu=False.")

        return type(name, (), {"__init__": refuse})


def _under_compat(version: str) -> list[Any]:
    """tf.compat.v1 and .v2 each hold copies of both, and an import statement makes another copy of each."""
    paths = [f"compat.{version}", f"compat.v1.compat.{version}", f"compat.v2.compat.{version}"]
    return [importlib.import_module(f"{top}.{path}") for top in ("tensorflow._api.v2", "tensorflow") for path in paths]


def _attach(parent: Any, name: str, package: str) -> None:
    """As an attribute, and for `from tensorflow.NAME import ...`."""
    setattr(parent, name, importlib.import_module(package))
    parent.__path__ = [get_parent_dir_for_name(package), *parent.__path__]


def _use_keras_2() -> None:
    """TensorFlow chooses as it is imported, which may have been before the variable was set."""
    for name in [name for name in sys.modules if re.match(r"tensorflow(\.compat\.v\d)*\.keras\b", name)]:
        del sys.modules[name]
    for parent in (tf, *_under_compat("v2")):
        _attach(parent, "keras", "tf_keras.api._v2.keras")
        for alias in ("losses", "metrics", "optimizers", "initializers"):
            setattr(parent, alias, getattr(parent.keras, alias))
    for parent in _under_compat("v1"):
        _attach(parent, "keras", "tf_keras.api._v1.keras")
        _attach(parent, "layers", "tf_keras.api._v1.keras.__internal__.legacy.layers")
        _attach(parent.nn, "rnn_cell", "tf_keras.api._v1.keras.__internal__.legacy.rnn_cell")


def _list_its_names_too() -> None:
    """TensorFlow's upgrade and documentation tools ask a symbol for its public names."""

    def extended(usual: Callable[[Any], list[str]], attribute: str) -> Callable[[Any], list[str]]:
        return lambda symbol: [*usual(symbol), *getattr(symbol, "__dict__", {}).get(attribute, ())]

    tf_export.get_v1_names = extended(tf_export.get_v1_names, tf_export.API_ATTRS_V1["estimator"].names)
    tf_export.get_v2_names = extended(tf_export.get_v2_names, tf_export.API_ATTRS["estimator"].names)


def _confine_servers() -> None:
    """Those of a script, and those that Estimator starts for it."""
    usual = tf.distribute.Server.__init__

    def init(
        server: Any,
        server_or_cluster_def: Any,
        job_name: str | None = None,
        task_index: int | None = None,
        protocol: str | None = None,
        config: Any = None,
        start: bool = True,
    ) -> None:
        wanted = server_lib._make_server_def(server_or_cluster_def, job_name, task_index, protocol, config)
        tasks = {(job.name, number): address for job in wanted.cluster.job for number, address in job.tasks.items()}
        has_workers = any(role != "ps" for role, _ in tasks)  # a sparse cluster tells its servers of none
        own = tasks.pop((wanted.job_name, wanted.task_index), "localhost:0")
        with ports.confined(own, list(tasks.values()), is_whole=has_workers) as confine:
            usual(server, wanted, start=False)
            confine(int(server.target.rpartition(":")[2]))
        if start:
            server.start()

    tf.distribute.Server.__init__ = init


def restore_estimator() -> None:
    """Brings back `tf.estimator` and `tf.compat.v1.estimator`, before or after `import tensorflow`.

    With the `tf1` extra, `tf.keras` becomes Keras 2, on which canned estimators and `tf.compat.v1.layers` are built.
    """
    if "estimator" in vars(tf):
        return
    restore_log_levels()
    _list_its_names_too()
    _confine_servers()
    if not importlib.util.find_spec("tf_keras"):
        logger.warning(
            "tf-keras is missing, so your own model_fn will work, but canned estimators and tf.compat.v1.layers will "
            "not; in the checkout, run: pip install '.[tf1]'"
        )
    elif os.environ.setdefault(_LEGACY_KERAS, "1") in ("1", "true", "True"):
        _use_keras_2()
    for name in ("session_support", "tpu_embedding", "tpu_embedding_gradient"):
        removed = _RemovedTpuModule(f"tensorflow.python.tpu.{name}")
        sys.modules.setdefault(removed.__name__, removed)
    for version, parents in (("v2", [tf, *_under_compat("v2")]), ("v1", _under_compat("v1"))):
        for parent in parents:
            _attach(parent, "estimator", f"{_API}._{version}.estimator")
    sys.modules["tensorflow_estimator"].__dict__["estimator"] = v1.estimator
