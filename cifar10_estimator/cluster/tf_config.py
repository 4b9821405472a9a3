"""Reads and checks TF_CONFIG. Nothing here imports TensorFlow."""

import json
import re
import socket
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from cifar10_estimator.config.choices import Execution, VariableStrategy
from cifar10_estimator.config.schema import Config
from cifar10_estimator.errors import UserError

_EXAMPLE = '{"cluster": {"chief": ["a:2222"], "worker": ["b:2222"]}, "task": {"type": "worker", "index": 0}}'


class Role(StrEnum):
    CHIEF = auto()
    MASTER = auto()  # the chief's older name
    WORKER = auto()
    PS = auto()
    EVALUATOR = auto()


class Task(NamedTuple):
    role: str
    number: int

    @property
    def name(self) -> str:
        return f"{self.role}-{self.number}"

    @property
    def device(self) -> str:
        return f"/job:{self.role}/replica:0/task:{self.number}"


@dataclass(frozen=True)
class Cluster:
    addresses: dict[str, list[str]]  # by role
    task: Task

    def _tasks(self, *roles: str) -> list[Task]:
        return [Task(role, number) for role in roles for number in range(len(self.addresses.get(role, ())))]

    @property
    def workers(self) -> list[Task]:
        """The chief comes first. Where none is named, it is worker 0."""
        return self._tasks(Role.CHIEF, Role.MASTER, Role.WORKER)

    @property
    def servers(self) -> list[Task]:
        return self._tasks(Role.PS)

    @property
    def has_evaluator(self) -> bool:
        return bool(self.addresses.get(Role.EVALUATOR))

    @property
    def known(self) -> dict[Task, str]:
        return {task: self.address(task) for task in self._tasks(*self.addresses)}

    def address(self, task: Task) -> str:
        return self.addresses[task.role][task.number]

    def describe(self, task: Task) -> str:
        return f"{task.name} at {self.address(task)}"

    def is_listening(self, task: Task) -> bool:
        return is_listening(self.address(task))


def is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError):
        return False
    return True


def _malformed(fault: str) -> UserError:
    return UserError(f"TF_CONFIG {fault}; write it like {_EXAMPLE}")


def _by_task(given: object) -> dict[Task, str]:
    """A role's addresses are a list or, as TensorFlow also takes them, an object by index."""
    if not isinstance(given, dict):
        raise _malformed('has no "cluster" of roles and addresses')
    found = {}
    for role, addresses in given.items():
        if role not in list(Role):
            raise _malformed(f"has the role {role!r}, which is none of {', '.join(Role)}")
        if isinstance(addresses, list):
            addresses = {str(index): address for index, address in enumerate(addresses)}
        if not (isinstance(addresses, dict) and all(map(_is_index, addresses))):
            raise _malformed(f"does not give {role} a list of addresses")
        for index, address in addresses.items():
            match = re.fullmatch(r"[^\s/]+:(\d{1,5})", address) if isinstance(address, str) else None
            if not match or not 0 < int(match[1]) < 2**16:
                raise _malformed(f"has the address {address!r}, which is not host:port")
            found[Task(role, int(index))] = address
    for address, count in Counter(found.values()).items():
        if count > 1:
            raise _malformed(f"gives {address} to two tasks")
    for roles in ((Role.CHIEF, Role.MASTER), (Role.EVALUATOR,)):
        if sum(task.role in roles for task in found) > 1:
            raise _malformed(f"has more than one {' or '.join(roles)}")
    return found


def _is_index(text: str) -> bool:
    return text.isdecimal() and len(text) <= 9


def _has_gaps(known: Collection[Task]) -> bool:
    return any(task.number and Task(task.role, task.number - 1) not in known for task in known)


def _count_workers(known: Collection[Task]) -> int:
    return sum(task.role not in (Role.PS, Role.EVALUATOR) for task in known)


def _listed(known: Mapping[Task, str], task: Task) -> Cluster:
    return Cluster(
        {role: [known[each] for each in own] for role, own in groupby(sorted(known), attrgetter("role"))}, task
    )


