"""Setuptools' own backend, but a wheel also needs TensorFlow, whose headers the kernels are compiled against.

An editable install does not wait for that: it compiles them on first use.
"""

import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

# Keep in step with SUPPORTED_TENSORFLOW in cifar10_estimator/compat/__init__.py.
TENSORFLOW = ">=2.22,<2.23"
AUDITWHEEL = ["auditwheel>=6.2", "patchelf"]
KERNELS = runpy.run_path("cifar10_estimator/kernels/compiler.py")


def can_compile() -> bool:
    try:
        return bool(KERNELS["for_this_machine"]() and KERNELS["compiler"]())
    except OSError:
        return False


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return (
        build_meta.get_requires_for_build_wheel(config_settings)
        + [f"tensorflow{TENSORFLOW}", *AUDITWHEEL] * can_compile()
    )


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    """An index takes only a manylinux tag. Where auditwheel finds none that fits, the wheel serves this machine."""
    with tempfile.TemporaryDirectory() as scratch:
        wheel = Path(scratch, build_meta.build_wheel(scratch, config_settings, metadata_directory))
        if "-linux_" in wheel.name:
            repair = [sys.executable, "-m", "auditwheel", "repair", "--exclude=libtensorflow_*", f"-w{scratch}/tagged"]
            if subprocess.run([*repair, str(wheel)], check=False).returncode == 0:
                (wheel,) = Path(scratch, "tagged").iterdir()
        return Path(shutil.move(wheel, Path(wheel_directory, wheel.name))).name
