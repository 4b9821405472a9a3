"""Completes a sparse TF_CONFIG. Every task posts the addresses that it knows on each parameter server's board.

A TensorFlow server cannot learn of more tasks. So a parameter server starts again once it knows them all, and then
posts the whole cluster, which the workers wait for.
"""

import json
import logging
import os
import time

from cifar10_estimator.cluster.board import Board, Note
from cifar10_estimator.cluster.membership import start_again
from cifar10_estimator.cluster.server import bypass_proxy, start_server
from cifar10_estimator.cluster.tf_config import Cluster, Role, SparseCluster, Task
from cifar10_estimator.compat import v1
from cifar10_estimator.errors import UserError, listed

logger = logging.getLogger(__name__)

_POLL_SECS = 0.25


def _note(cluster: Cluster | SparseCluster) -> Note:
    known = [[*task, address] for task, address in cluster.known.items()]
    return {"known": known, "is_whole": isinstance(cluster, Cluster)}


def announce(cluster: Cluster) -> None:
    """A parameter server's word that it is up, and knows every task."""
    Board(cluster.task, cluster.address(cluster.task), cluster.task).exchange(_note(cluster))


def meet(own: SparseCluster, timeout: float) -> Cluster:
    is_server, known = own.task.role == Role.PS, dict(own.known)
    bypass_proxy(known.values())
    without_gpus = v1.ConfigProto(device_count={"GPU": 0})
    server = start_server(known, own.task, without_gpus, is_whole=False) if is_server else None
    hosts = [own.task] if server else [task for task in known if task.role == Role.PS]
    boards = {host: Board(host, known[host], own.task) for host in hosts}
    deadline = time.monotonic() + timeout
    logger.info(f"TF_CONFIG is sparse; waiting for {own.workers} workers to meet at the parameter servers.")
    while time.monotonic() < deadline:
        posted = {host: board.exchange(_note(own)) or {} for host, board in boards.items()}
        for note in (note for notes in posted.values() for note in notes.values()):
            known |= {Task(role, number): address for role, number, address in note["known"]}
        cluster = own.completed(known)
        if cluster and server:
            task = {"type": own.task.role, "index": own.task.number}
            os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster.addresses, "task": task})
            start_again()
        if cluster and all(notes.get(host.name, {}).get("is_whole") for host, notes in posted.items()):
            return cluster
        time.sleep(_POLL_SECS)
    raise UserError(
        f"The sparse cluster did not meet within {timeout:g} seconds, and only {listed([t.name for t in known], 20)} "
        "are known; start every task with the same --num-workers, or raise --cluster-timeout."
    )
