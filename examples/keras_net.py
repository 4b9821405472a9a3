"""python main.py --model=examples/keras_net.py:build --job-dir=jobs/keras --recipe=fast"""

import keras
from keras import layers


def build(shape, num_classes):
    model = keras.Sequential([keras.Input(shape), layers.Rescaling(1 / 128, -1)])
    for channels in (32, 64, 128):
        model.add(layers.Conv2D(channels, 3, padding="same", use_bias=False))
        model.add(layers.BatchNormalization())
        model.add(layers.ReLU())
        model.add(layers.MaxPooling2D())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(num_classes))
    return model
