"""This task's TensorFlow server."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from cifar10_estimator import ports
from cifar10_estimator.cluster.tf_config import Role, Task, is_listening
from cifar10_estimator.compat import quietly, tf
from cifar10_estimator.errors import UserError


def bypass_proxy(addresses: Iterable[str]) -> None:
    """gRPC would send even loopback through https_proxy. It reads no_proxy only where its own variable is unset."""
    exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
    os.environ["no_grpc_proxy"] = ",".join(dict.fromkeys(filter(None, [*exempt.split(","), *hosts])))  # noqa: SIM112


def start_server(known: Mapping[Task, str], task: Task, session_config: Any, is_whole: bool = True) -> Any:
    """`is_whole` says that all tasks are `known`."""
    bypass_proxy(known.values())
    roles: dict[str, dict[int, str]] = defaultdict(dict)
    for each in (each for each in known if each.role != Role.EVALUATOR):
        roles[each.role][each.number] = known[each]
    in_use = UserError(f"{task.name} at {known[task]} cannot listen on its port; free it, or change TF_CONFIG.")
    if is_listening(known[task]):  # gRPC would share the port without a word
        raise in_use
    others = [address for each, address in known.items() if each != task]
    try:
        with ports.confined(known[task], others, is_whole) as confine, quietly():
            server = tf.distribute.Server(dict(roles), task.role, task.number, config=session_config, start=False)
            confine(int(known[task].rpartition(":")[2]))
            server.start()
    except tf.errors.OpError:
        raise in_use from None
    return server
