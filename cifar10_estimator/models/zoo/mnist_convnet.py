"""The network of tensorpack's MNIST example."""

from cifar10_estimator.compat import Tensor
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import Network


class MnistConvNet(Network):
    def preprocess(self, net: Layers, images: Tensor) -> Tensor:
        return images / 127.5 - 1

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        for number in range(4):
            x = net.conv(f"conv{number}", x, 32, bias=True)
            x = net.record(f"conv{number}", net.relu(net.max_pool(x) if number in (0, 2) else x))
        x = net.record("fc0", net.relu(net.dense("fc0", net.flatten(x), 512)))
        return net.head("fc1", net.dropout("dropout", x), self.num_classes)
