"""main.py run"""

import importlib.machinery
import importlib.util
import os
import runpy
import sys
import traceback
from pathlib import Path

from cifar10_estimator.errors import UserError, where_raised

_USAGE = """usage: cifar10-estimator run SCRIPT.py [its flags]
       cifar10-estimator run -m MODULE [its flags]

Runs a TensorFlow 1 script as it is, with tf.estimator, tf.layers, tf.Session and parts of tf.contrib."""


def _look_first_in(folder: Path) -> None:
    """As Python would for the script. The original example's package has our name, so the two become one."""
    sys.path[: 0 if sys.flags.safe_path else 1] = [str(folder)]
    ours = sys.modules[__name__.partition(".")[0]]
    for each in sys.path:
        if (theirs := os.path.join(os.path.abspath(each), ours.__name__)) not in ours.__path__ and os.path.isdir(
            theirs
        ):
            ours.__path__.append(theirs)


def _exists(module: str) -> bool:
    """Without importing its packages, which may import TensorFlow."""
    first, *inner = module.split(".")
    spec = importlib.util.find_spec(first) if first else None
    for name in inner:
        spec = spec and importlib.machinery.PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    return spec is not None


def _show_traceback(error: BaseException) -> None:
    """From the script's first frame on, as Python would show it: its author needs all of that."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)


def run(words: list[str]) -> None:
    if words[:1] in (["-h"], ["--help"], ["--helpfull"]):
        print(_USAGE)
        return
    is_module = words[:1] == ["-m"]
    target, *flags = words[is_module:] or [""]
    if not target or target.startswith("-"):
        raise UserError(
            "`run` needs a script before its flags; write `run SCRIPT.py [flags]` or `run -m MODULE [flags]`."
        )
    _look_first_in(Path.cwd() if is_module else Path(target).resolve().parent)
    if not (_exists(target) if is_module else os.path.isfile(target)):
        fix = "run from the folder that holds it, or set PYTHONPATH" if is_module else "correct the path"
        raise UserError(f"There is no {'module' if is_module else 'script'} {target}; {fix}.")
    if not (importlib.util.find_spec("tf_keras") and importlib.util.find_spec("tf_slim")):
        raise UserError("`run` needs tf-keras and tf-slim; in the checkout, run: pip install '.[tf1]'")
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    from cifar10_estimator.compat.tf1.contrib import NOT_PROVIDED
    from cifar10_estimator.compat.tf1.imports import become_version_1

    become_version_1(target.partition(".")[0] if is_module else "")
    sys.argv = [target, *flags]
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except Exception as error:
        if missing := NOT_PROVIDED.search(str(error)):  # by its text, as AutoGraph raises an error of its own for it
            raise UserError(f"{missing[1]}{where_raised(error)} {missing[2]}") from None
        _show_traceback(error)
        sys.exit(1)
