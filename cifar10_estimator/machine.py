"""The memory that this process has taken, and that it may take."""

import ctypes
import os
import platform
import re
import resource
import sys
from pathlib import Path


def peak_memory_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _limits() -> list[int]:
    """Of the control groups, by which containers and Slurm share a machine out."""
    found = []
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
        name = "memory.limit_in_bytes" if controller else "memory.max"
        files = (Path("/sys/fs/cgroup", controller, each, name) for each in (Path(group), *Path(group).parents))
        found += [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(text) for text in found if text.isdecimal()]


def free_memory() -> int:
    """In bytes. Other systems than Linux do not say, and half is taken to be free."""
    if sys.platform != "linux":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    status = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
    available, own = (1024 * int(re.findall(rf"{name}:\s*(\d+)", status)[0]) for name in ("MemAvailable", "VmRSS"))
    return max(0, min([available, *(limit - own for limit in _limits())]))


def give_back_memory() -> None:
    """glibc keeps what was freed, though the steps, whose tensors come from another allocator, will never use it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
