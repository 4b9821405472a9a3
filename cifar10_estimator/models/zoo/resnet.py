"""The CIFAR ResNets of He et al.: arXiv 1512.03385, and with pre-activation 1603.05027."""

from collections import Counter
from collections.abc import Callable

from cifar10_estimator.compat import Tensor
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import Network

WIDTHS = (16, 32, 64)
Block = Callable[[Layers, Tensor, int, int, int], Tensor]  # (net, x, channels, stride, number in its stage)


def stages(net: Layers, x: Tensor, num_layers: int, block: Block) -> Tensor:
    net.record("stem", x)
    for stage, channels in enumerate(WIDTHS, 1):
        for number in range(1, (num_layers - 2) // 6 + 1):
            with net.scope(f"stage{stage}/block{number}"):
                x = block(net, x, channels, 2 if stage > 1 and number == 1 else 1, number)
        net.record(f"stage{stage}", x)
    return x


class ResNet(Network):
    def block(self, net: Layers, x: Tensor, channels: int, stride: int, number: int) -> Tensor:
        shortcut = x if stride == 1 else net.pad_channels(net.average_pool(x), channels)
        x = net.norm("norm1", net.conv("conv1", x, channels, stride=stride), relu=True)
        return net.norm("norm2", net.conv("conv2", x, channels), shortcut=shortcut, relu=True)

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        x = net.norm("stem/norm", net.conv("stem/conv", x, WIDTHS[0]), relu=True)
        return net.head("logits", net.global_pool(stages(net, x, self.config.num_layers, self.block)), self.num_classes)

    def foreign_names(self) -> dict[str, str]:
        """The TensorFlow 1 example numbers its layers in the order that it makes them."""
        names, seen = {}, Counter[tuple[str, str]]()
        for name in model_of(self).weights:
            layer, _, leaf = name.rpartition("/")
            kind = "dense" if layer == "logits" else "conv2d" if leaf == "kernel" else "BatchNorm"
            names[name] = f"resnet/{kind}{f'_{seen[kind, leaf]}' if seen[kind, leaf] else ''}/{leaf}"
            seen[kind, leaf] += 1
        return names


class ResNetV2(Network):
    def block(self, net: Layers, x: Tensor, channels: int, stride: int, number: int) -> Tensor:
        activated = net.norm("norm1", x, relu=True)
        shortcut = x if stride == 1 else net.conv("projection", activated, channels, 1, stride)
        x = net.norm("norm2", net.conv("conv1", activated, channels, stride=stride), relu=True)
        return shortcut + net.conv("conv2", x, channels)

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        x = stages(net, net.conv("stem/conv", x, WIDTHS[0]), self.config.num_layers, self.block)
        return net.head("logits", net.global_pool(net.norm("head/norm", x, relu=True)), self.num_classes)
