"""Setuptools' own backend, but a wheel also needs TensorFlow, whose headers the kernels are compiled against.

An editable install does not wait for that: it compiles them on first use.
"""

import runpy
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

# Keep in step with SUPPORTED_TENSORFLOW in cifar10_estimator/compat/__init__.py.
TENSORFLOW = ">=2.22,<2.23"
KERNELS = runpy.run_path("cifar10_estimator/kernels/compiler.py")


def can_compile() -> bool:
    try:
        return bool(KERNELS["for_this_machine"]() and KERNELS["compiler"]())
    except OSError:
        return False


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + [f"tensorflow{TENSORFLOW}"] * can_compile()
