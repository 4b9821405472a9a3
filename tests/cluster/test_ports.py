"""A TensorFlow server runs anyone's code, so it listens on its own address alone."""

import json
import os
import socket
import subprocess

import pytest

from cifar10_estimator.cluster.launcher import held_addresses
from cifar10_estimator.cluster.tf_config import is_listening
from cifar10_estimator.compat import tf, v1
from tests.helpers import MAIN, ROOT, free_addresses, wait_until

SCRIPT = """
import json, os, tensorflow as tf
tf.train.Server(tf.train.ClusterSpec(json.loads(os.environ["TF_CONFIG"])["cluster"]), "ps", 0).join()
"""


def test_a_held_port_serves_a_task_and_stays_taken_while_that_is_down():
    with held_addresses(1) as (address,), socket.socket() as stranger:
        place = "127.0.0.1", int(address.partition(":")[2])
        socket.create_server(place).close()
        assert not is_listening(address)
        with pytest.raises(OSError, match="in use"):
            stranger.bind(place)


@pytest.mark.parametrize(("host", "is_script"), [("127.0.0.2", False), ("0.0.0.0", False), ("127.0.0.2", True)])
def test_a_task_serves_at_its_own_address_and_no_other(host, is_script, tmp_path):
    chief, port = (address.partition(":")[2] for address in free_addresses(2))
    cluster = {"chief": [f"127.0.0.1:{chief}"], "ps": [f"{host}:{port}"]}
    environment = os.environ | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "ps", "index": 0}})}
    (tmp_path / "script.py").write_text(SCRIPT)
    if is_script:
        pytest.importorskip("tf_slim")
    words = ["run", tmp_path / "script.py"] if is_script else ["--synthetic", f"--job-dir={tmp_path}/job"]
    with subprocess.Popen([*MAIN, *words], cwd=ROOT, env=environment) as process:
        try:
            wait_until(lambda: is_listening(f"127.0.0.2:{port}"), process)
            config = v1.ConfigProto(device_filters=["/job:ps"], operation_timeout_in_ms=60_000)

            def adds():
                with tf.Graph().as_default(), v1.Session(f"grpc://127.0.0.2:{port}", config=config) as session:
                    try:
                        return session.run(tf.add(1, 2)) == 3
                    except tf.errors.UnavailableError:  # it drops the connections from before it began to serve
                        return False

            wait_until(adds, process)
            assert is_listening(f"127.0.0.1:{port}") == (host == "0.0.0.0")
        finally:
            process.kill()
