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


def main() -> None:
    flags, turns = setup.arguments(), Turns()
    strategy = tf.distribute.get_strategy()
    if flags.towers > 1:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * flags.towers)
        strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(flags.towers)])
    with strategy.scope():
        model = resnet(flags.num_layers)
        optimizer = keras.optimizers.SGD(setup.RATE, setup.MOMENTUM, weight_decay=setup.WEIGHT_DECAY)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(True), jit_compile=flags.compile)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: turns())
    model.fit(setup.per_example_input(flags.data_dir, True), steps_per_epoch=10**6, verbose=0, callbacks=[callback])


if __name__ == "__main__":
    main()
