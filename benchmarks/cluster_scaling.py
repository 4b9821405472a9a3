"""Two one-core workers against two that train alone, in turns: python -m benchmarks.cluster_scaling"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

from benchmarks.turns import next_report
from cifar10_estimator.cluster.launcher import held_addresses

BATCH = 128
FLAGS = ["--synthetic", "--num-layers=20", "--num-gpus=0", f"--train-batch-size={BATCH}", "--save-summary-steps=0"]
ALONE = "Two alone"
CONTENDERS = {  # the roles in the cluster, and more flags
    ALONE: ([], []),
    "All-reduce": (["chief", "worker"], []),
    "Synchronous parameter server": (["chief", "worker", "ps"], ["--sync"]),
    "Asynchronous parameter server": (["chief", "worker", "ps"], []),
}


@contextlib.contextmanager
def two_workers(roles: list[str], flags: list[str]) -> Iterator[list[subprocess.Popen[str]]]:
    """Each has a core of its own. A parameter server shares both."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        addresses = {role: [address] for role, address in zip(roles, stack.enter_context(held_addresses(len(roles))))}
        configs = [{"cluster": addresses, "task": {"type": role}} for role in roles] or [{}, {}]
        scratch, tasks = stack.enter_context(tempfile.TemporaryDirectory()), []
        for cores, config in zip(["0", "1", "0,1"], configs):
            command = ["taskset", "-c", cores, sys.executable, "-m", "benchmarks.ours_task", *FLAGS, *flags]
            command.append(f"--job-dir={scratch}/{0 if roles else cores}")
            environment = {**os.environ, "TF_CONFIG": json.dumps(config)}
            tasks.append(stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes)))
            stack.callback(tasks[-1].kill)
        for worker in tasks[:2]:
            next_report(worker)
        yield tasks[:2]


def turn(workers: list[subprocess.Popen[str]], steps: int) -> list[list[float]]:
    """Each worker's seconds for each step."""
    for worker in workers:
        print(steps, file=worker.stdin, flush=True)
    return [next_report(worker)["seconds"] for worker in workers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--steps", type=int, default=8)
    flags = parser.parse_args()
    turns: dict[str, list[list[list[float]]]] = {name: [] for name in CONTENDERS}
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(two_workers(*each)) for name, each in CONTENDERS.items()}
        for number in range(flags.rounds):
            for name in list(running)[:: -1 if number % 2 else 1]:
                turns[name].append(turn(running[name], flags.steps))

    seconds = {name: np.array(each) for name, each in turns.items()}  # rounds × workers × steps
    seconds["Two alone, if each step waited for the slower"] = seconds[ALONE].max(1, keepdims=True).repeat(2, 1)
    speeds = {name: (BATCH / each.mean(2)).sum(1) for name, each in seconds.items()}
    print("| | Examples/s | Of two alone (quartiles) |\n|---|---|---|")
    for name, speed in speeds.items():
        low, share, high = np.percentile(100 * speed / speeds[ALONE], [25, 50, 75])
        print(f"| {name} | {np.median(speed):,.0f} | {share:.0f} % ({low:.0f}–{high:.0f}) |")


if __name__ == "__main__":
    main()
