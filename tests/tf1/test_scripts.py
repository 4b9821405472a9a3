"""`run` and `restore_estimator`. Each changes its process for good, so each has one of its own."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cifar10_estimator.compat.tf1.hparams import HParams
from tests.helpers import COLD_MAIN, ROOT, free_addresses
from tests.tf1.conftest import SCRIPT


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def test_a_module_gets_version_1_in_every_way_of_importing_it(run, tmp_path):
    write(tmp_path / "cifar10_estimator/__init__.py", "")  # the original's package has this name
    write(tmp_path / "cifar10_estimator/helper.py", "from tensorflow import placeholder")
    write(
        tmp_path / "cifar10_estimator/task.py",
        """
        import sys
        import tensorflow as tf
        import tensorflow.compat.v2 as tf2
        import tensorflow.contrib.slim as slim
        import tf_keras.src.engine.training as library
        from tensorflow.contrib.framework.python.ops import arg_scope
        from tensorflow.contrib.layers.python.layers import initializers
        from tensorflow.contrib.slim.nets import resnet_v1
        from tensorflow.contrib.training import *
        from tensorflow.keras.layers import CuDNNLSTM
        from tensorflow.python.estimator.model_fn import ModeKeys
        from tensorflow.python.framework import device
        from cifar10_estimator import helper

        assert not hasattr(tf2, "Session") and not hasattr(library.tf, "Session") and not hasattr(tf.contrib, "rnn")
        assert ModeKeys.TRAIN == tf.estimator.ModeKeys.TRAIN and hasattr(device.DeviceSpec, "merge_from")
        try:
            from tensorflow.contrib import rnn
        except ImportError:
            print("no rnn")

        balance = GreedyLoadBalancingStrategy(2, byte_size_load_fn)
        with tf.Graph().as_default():
            sizes = [(100, False), (10, True), (60, False), (40, True), (1, False)]
            print([balance(tf.Variable(tf.zeros(n), use_resource=kind).op) for n, kind in sizes])

        x, training = helper.placeholder(tf.float32, [None, 2]), tf.placeholder_with_default(False, [])
        with arg_scope([slim.fully_connected], weights_initializer=tf.ones_initializer()):
            y = slim.dropout(slim.stack(x, slim.fully_connected, [3, 1]), is_training=training)
        steps = slim.local_variable(7)
        with tf.Session() as session:
            session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
            print(session.run(y, {x: [[1, 2]]}).item(), session.run(steps), sys.argv[1:], __name__)
        sys.exit(3)
        """,
    )
    done = run("-m", "cifar10_estimator.task", "--help", "-m", cwd=tmp_path, program=COLD_MAIN)
    assert done.stdout.splitlines() == ["no rnn", "[0, 1, 1, 1, 0]", "9.0 7 ['--help', '-m'] __main__"], done.stderr
    assert (done.returncode, done.stderr) == (3, "")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("tf.data.Dataset.range(3).map(lambda x: tf.contrib.image.rotate(x))", "tf.contrib.image"),
        ("from tensorflow.contrib.learn.python.learn.datasets import base", "tf.contrib.learn.python.learn.datasets"),
    ],
)
def test_another_name_of_contrib_gets_one_line(line, name, run, tmp_path):
    done = run(write(tmp_path / "old.py", f"import tensorflow as tf\n{line}\n"))
    (said,) = done.stderr.splitlines()
    assert done.returncode == 1 and said.startswith(f"Error: {name} at {tmp_path}/old.py:2 is not provided;")


@pytest.mark.slow
def test_a_finished_experiment_is_evaluated_again(run, old_job, data_dir, tmp_path):
    job = shutil.copytree(old_job, tmp_path / "job")
    done = run(SCRIPT, f"--data_dir={data_dir}", f"--job_dir={job}", "--hparams=epsilon=0.01")
    assert done.stdout == Path(f"{old_job}.txt").read_text(), done.stderr


def test_a_scripts_own_error_keeps_its_traceback(run, tmp_path):
    done = run(write(tmp_path / "old.py", "open('absent')"))
    assert done.returncode == 1 and done.stderr.splitlines()[1].startswith(f'  File "{tmp_path}/old.py", line 1')


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a script"),
        (["--steps=3", "a.py"], "needs a script"),
        (["a.py"], "no script"),
        (["-m", "a.b"], "no module"),
    ],
)
def test_a_missing_script_gets_one_line(words, message, run, tmp_path):
    done = run(*words, cwd=tmp_path)
    assert done.returncode == 1 and message in done.stderr and len(done.stderr.splitlines()) == 1


def test_hparams_keep_their_types():
    hparams = HParams(rate=0.1, layers=8, widths=[1], name="a", on=True, free=None)
    hparams.parse("rate=1, layers=20,widths=[16, 32],name=b c,on=0").parse_json('{"free": 2.5}')
    assert (
        hparams.to_json() == '{"rate": 1.0, "layers": 20, "widths": [16, 32], "name": "b c", "on": false, "free": 2.5}'
    )
    for wrong in ("layers=1.5", "depth=3", "rate=1,rate=2", "widths=3", "layers=[3]", "on=maybe", "layers"):
        with pytest.raises(ValueError, match=wrong.partition("=")[0]):
            hparams.parse(wrong)
    for name, value in (("layers", 2.0), ("layers", True), ("name", 3), ("on", 1)):
        with pytest.raises(ValueError, match=name):
            hparams.set_hparam(name, value)


_LINE = """
import sys
import numpy as np

