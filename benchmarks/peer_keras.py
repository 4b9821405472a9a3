"""Keras `fit`: --compile turns XLA on, and --towers uses MirroredStrategy."""

from typing import Any

import keras
import peer_setup as setup
import tensorflow as tf
from keras import layers
from turns import Turns


def resnet(num_layers: int) -> keras.Model:
    def unit(x: Any, channels: int, stride: int = 1) -> Any:
        x = layers.Conv2D(channels, 3, stride, "same", use_bias=False, kernel_initializer="he_normal")(x)
        return layers.BatchNormalization(momentum=setup.NORM_DECAY, epsilon=setup.EPSILON)(x)

    images = keras.Input((32, 32, 3))
    x = layers.ReLU()(unit(images, 16))
    for channels, stride in setup.blocks(num_layers):
        branch = unit(layers.ReLU()(unit(x, channels, stride)), channels)
        if stride > 1:
            x = keras.ops.pad(layers.AveragePooling2D(2)(x), [(0, 0)] * 3 + [(channels // 4,) * 2])
        x = layers.ReLU()(x + branch)
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def from_pixels(shape: tuple[int, int, int], num_classes: int) -> keras.Model:
    """ResNet-20, for our --model."""
    return keras.Sequential([keras.Input(shape), layers.Rescaling(1 / 128, -1), resnet(20)])


def decide_loops_on_the_host() -> None:
    """Keras asks the GPU whether its loop of steps goes on, and a stand-in GPU cannot answer."""
    logical_and = tf.logical_and

    def on_host(x: Any, y: Any) -> Any:
        with tf.device("CPU:0"):
            return logical_and(x, y)

    tf.logical_and = on_host


def main() -> None:
    flags, turns = setup.arguments(), Turns()
    strategy, kind = tf.distribute.get_strategy(), "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
    if flags.towers > 1:
        cpu = tf.config.list_physical_devices("CPU")[0]
        count = flags.towers if kind == "CPU" else 1
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
        strategy = tf.distribute.MirroredStrategy([f"{kind}:{i}" for i in range(flags.towers)])
    if flags.steps_per_execution > 1:
        decide_loops_on_the_host()
    with strategy.scope():
        model = resnet(flags.num_layers)
        model.compile(
            keras.optimizers.SGD(setup.RATE, setup.MOMENTUM, weight_decay=setup.WEIGHT_DECAY),
            keras.losses.SparseCategoricalCrossentropy(True),
            jit_compile=flags.compile,
            steps_per_execution=flags.steps_per_execution,
        )
    if flags.predict:
        batches = tf.data.Dataset.from_tensors(tf.random.normal([setup.BATCH, 32, 32, 3])).repeat()
        callback = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda batch, logs: turns())
        model.predict(batches, steps=10**6, verbose=0, callbacks=[callback])
    with tf.device("CPU:0"):
        batches = setup.per_example_input(flags.data_dir, True)
        if flags.one_batch:
            batches = tf.data.Dataset.from_tensors(next(iter(batches))).repeat()
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: turns(flags.steps_per_execution))
    model.fit(batches, steps_per_epoch=10**6, verbose=0, callbacks=[callback])


if __name__ == "__main__":
    main()
