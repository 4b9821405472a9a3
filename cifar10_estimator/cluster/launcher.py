"""Starts a cluster on loopback, restarts the tasks that die, and leaves nothing behind."""

import contextlib
import ctypes
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from cifar10_estimator import gpus
from cifar10_estimator.cluster.tf_config import Role, Task
from cifar10_estimator.errors import Interrupted, UserError

logger = logging.getLogger(__name__)

_SAVE_SECS = 60.0
_REMINDER_SECS = 30.0
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def held_addresses(count: int) -> Iterator[list[str]]:
    """A task can listen on one of these. While it is down, the system still gives that port to no other program."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        yield [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def _relay(name: str, stream: IO[str]) -> None:
    for line in stream:
        try:
            logger.info(f"[{name}] {line.rstrip()}")
        except BrokenPipeError:
            os.kill(os.getpid(), signal.SIGTERM)  # the launcher then lets the chief save


def _share_gpus(tasks: Sequence[Task], each: int) -> dict[Task, list[str]]:
    """Each worker gets GPUs of its own, and then the evaluator if enough are left. Empty where there are none."""
    found = gpus.visible_ids() if each else []
    workers = [task for task in tasks if task.role in (Role.CHIEF, Role.WORKER)]
    if 0 < len(found) < len(workers) * each:
        raise UserError(
            f"{len(workers)} workers with --num-gpus={each} need {len(workers) * each} GPUs, and there "
            f"{'are' if len(found) > 1 else 'is'} {len(found)}; lower --workers or --num-gpus."
        )
    takers = workers + [task for task in tasks if task.role == Role.EVALUATOR]
    return {
        task: found[first : first + each]
        for task, first in zip(takers, range(0, len(found) - each + 1, each or 1))
        if found
    }


class Launcher:
    def __init__(
        self, counts: Mapping[Role, int], flags: Sequence[str], gpus_each: int, most_restarts: int, timeout: float
    ) -> None:
        self._timeout = timeout
        self._stopped_since: dict[Task, float] = {}
        self._tasks = [Task(role, number) for role, count in counts.items() for number in range(count)]
        self._ports = contextlib.ExitStack()
        addresses = iter(self._ports.enter_context(held_addresses(len(self._tasks))))
        self._cluster = {role: [next(addresses) for _ in range(count)] for role, count in counts.items() if count}
        self._flags, self._gpus, self._most_restarts = flags, _share_gpus(self._tasks, gpus_each), most_restarts
        self._running: dict[Task, subprocess.Popen[str]] = {}
        self._relays: list[threading.Thread] = []

    def _environment(self, task: Task) -> dict[str, str]:
        config = {"cluster": self._cluster, "task": {"type": task.role, "index": task.number}}
        paths = [os.environ.get("PYTHONPATH", ""), str(Path(__file__).parents[2])]  # a checkout is not installed
        environment = {
            "NCCL_SOCKET_IFNAME": "lo",  # its ports, too, stay on this machine
            **os.environ,
            "TF_CONFIG": json.dumps(config),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        return environment | {gpus.VISIBLE: ",".join(self._gpus.get(task, ()))}

    def _flags_of(self, task: Task) -> Sequence[str]:
        """An evaluator that gets no GPU evaluates on the CPU, whatever the workers need."""
        on_cpu = ["--num-gpus=0", "--norequire-gpus", "--variable-strategy=auto"]
        return [
            *self._flags,
            *(on_cpu if task.role == Role.EVALUATOR and self._gpus and task not in self._gpus else ()),
        ]

    def _start(self, task: Task) -> None:
        prctl = getattr(ctypes.CDLL(None), "prctl", None)  # on Linux, tasks end even if the launcher is killed
        process = self._running[task] = subprocess.Popen(
            [sys.executable, "-m", "cifar10_estimator", "train", *self._flags_of(task)],
            env=self._environment(task),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which lets the chief save first
            preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)) if prctl else None,
        )
        logger.info(f"[launch] started {task.name} as process {process.pid}")
        self._relays.append(threading.Thread(target=_relay, args=(task.name, process.stdout), daemon=True))
        self._relays[-1].start()

    def _watch_for_a_stop(self, task: Task, process: subprocess.Popen[str]) -> None:
        """A task that a signal has suspended neither works nor exits."""
        if (
            not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            or process.poll() is not None
        ):
            self._stopped_since.pop(task, None)
        elif task not in self._stopped_since:
            self._stopped_since[task] = time.monotonic()
            logger.warning(f"{task.name} is suspended; `kill -CONT {process.pid}` lets it go on.")
        elif time.monotonic() - self._stopped_since[task] > self._timeout and self._tasks[0] not in self._running:
            raise UserError(
                f"{task.name} has been suspended for {self._timeout:g} seconds; the same command finishes the job."
            )

    def _supervise(self) -> None:
        restarts, reminded = Counter[Task](), time.monotonic()
        while self._running:
            time.sleep(0.1)
            if self._tasks[0] in self._running:
                reminded = time.monotonic()
            elif time.monotonic() - reminded > _REMINDER_SECS:
                reminded = time.monotonic()
                logger.info(f"[launch] training has ended; waiting for {', '.join(t.name for t in self._running)}")
            for task, process in list(self._running.items()):
                code = process.poll()
                if code is None:
                    self._watch_for_a_stop(task, process)
                elif code == 0:
                    del self._running[task]
                elif code == 1 or restarts[task] == self._most_restarts:
                    raise UserError(f"{task.name} failed with exit code {code}; its last lines above say why.")
                elif self._tasks[0] not in self._running and task.role != Role.EVALUATOR:
                    del self._running[task]  # the chief has finished, so it has nothing to rejoin
                else:
                    restarts[task] += 1
                    logger.info(f"[launch] {task.name} died with exit code {code}; restarting it")
                    self._start(task)

    def _stop(self) -> None:
        chief = self._running.get(self._tasks[0])
        try:
            if chief and all(process.poll() is None for process in self._running.values()):
                chief.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    chief.wait(_SAVE_SECS)
        finally:
            for process in self._running.values():
                process.kill()
                process.wait()
            for relay in self._relays:
                relay.join(1)
            self._ports.close()

    def run(self) -> None:
        def interrupt(number: int, frame: Any) -> None:
            raise Interrupted(number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # as under nohup
                signal.signal(number, interrupt)
        try:
            for task in self._tasks:
                self._start(task)
            self._supervise()
        finally:
            self._stop()