def input_fn():
    return tf.data.Dataset.from_tensors(({"x": [[1.0], [2.0]]}, [[3.0], [6.0]])).repeat()

def model_fn(features, labels, mode):
    y = features["x"] * tf.compat.v1.get_variable("slope", initializer=0.0)
    if labels is None:
        return tf.estimator.EstimatorSpec(mode, {"y": y})
    loss = tf.compat.v1.losses.mean_squared_error(labels, y)
    step = tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(loss, tf.compat.v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)
"""


def test_a_version_2_program_gets_the_whole_of_estimator(run, tmp_path):
    program = """
    import tensorflow as tf
    tf.keras.layers.Dense  # Keras 3, until now
    tf.get_logger().setLevel("INFO")
    import cifar10_estimator as ce
    ce.restore_estimator()
    ce.restore_estimator()
    from tensorflow.estimator import BestExporter, WarmStartSettings
    from tensorflow.keras.optimizers.legacy import SGD
    assert tf.get_logger().level == 20 and tf.executing_eagerly() and tf.compat.v1.estimator.inputs.numpy_input_fn
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    """
    rest = """
    two = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    session = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
    config = tf.estimator.RunConfig("mirrored", train_distribute=two, session_config=session)
    mirrored = tf.estimator.Estimator(model_fn, config=config)
    print(mirrored.train(input_fn, steps=3).get_variable_value("slope"))

    config = tf.estimator.RunConfig("warm", save_checkpoints_steps=3)
    warm = tf.estimator.Estimator(model_fn, config=config, warm_start_from=WarmStartSettings("mirrored"))
    stop = tf.estimator.experimental.stop_if_lower_hook(warm, "loss", 0.01, run_every_secs=None, run_every_steps=1)
    x = tf.feature_column.numeric_column("x")
    best = BestExporter("best", tf.estimator.export.build_parsing_serving_input_receiver_fn(x.parse_example_spec))
    evaluation = tf.estimator.EvalSpec(input_fn, 1, exporters=best, throttle_secs=0)
    specs = tf.estimator.TrainSpec(input_fn, 1000, [stop]), evaluation
    print(tf.estimator.train_and_evaluate(warm, *specs)[0]["global_step"], len(tf.io.gfile.glob("warm/export/best/*")))

    canned = tf.estimator.LinearRegressor([x], "canned", optimizer=SGD(0.1)).train(input_fn, steps=1)
    print(canned.get_variable_value("linear/linear_model/x/weights").item())
    """
    path = write(tmp_path / "program.py", textwrap.dedent(program) + _LINE + textwrap.dedent(rest))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, path], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    slope, stopped_at, exports, canned = map(float, done.stdout.split())
    # Each step halves the distance to 3. The canned model's first gradient is -15.
    assert (slope, canned) == pytest.approx((3 - 3 / 2**3, 1.5)) and 3 <= stopped_at < 10 and exports >= 1


def test_a_strategy_spans_a_cluster(run, tmp_path):
    rest = """
    config = tf.estimator.RunConfig("job", train_distribute=tf.distribute.experimental.MultiWorkerMirroredStrategy())
    def scaled():  # the workers' slopes are 3 and 6
        return input_fn().map(lambda x, y: (x, y * float(sys.argv[1])))
    def whole():
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        return scaled().with_options(options)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    tf.estimator.train_and_evaluate(estimator, tf.estimator.TrainSpec(whole, 3), tf.estimator.EvalSpec(input_fn))
    if sys.argv[1] == "1":
        print(estimator.get_variable_value("slope"))
    """
    script = write(tmp_path / "cluster.py", "import tensorflow as tf" + _LINE + textwrap.dedent(rest))
    cluster = {"worker": free_addresses(2)}

    def start(index):
        environment = os.environ | {
            "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        }
        return run(script, index + 1, cwd=tmp_path, env=environment, timeout=120)

    with ThreadPoolExecutor(2) as pool:
        chief, other = pool.map(start, range(2))
    assert (chief.returncode, other.returncode) == (0, 0), chief.stderr + other.stderr
    assert float(chief.stdout) == pytest.approx(4.5 - 4.5 / 2**3)
