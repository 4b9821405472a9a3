"""Two one-core workers against one: python -m benchmarks.cluster_scaling

The lone worker is timed with a twin busy on the other core, as it would be on a machine of its own size.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cifar10_estimator.cluster.launcher import free_addresses

FLAGS = ["--synthetic", "--num-layers=20", "--num-gpus=0", "--train-steps=40", "--save-summary-steps=0"]


def speed(tasks: list[tuple[int | None, dict | None]], *flags: str) -> float:
    """Runs (core, TF_CONFIG) tasks together, and returns the first one's examples a second."""
    with tempfile.TemporaryDirectory() as scratch:
        processes = []
        for number, (core, config) in enumerate(tasks):
            command = [sys.executable, "main.py", *FLAGS, *flags, f"--job-dir={scratch}/{0 if config else number}"]
            pinned = [] if core is None else ["taskset", "-c", str(core)]
            environment = {**os.environ, "TF_CONFIG": json.dumps(config or {})}
            processes.append(subprocess.Popen([*pinned, *command], env=environment, stderr=subprocess.DEVNULL))
        for process in processes:
            process.wait()
        return json.loads(Path(scratch, "0", "result.json").read_text())["examples_per_sec"]


def cluster(*roles: str) -> list[tuple[int | None, dict | None]]:
    addresses = {role: [address] for role, address in zip(roles, free_addresses(len(roles)))}
    return [(core, {"cluster": addresses, "task": {"type": role}}) for core, role in zip((0, 1, None), roles)]


def main() -> None:
    for name, tasks, flags in (
        ("one worker", [(0, None), (1, None)], []),
        ("two, all-reduce", cluster("chief", "worker"), []),
        ("two, synchronous ps", cluster("chief", "worker", "ps"), ["--sync"]),
        ("two, asynchronous ps", cluster("chief", "worker", "ps"), ["--train-steps=80"]),
        ("one worker, again", [(0, None), (1, None)], []),
    ):
        print(f"{name}: {speed(tasks, *flags):.0f} examples/s", flush=True)


if __name__ == "__main__":
    main()
