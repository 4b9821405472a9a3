"""A table on the chief's TensorFlow server, where tasks post notes for each other."""

import json
from typing import Any

from cifar10_estimator.cluster.tf_config import Cluster
from cifar10_estimator.compat import tf, v1

Note = dict[str, Any]
_CALL_TIMEOUT_MS = 5000


class Board:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, chief = cluster, cluster.workers[0]
        self._name, self._target = cluster.task.name, f"grpc://{cluster.address(chief)}"
        # The filter keeps the session from waiting for tasks that are not up.
        self._proto = v1.ConfigProto(device_filters=[chief.device], operation_timeout_in_ms=_CALL_TIMEOUT_MS)
        self._session: Any = None
        with tf.Graph().as_default() as self._graph, tf.device(f"{chief.device}/device:CPU:0"):
            table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.string, value_dtype=tf.string, shared_name="board")
            self._note = v1.placeholder(tf.string, [1])
            with tf.control_dependencies(
                [tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=[self._name], values=self._note)]
            ):
                self._notes = tf.raw_ops.LookupTableExportV2(table_handle=table, Tkeys=tf.string, Tvalues=tf.string)

    def exchange(self, note: Note) -> dict[str, Note] | None:
        """Posts this task's note and returns everyone's, or None if the chief does not answer."""
        # gRPC backs off for longer and longer from a closed port, so it is not sent to one.
        if not (self._session or self._cluster.is_listening(self._cluster.workers[0])):
            return None
        try:
            self._session = self._session or v1.Session(self._target, self._graph, self._proto)
            names, notes = self._session.run(self._notes, {self._note: [json.dumps(note)]})
        except tf.errors.OpError:
            self._session = None
            return None
        return {name.decode(): json.loads(text) for name, text in zip(names, notes)}
