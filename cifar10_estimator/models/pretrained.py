"""What the families of pretrained networks share. Each is a file in the zoo."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.pretrained import Pretrained
from cifar10_estimator.models.adapters import ClassifierModel
from cifar10_estimator.models.contract import Values
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import Network
from cifar10_estimator.tasks.contract import Task

BACKBONE = "backbone"
Renaming = Mapping[str, str]  # patterns and their replacements, in order

_LEAVES = {
    r"/(kernel|gamma)$": ".weight",
    r"/beta$": ".bias",
    r"/moving_mean$": ".running_mean",
    r"/moving_variance$": ".running_var",
    r"/": ".",
}


def in_pytorch(name: str, renaming: Renaming) -> str:
    """`renaming` sees the name without its backbone's scope, and with stages and blocks counted from 0."""
    name = re.sub(r"\b(stage|block)(\d+)", lambda found: f"{found[1]}{int(found[2]) - 1}", name)
    name = name.removeprefix(f"{BACKBONE}/")
    for ours, theirs in (*renaming.items(), *_LEAVES.items()):
        name = re.sub(ours, theirs, name)
    return name


def drop_rates(network: Network, blocks: int) -> list[float]:
    """Stochastic depth rises from the first block to the last (Huang et al. 2016, arXiv 1603.09382)."""
    return np.linspace(0, network.config.stochastic_depth, blocks).tolist()


def with_pooled(features: Tensor, grids: Sequence[Tensor]) -> Tensor:
    """For --rich-features. Each grid is [examples, places, channels], and they go from shallow to deep.

    Shallow means keep the textures that deep layers drop. The extremes keep a small detail that a mean would dilute.
    """
    parts = [features, *(tf.reduce_mean(tf.cast(grid, tf.float32), 1) for grid in grids)]
    parts += [tf.reduce_max(grids[-1], 1), tf.reduce_min(grids[-1], 1)]
    return tf.concat([tf.cast(part, tf.float32) for part in parts], 1)


class PretrainedNetwork(Network):
    renamings: Mapping[str, Renaming]  # by library: from our names to its names

    @property
    def pretrained(self) -> Pretrained:
        assert self.config.pretrained
        return self.config.pretrained

    @abstractmethod
    def features(self, net: Layers, x: Tensor) -> Tensor:
        """[examples, width]: what the library's own classifier takes, unless --rich-features adds to it."""

    @property
    def plain_width(self) -> int | None:
        """How many of its features come before any that --rich-features adds. None for all of them."""
        return None

    def rearranged(self, stored: Values) -> Values:
        """The library's weights, split and joined as ours are, and without those that a classifier does not use."""
        return stored

    def resized(self, name: str, value: np.ndarray) -> np.ndarray:
        """A weight that was made for images of another size."""
        return value

    def preprocess(self, net: Layers, images: Tensor) -> Tensor:
        return net.standardise(images, self.pretrained.mean, self.pretrained.deviation)

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        with net.scope(BACKBONE):
            features = self.features(net, x)
        # A probe's head is mostly large terms that cancel, which 16 bits would blur.
        return net.head("logits", tf.cast(features, tf.float32), self.num_classes)


class _TokenLayers(Layers):
    lists_tokens = True


class PretrainedModel(ClassifierModel):
    channels_first_fault = ""

    def __init__(self, network: PretrainedNetwork, task: Task) -> None:
        super().__init__(network, task, _TokenLayers)
        self._network, self.pretrained, self.plain_width = network, network.pretrained, network.plain_width

    def foreign_names(self) -> Mapping[str, str]:
        renaming = self._network.renamings[self._network.pretrained.library]
        return {name: in_pytorch(name, renaming) for name in self.weights}

    def rearranged(self, stored: Values) -> Values:
        # transformers puts a classifier's backbone under the architecture's name.
        prefix = f"{self._network.pretrained.architecture}."
        return self._network.rearranged({name.removeprefix(prefix): value for name, value in stored.items()})

    def resized(self, name: str, value: np.ndarray) -> np.ndarray:
        return self._network.resized(name, value)
