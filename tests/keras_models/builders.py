"""Users' own Keras models, small enough to train in a moment."""

import numpy as np

from cifar10_estimator.compat import tf
from cifar10_estimator.compat.keras import keras

layers = keras.layers


def smooth(shape, classes, dropout=0.25, activation=None):
    """It has no kink, and one of most things: regularisers, a frozen layer, a nested model, and both kinds of norm."""
    inner = keras.Sequential([layers.Conv2D(8, 3, 2, activation="tanh"), layers.BatchNormalization()], name="base")
    inner.trainable = False
    x = pixels = keras.Input(shape)
    x = inner(layers.Normalization(mean=[120, 110, 100], variance=[3600] * 3)(x))
    x = layers.Conv2D(8, 3, 2, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.05), name="conv")(x)
    x = layers.Activation("tanh")(layers.BatchNormalization(momentum=0.7, name="norm")(x))
    x = layers.Dense(6, "tanh", activity_regularizer=keras.regularizers.L2(0.01), name="hidden")(layers.Flatten()(x))
    x = layers.Dropout(dropout)(layers.LayerNormalization()(x))
    return keras.Model(pixels, layers.Dense(classes, activation, name="out")(x))


def of_plain_layers(shape, classes):
    """The CPU kernels take all but its last four convolutions."""
    x = layers.Rescaling(1 / 128, -1)(pixels := keras.Input(shape))
    x = layers.MaxPooling2D(3, 2, "same")(layers.Conv2D(9, 4, 1, "same", activation="gelu")(x))
    y = layers.Activation("swish")(layers.BatchNormalization()(layers.DepthwiseConv2D(5, padding="same")(x)))
    gates = layers.Conv2D(9, 1, activation="sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))
    y = layers.BatchNormalization()(layers.Conv2D(9, 3, padding="same")(layers.Multiply()([y, gates])))
    x = layers.ReLU()(layers.Add()([layers.Dropout(0.3, (None, 1, 1, 1))(y), x]))
    x = layers.ReLU(1.0)(layers.DepthwiseConv2D(3, 2, "same", activation="hard_swish")(x))
    x = layers.Conv2D(6, 3, padding="same", dilation_rate=2)(layers.Conv2D(6, (1, 3))(x))
    x = layers.DepthwiseConv2D(2, depth_multiplier=2)(layers.Conv2D(6, 3, (1, 2))(x))
    return keras.Model(pixels, layers.Dense(classes)(layers.Flatten()(x)))


def steady(shape, classes):
    return smooth(shape, classes, dropout=0)


def with_softmax(shape, classes):
    return smooth(shape, classes, dropout=0, activation="softmax")


def with_reshaped_softmax(shape, classes):
    inner = with_softmax(shape, classes)
    return keras.Model(inner.input, layers.Flatten()(layers.Reshape((1, classes))(inner.output)))


def _head(shape, *rest):
    return keras.Sequential([keras.Input(shape), layers.Rescaling(1 / 128), layers.GlobalAveragePooling2D(), *rest])


def binary(shape, classes):
    return _head(shape, layers.Dense(1, "sigmoid"))


def noisy(shape, classes):
    return _head(shape, layers.GaussianNoise(1.0), layers.Dense(classes))


def too_few(shape, classes):
    return _head(shape, layers.Dense(classes - 1))


def constrained(shape, classes):
    return _head(shape, layers.Dense(classes, kernel_constraint="non_neg"))


def spectral(shape, classes):
    return _head(shape, layers.SpectralNormalization(layers.Dense(classes)))


def with_lambda(shape, classes):
    return _head(shape, layers.Lambda(lambda x: 2 * x), layers.Dense(classes))


def nothing(shape, classes):
    return None


class Subclassed(keras.Model):
    def __init__(self, classes):
        super().__init__()
        self.attention, self.out = layers.MultiHeadAttention(1, 4, dropout=0.1), layers.Dense(classes)

    def call(self, pixels):
        tokens = keras.ops.reshape(pixels[:, ::8, ::8] / 128, (-1, 16, 3))
        return self.out(keras.ops.mean(self.attention(tokens, tokens), 1))


def subclassed(shape, classes):
    return Subclassed(classes)


def grouped(shape, classes):
    body = [layers.Rescaling(1 / 128, -1), layers.Conv2D(8, 3, 2), layers.Conv2D(8, 3, 2, groups=4, activation="tanh")]
    return keras.Sequential([keras.Input(shape), *body, layers.Flatten(), layers.Dense(classes)])


def strided(shape, classes):
    body = [layers.Rescaling(1 / 128, -1), layers.Conv2D(5, 1, 2, activation="tanh"), layers.Conv2D(4, 1, 2)]
    return keras.Sequential([keras.Input(shape), *body, layers.Flatten(), layers.Dense(classes)])


def augmented(shape, classes):
    turning = [layers.RandomRotation(0.1), layers.RandomZoom(0.1), layers.RandomTranslation(0.1, 0.1)]
    return keras.Sequential([keras.Input(shape), *turning, layers.RandomErasing(), grouped(shape, classes)])


def with_rand_augment(shape, classes):
    return keras.Sequential(
        [keras.Input(shape), layers.RandAugment(), layers.Conv2D(4, 3), _head((30, 30, 4), layers.Dense(classes))]
    )


def erased(shape, classes):
    return keras.Sequential([keras.Input(shape), layers.RandomErasing(), _head(shape, layers.Dense(classes))])


class Halved(layers.Layer):
    """It works only in float32."""

    def call(self, x):
        return tf.constant(0.5) * x


def pinned(shape, classes):
    return _head(shape, Halved(dtype="float32"), layers.Dense(classes))


def unpinned(shape, classes):
    return _head(shape, Halved(), layers.Dense(classes))


class OnHost(layers.Layer):
    """XLA cannot compile it, and it does not say so."""

    def call(self, x):
        return x + tf.ensure_shape(tf.cast(tf.numpy_function(lambda: np.float32(0), [], tf.float32), x.dtype), [])


def on_host(shape, classes):
    return _head(shape, OnHost(), layers.Dense(classes))


def _two_heads(shape, classes, activation, join):
    pixels = keras.Input(shape)
    x = _head(shape)(pixels)
    return keras.Model(pixels, join([layers.Dense(classes, activation)(x) for _ in range(2)]))


def ensemble(shape, classes):
    return _two_heads(shape, classes, "softmax", layers.Average())


def binary_ensemble(shape, classes):
    return _two_heads(shape, 1, "sigmoid", layers.Average())


def gated(shape, classes):
    """Logits, though a softmax is among the last things that it does."""
    return _two_heads(shape, classes, None, lambda heads: layers.Softmax()(heads[0]) * heads[1])


def in_a_dict(shape, classes):
    return _two_heads(shape, classes, "softmax", lambda heads: {"scores": heads[0]})


def two_outputs(shape, classes):
    return _two_heads(shape, classes, None, list)
