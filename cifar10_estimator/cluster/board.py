"""A table on one task's TensorFlow server, where tasks post notes for each other."""

import json
from typing import Any

from cifar10_estimator.cluster.tf_config import Cluster, Role, Task, is_listening
from cifar10_estimator.compat import tf, v1

Note = dict[str, Any]
_CALL_TIMEOUT_MS = 5000


class Board:
    def __init__(self, host: Task, address: str, writer: Task) -> None:
        """`address` is the host's."""
        self._host, self._address, self._writer = host, address, writer
        self._session: Any = None
        with tf.Graph().as_default() as self._graph, tf.device(f"{host.device}/device:CPU:0"):
            table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.string, shared_name="board")
            row = tf.constant(writer.number * len(Role) + list(Role).index(Role(writer.role)), tf.int64)
            self._note = v1.placeholder(tf.string, [])
            post = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=row, values=self._note)
            with tf.control_dependencies([post]):
                _, self._notes = tf.raw_ops.LookupTableExportV2(table_handle=table, Tkeys=tf.int64, Tvalues=tf.string)

    def _connect(self) -> Any:
        # The filter keeps the session from waiting for tasks that are not up.
        proto = v1.ConfigProto(device_filters=[self._host.device], operation_timeout_in_ms=_CALL_TIMEOUT_MS)
        return v1.Session(f"grpc://{self._address}", self._graph, proto)

    def exchange(self, note: Note) -> dict[str, Note] | None:
        """Posts this task's note and returns everyone's, or None if the host does not answer."""
        # gRPC backs off for longer and longer from a closed port, so it is not sent to one.
        if not (self._session or is_listening(self._address)):
            return None
        try:
            self._session = self._session or self._connect()
            notes = self._session.run(self._notes, {self._note: json.dumps([self._writer.name, note])})
        except tf.errors.OpError:
            self._session = None
            return None
        return dict(map(json.loads, notes))


def chiefs_board(cluster: Cluster) -> Board:
    return Board(cluster.workers[0], cluster.address(cluster.workers[0]), cluster.task)


def clear_server(cluster: Cluster, task: Task) -> None:
    """Drops the variables and queues that an earlier run left there. Our own servers start again instead."""
    v1.Session.reset(f"grpc://{cluster.address(task)}", config=v1.ConfigProto(device_filters=[task.device]))
