"""A shallow network for the shortest time to accuracy, after Jordan 2024 (arXiv 2404.00498)."""

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.initializers import fan_in, identity_first, whitening
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import Network

_WIDTHS = (32, 96, 128)
_LOGIT_SCALE = 1 / 8


def _standardise(images: Tensor) -> Tensor:
    return (images - 120) / 64


class SprintNet(Network):
    def preprocess(self, net: Layers, images: Tensor) -> Tensor:
        # One more row and column, so that the 2×2 whitening keeps the image's size.
        return tf.pad(_standardise(images), [(0, 0), (0, 1), (0, 1), (0, 0)], "SYMMETRIC")

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        x = net.conv("whiten", x, 8 * net.channels(x), 2, init=whitening(_standardise), trainable=False)
        x = net.relu(x)
        for stage, channels in enumerate(_WIDTHS, 1):
            with net.scope(f"stage{stage}"):
                x = net.max_pool(net.conv("conv1", x, channels, init=identity_first))
                x = net.norm("norm1", x, relu=True, scale=False)
                x = net.norm("norm2", net.conv("conv2", x, channels, init=identity_first), relu=True, scale=False)
                net.record("output", x)
        x = net.global_pool(x, maximum=True)
        return net.head("logits", x, self.num_classes, bias=False, init=fan_in(8)) * _LOGIT_SCALE


class WideSprintNet(Network):
    """The paper's own widths and activation. Its sides are 31, 15, 7 and 3 pixels on CIFAR-10."""

    def preprocess(self, net: Layers, images: Tensor) -> Tensor:
        return _standardise(images)

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        x = net.conv("whiten", x, 8 * net.channels(x), 2, init=whitening(_standardise), trainable=False)
        x = net.gelu(x)
        for stage, channels in enumerate((64, 256, 256), 1):
            with net.scope(f"stage{stage}"):
                x = net.max_pool(net.conv("conv1", x, channels, init=identity_first), padding=0)
                x = net.gelu(net.norm("norm1", x, scale=False))
                x = net.gelu(net.norm("norm2", net.conv("conv2", x, channels, init=identity_first), scale=False))
                net.record("output", x)
        x = net.global_pool(x, maximum=True)
        return net.head("logits", x, self.num_classes, bias=False, init=fan_in(8)) * _LOGIT_SCALE
