"""Gives a script's own files TensorFlow 1's names. Installed libraries, TensorFlow among them, keep version 2's."""

import builtins
import functools
import importlib
import site
import sys
import types
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cifar10_estimator.compat import tf, v1
from cifar10_estimator.compat.estimator_api import restore_estimator
from cifar10_estimator.compat.tf1.contrib import NotProvided, NotProvidedModule, make_contrib

# Private names that tf-slim and old scripts import: by the module that had them, the one that has them now.
_MOVED = {
    "framework.ops": {"IndexedSlices": "framework.indexed_slices", "Tensor": "framework.tensor"},
    "ops.array_ops": {"stack": "ops.array_ops_stack", "unstack": "ops.array_ops_stack"},
    "ops.control_flow_ops": {
        "Assert": "ops.control_flow_assert",
        "case": "ops.control_flow_case",
        "cond": "ops.cond",
        "while_loop": "ops.while_loop",
    },
    "ops.variables": {"VariableV1": "ops.variable_v1"},
}
_NOT_THE_SCRIPTS = (*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[2]))


def _private(name: str) -> Any:
    return importlib.import_module(f"tensorflow.python.{name}")


def _restore_private_names() -> None:
    for old, names in _MOVED.items():
        for name, new in names.items():
            setattr(_private(old), name, getattr(_private(new), name))
    _private("ops.variable_scope").variable = v1.Variable
    _private("framework.device").DeviceSpec = v1.DeviceSpec  # it was chosen as TensorFlow was imported
    # It looks for tf-keras's layers where they were before that package moved its source.
    _private("layers.normalization").normalization = importlib.import_module(
        "tf_keras.src.legacy_tf_layers.normalization"
    )


def _version_1() -> Any:
    module = types.ModuleType("tensorflow")
    vars(module).update({name: getattr(v1, name) for name in dir(v1) if not name.startswith("_")})
    vars(module).update({name: vars(tf)[name] for name in ("__version__", "__git_version__", "__file__", "compat")})
    vars(module).update({name: importlib.import_module(f"tensorflow.{name}") for name in ("python", "core")})
    vars(module).update(contrib=make_contrib())
    return module


def _is_the_scripts(importer: Mapping[str, Any], package: str) -> bool:
    if str(importer.get("__name__")).partition(".")[0] in ("__main__", package or "__main__"):
        is_ours = Path(importer.get("__file__") or "").is_relative_to(_NOT_THE_SCRIPTS[-1])
        return not is_ours
    return not any(Path(importer.get("__file__") or "").is_relative_to(folder) for folder in _NOT_THE_SCRIPTS)


def _import_version_1(version_1: Any, usual_import: Any, parts: Sequence[str], names: Sequence[str]) -> Any:
    """`parts` are those after `tensorflow`, and `names` those of a `from` statement."""
    if not parts or parts[0] == "contrib":
        try:
            found = functools.reduce(getattr, parts, version_1)
            if parts:
                for name in set(names) - {"*"}:
                    getattr(found, name)
        except NotProvided as error:
            raise NotProvidedModule(str(error)) from None
    elif parts[:2] == ["python", "estimator"]:
        found = usual_import(".".join(["tensorflow_estimator", *parts]), fromlist=names)
    else:
        is_public = parts[0] not in ("compat", "lite") and hasattr(v1, parts[0])
        package = "tensorflow.compat.v1" if is_public else "tensorflow"
        found = usual_import(".".join([package, *parts]), fromlist=names)
    return found if names else version_1


def become_version_1(package: str = "") -> None:
    """For the rest of this process. `package` is the script's own, which may be installed among the libraries."""
    restore_estimator()
    # Nearly all that such a script calls is deprecated, and the warnings would bury its own log.
    _private("util.deprecation")._PRINT_DEPRECATION_WARNINGS = False
    warnings.filterwarnings("ignore", "`.*` is deprecated and will be removed")
    v1.disable_v2_behavior()
    _restore_private_names()
    vars(importlib.import_module("tensorflow.python"))["estimator"] = sys.modules[
        "tensorflow_estimator.python.estimator"
    ]
    version_1, usual_import = _version_1(), builtins.__import__

    def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        first, *parts = name.split(".")
        if level or first != "tensorflow" or not globals or not _is_the_scripts(globals, package):
            return usual_import(name, globals, locals, fromlist, level)
        return _import_version_1(version_1, usual_import, parts, fromlist or ())

    builtins.__import__ = importing
