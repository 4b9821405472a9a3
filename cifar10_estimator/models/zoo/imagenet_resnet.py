"""The ImageNet ResNets of He et al. (arXiv 1512.03385), as timm and torchvision have them."""

import re

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import Network

_MEANS, _DEVIATIONS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TORCH_NAMES = {
    r"^stem/conv": "conv1",
    r"^stem/norm": "bn1",
    r"^logits": "fc",
    r"projection/conv": "downsample.0",
    r"projection/norm": "downsample.1",
    r"/norm": "/bn",
    r"/(kernel|gamma)$": ".weight",
    r"/beta$": ".bias",
    r"/moving_mean$": ".running_mean",
    r"/moving_variance$": ".running_var",
    r"/": ".",
}


class ResNet18(Network):
    blocks = 2, 2, 2, 2

    def preprocess(self, net: Layers, images: Tensor) -> Tensor:
        """A grey image becomes three equal colours."""
        return (images / 255 - tf.constant(_MEANS)) / tf.constant(_DEVIATIONS)

    def shortcut(self, net: Layers, x: Tensor, channels: int, stride: int) -> Tensor:
        if stride == 1 and net.channels(x) == channels:
            return x
        return net.norm("projection/norm", net.conv("projection/conv", x, channels, 1, stride))

    def block(self, net: Layers, x: Tensor, width: int, stride: int) -> Tensor:
        branch = net.norm("norm1", net.conv("conv1", x, width, stride=stride), relu=True)
        branch = net.conv("conv2", branch, width)
        return net.norm("norm2", branch, shortcut=self.shortcut(net, x, width, stride), relu=True)

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        x = net.norm("stem/norm", net.conv("stem/conv", x, 64, 7, 2), relu=True)
        x = net.record("stem", net.max_pool(x, 3, 2, padding=1))
        for stage, count in enumerate(self.blocks, 1):
            for number in range(1, count + 1):
                with net.scope(f"stage{stage}/block{number}"):
                    x = self.block(net, x, 32 * 2**stage, 2 if stage > 1 and number == 1 else 1)
            net.record(f"stage{stage}", x)
        return net.head("logits", net.global_pool(x), self.num_classes)

    def foreign_names(self) -> dict[str, str]:
        def in_torch(name: str) -> str:
            name = re.sub(r"stage(\d)/block(\d+)", lambda found: f"layer{found[1]}.{int(found[2]) - 1}", name)
            for ours, theirs in _TORCH_NAMES.items():
                name = re.sub(ours, theirs, name)
            return name

        return {name: in_torch(name) for name in model_of(self).weights}


class ResNet34(ResNet18):
    blocks = 3, 4, 6, 3


class ResNet50(ResNet34):
    def block(self, net: Layers, x: Tensor, width: int, stride: int) -> Tensor:
        branch = net.norm("norm1", net.conv("conv1", x, width, 1), relu=True)
        branch = net.norm("norm2", net.conv("conv2", branch, width, stride=stride), relu=True)
        branch = net.conv("conv3", branch, 4 * width, 1)
        return net.norm("norm3", branch, shortcut=self.shortcut(net, x, 4 * width, stride), relu=True)