@dataclass(frozen=True)
class SparseCluster:
    """A task that knows only some of the others. rendezvous.py finds the rest."""

    known: dict[Task, str]
    task: Task
    workers: int  # how many there are in all

    def completed(self, known: Mapping[Task, str]) -> Cluster | None:
        """None while tasks are missing."""
        if _count_workers(known) > self.workers:
            raise UserError(f"--num-workers={self.workers}, but {_count_workers(known)} workers came; make them agree.")
        return None if _has_gaps(known) or _count_workers(known) < self.workers else _listed(known, self.task)


def _load(text: str) -> dict[str, Any]:
    try:
        given = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise _malformed(f"is not valid JSON ({error})") from None
    if not isinstance(given, dict):
        raise _malformed("is not a JSON object")
    return given


def model_dir_in(text: str) -> str:
    """Estimator's way to name the job directory."""
    folder = _load(text).get("model_dir") or ""
    if not isinstance(folder, str):
        raise _malformed('has a "model_dir" that is not text')
    return folder


def _sparse(known: dict[Task, str], task: Task, workers: int | None) -> SparseCluster:
    servers = [each for each in known if each.role == Role.PS]
    if task.role == Role.PS and task not in known and len(servers) == 1:  # Kubeflow lists it alone, whatever its index
        known = {task if each.role == Role.PS else each: address for each, address in known.items()}
    if not servers or task not in known or task.role == Role.EVALUATOR:
        raise UserError(
            "TF_CONFIG is sparse, and does not list both this task and a parameter server, where the tasks could meet; "
            "use only workers and parameter servers, or turn off Kubeflow's enableDynamicWorker."
        )
    if not workers:
        raise UserError(
            "TF_CONFIG is sparse, as under Kubeflow's enableDynamicWorker, and workers must know their number to "
            "share out the examples; give every task --num-workers."
        )
    return SparseCluster(known, task, workers)


def _parse(text: str, workers: int | None) -> Cluster | SparseCluster | None:
    given = _load(text)
    roles: Any = given.get("sparseCluster", given.get("cluster"))
    if not roles and not given.get("task"):
        if unknown := set(given) - {"cluster", "task", "environment", "job", "model_dir"}:
            raise _malformed(f'has {sorted(unknown)[0]!r} but no "cluster"')
        return None
    known, named = _by_task(roles), given.get("task")
    if not isinstance(named, dict) or named.get("type") not in list(Role):
        raise _malformed(f'needs a "task" whose "type" is one of {", ".join(Role)}')
    role, index = named["type"], str(named.get("index", 0))
    task = Task(role, int(index) if _is_index(index) else -1)
    lacks_workers = isinstance(roles.get(Role.WORKER), dict) and _count_workers(known) < (workers or 1)
    if task.number >= 0 and ("sparseCluster" in given or _has_gaps(known) or lacks_workers):
        return _sparse(known, task, workers)
    # Estimator's convention leaves the evaluator out of the cluster.
    if task not in known and task != Task(Role.EVALUATOR, 0):
        count = sum(each.role == role for each in known)
        raise _malformed(f"names {role} {index}, but the cluster lists {count} of that role, counted from 0")
    if not _count_workers(known):
        raise _malformed("has no chief or worker to train")
    return _listed(known, task)


def read_tf_config(text: str, config: Config) -> Cluster | SparseCluster | None:
    """None where this process trains alone."""
    cluster = _parse(text, config.num_workers)
    if not isinstance(cluster, SparseCluster):
        workers = len(cluster.workers) if cluster else 1
        if config.num_workers not in (None, workers):
            told = f"TF_CONFIG lists {workers}, the chief included" if cluster else "TF_CONFIG names no cluster"
            raise UserError(f"--num-workers={config.num_workers}, but {told}; make them agree, or drop the flag.")
        if not cluster or (workers == 1 and set(cluster.addresses) == {cluster.task.role}):
            return None
    if config.eager != Execution.GRAPH:
        raise UserError("--eager trains on one machine; drop it, or unset TF_CONFIG.")
    has_servers = isinstance(cluster, SparseCluster) or cluster.servers
    if has_servers and config.variable_strategy == VariableStrategy.COLLECTIVE:
        raise UserError("--variable-strategy=collective uses no parameter server; take ps out of TF_CONFIG.")
    return cluster
