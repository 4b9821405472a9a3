"""What a user subclasses: a classifier or a GAN, written in the layer vocabulary.

A subclass's names are its author's. So the Model contract is met by the adapters in adapters.py, not by these classes.
"""

from abc import ABC, abstractmethod

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import Shape
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.tasks.generation import DISCRIMINATOR, GENERATOR


class Architecture(ABC):
    """`config` is the run's settings, and `shape` one image's rows, columns and channels."""

    def __init__(self, config: Config, shape: Shape, num_classes: int) -> None:
        self.config, self.shape, self.num_classes = config, shape, num_classes

    @abstractmethod
    def __call__(self, net: Layers, inputs: Tensor, /) -> Tensor:
        """What the exported model computes."""

    def foreign_names(self) -> dict[str, str]:
        """What other projects' checkpoints call these weights, for warm starts."""
        return {}


class Network(Architecture):
    """An image classifier. Subclass it and write `logits`."""

    def preprocess(self, net: Layers, images: Tensor) -> Tensor:
        """From float32 pixels, 0 to 255 and channels last, to the network's input."""
        return images / 128 - 1

    @abstractmethod
    def logits(self, net: Layers, x: Tensor) -> Tensor:
        """One score for each class: [examples, self.num_classes]."""

    def __call__(self, net: Layers, images: Tensor) -> Tensor:
        """From uint8 images to float32 logits."""
        x = net.from_channels_last(self.preprocess(net, tf.cast(images, tf.float32)))
        logits = tf.cast(self.logits(net, x), tf.float32)
        if logits.shape[1:] != [self.num_classes]:
            raise ValueError(f"logits has shape {logits.shape}, and the data has {self.num_classes} classes")
        return logits


class Gan(Architecture):
    """A generator and a discriminator that train in turn. Subclass it and write both."""

    latent_size = 64

    @abstractmethod
    def generator(self, net: Layers, z: Tensor) -> Tensor:
        """From [examples, latent_size] to images between -1 and 1. Any excess over self.shape is cut off."""

    @abstractmethod
    def discriminator(self, net: Layers, x: Tensor) -> Tensor:
        """One logit for each image; high means real."""

    def __call__(self, net: Layers, z: Tensor) -> Tensor:
        """From noise to uint8 images, channels last."""
        return tf.saturate_cast(tf.round(tf.cast(generate(self, net, z), tf.float32) * 127.5 + 127.5), tf.uint8)


def generate(gan: Gan, net: Layers, z: Tensor) -> Tensor:
    with net.scope(GENERATOR):
        x = net.to_channels_last(gan.generator(net, net.from_channels_last(z)))
    return tf.ensure_shape(x[:, : gan.shape[0], : gan.shape[1]], (None, *gan.shape))


def discriminate(gan: Gan, net: Layers, x: Tensor) -> Tensor:
    with net.scope(DISCRIMINATOR):
        logits = gan.discriminator(net, net.from_channels_last(x))
    return tf.cast(tf.reshape(logits, [x.shape[0]]), tf.float32)
