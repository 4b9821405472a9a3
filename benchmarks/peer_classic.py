"""The classic Estimator way: per-example parsing, and each tower built op by op."""

import os
import tempfile
from typing import Any

import peer_setup as setup
from turns import Turns

os.environ["TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE"] = "true"  # TensorFlow's default, which our package changes

from cifar10_estimator import Estimator, EstimatorSpec, RunConfig  # noqa: E402
from cifar10_estimator.compat import tf, v1  # noqa: E402


def resnet(x: Any, num_layers: int, updates: list[Any]) -> Any:
    def unit(name: str, x: Any, channels: int, stride: int = 1) -> Any:
        with v1.variable_scope(name):
            kernel = v1.get_variable("kernel", [3, 3, x.shape[3], channels])
            gamma = v1.get_variable("gamma", [channels], initializer=v1.ones_initializer())
            beta = v1.get_variable("beta", [channels], initializer=v1.zeros_initializer())
            x, *moments = v1.nn.fused_batch_norm(tf.nn.conv2d(x, kernel, stride, "SAME"), gamma, beta)
            for kind, value in zip(("mean", "variance"), moments):
                stored = v1.get_variable(kind, [channels], trainable=False)
                updates.append(stored.assign_sub((1 - setup.NORM_DECAY) * (stored - value)))
        return x

    x = tf.nn.relu(unit("stem", x, 16))
    for number, (channels, stride) in enumerate(setup.blocks(num_layers)):
        branch = unit(f"b{number}", tf.nn.relu(unit(f"a{number}", x, channels, stride)), channels)
        if stride > 1:
            x = tf.pad(tf.nn.avg_pool2d(x, 2, 2, "VALID"), [(0, 0)] * 3 + [(channels // 4,) * 2])
        x = tf.nn.relu(x + branch)
    return tf.reduce_mean(x, [1, 2]) @ v1.get_variable("dense", [64, 10]) + v1.get_variable("bias", [10])


def main() -> None:
    flags, turns = setup.arguments(), Turns()

    def model_fn(features: Any, labels: Any, mode: str) -> Any:
        gradients, updates = [], []
        for tower, (x, y) in enumerate(zip(tf.split(features, flags.towers), tf.split(labels, flags.towers))):
            with tf.device(f"/cpu:{tower}"), v1.variable_scope("resnet", reuse=tower > 0):
                logits = resnet(x, flags.num_layers, [] if tower else updates)
                penalty = setup.WEIGHT_DECAY * tf.add_n([tf.nn.l2_loss(v) for v in v1.trainable_variables()])
                loss = v1.losses.sparse_softmax_cross_entropy(y, logits) + penalty
                gradients.append(tf.gradients(loss, v1.trainable_variables()))
        averaged = zip([tf.add_n(each) / flags.towers for each in zip(*gradients)], v1.trainable_variables())
        optimizer = v1.train.MomentumOptimizer(setup.RATE, setup.MOMENTUM)
        train_op = tf.group(optimizer.apply_gradients(averaged, v1.train.get_global_step()), *updates)
        return EstimatorSpec(mode, loss=loss, train_op=train_op)

    class Hook(v1.train.SessionRunHook):
        def after_run(self, *_: Any) -> None:
            turns()

    with tempfile.TemporaryDirectory() as scratch:
        proto = v1.ConfigProto(device_count={"CPU": flags.towers})
        config = RunConfig(scratch, session_config=proto, save_checkpoints_secs=None, save_summary_steps=0)
        Estimator(model_fn, config=config).train(lambda: setup.per_example_input(flags.data_dir, False), [Hook()])


if __name__ == "__main__":
    main()
