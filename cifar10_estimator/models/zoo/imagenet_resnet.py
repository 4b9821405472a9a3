"""The ImageNet ResNets of He et al. (arXiv 1512.03385), as timm, torchvision and transformers have them."""

from cifar10_estimator.compat import Tensor
from cifar10_estimator.config import architectures
from cifar10_estimator.config.models import IMAGENET_DEVIATION, IMAGENET_MEAN
from cifar10_estimator.config.pretrained import TIMM, TRANSFORMERS
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import Network
from cifar10_estimator.models.pretrained import PretrainedNetwork, drop_rates, in_pytorch


def _block(net: Layers, x: Tensor, width: int, stride: int, narrowing: int, drop_rate: float) -> Tensor:
    """With a `narrowing`, it is a bottleneck."""
    if narrowing:
        branch = net.norm("norm1", net.conv("conv1", x, width // narrowing, 1), relu=True)
        branch = net.norm("norm2", net.conv("conv2", branch, width // narrowing, stride=stride), relu=True)
        last_norm, branch = "norm3", net.conv("conv3", branch, width, 1)
    else:
        branch = net.norm("norm1", net.conv("conv1", x, width, stride=stride), relu=True)
        last_norm, branch = "norm2", net.conv("conv2", branch, width)
    if stride != 1 or net.channels(x) != width:
        x = net.norm("projection/norm", net.conv("projection/conv", x, width, 1, stride))
    if drop_rate and net.training:
        return net.relu(net.add(x, net.drop_path("drop", net.norm(last_norm, branch), drop_rate)))
    return net.norm(last_norm, branch, shortcut=x, relu=True)


def _features(network: Network, net: Layers, x: Tensor, layout: architectures.Layout) -> Tensor:
    rates = iter(drop_rates(network, sum(layout["blocks"])))
    x = net.norm("stem/norm", net.conv("stem/conv", x, layout["stem"], 7, 2), relu=True)
    x = net.record("stem", net.max_pool(x, 3, 2, padding=1))
    for stage, (width, blocks) in enumerate(zip(layout["widths"], layout["blocks"]), 1):
        for number in range(1, blocks + 1):
            with net.scope(f"stage{stage}/block{number}"):
                x = _block(net, x, width, 2 if stage > 1 and number == 1 else 1, layout["narrowing"], next(rates))
        net.record(f"stage{stage}", x)
    return net.global_pool(x)


class PretrainedResNet(PretrainedNetwork):
    renamings = {
        TIMM: {
            r"^stem/conv": "conv1",
            r"^stem/norm": "bn1",
            **{rf"^stage{stage}/block": f"layer{stage + 1}." for stage in range(4)},
            r"projection/conv": "downsample.0",
            r"projection/norm": "downsample.1",
            r"/norm": "/bn",
            r"^logits": "fc",
        },
        TRANSFORMERS: {
            r"^stem/": "embedder.embedder/",
            r"^stage(\d+)/block": r"encoder.stages.\1.layers.",
            r"projection": "shortcut",
            **{rf"/(conv|norm){number + 1}": rf".layer.{number}/\1" for number in range(3)},
            r"/conv/": ".convolution/",
            r"/norm/": ".normalization/",
            r"^logits": "classifier.1",
        },
    }

    def features(self, net: Layers, x: Tensor) -> Tensor:
        return _features(self, net, x, self.pretrained.layout)


class ResNet18(Network):
    """The built-in ones need no configuration. Their weights' names have no backbone's scope."""

    architecture = "resnet18"

    def preprocess(self, net: Layers, images: Tensor) -> Tensor:
        return net.standardise(images, IMAGENET_MEAN, IMAGENET_DEVIATION)

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        _, layout = architectures.of_timm(self.architecture, {})
        return net.head("logits", _features(self, net, x, layout), self.num_classes)

    def foreign_names(self) -> dict[str, str]:
        return {name: in_pytorch(name, PretrainedResNet.renamings[TIMM]) for name in model_of(self).weights}


class ResNet34(ResNet18):
    architecture = "resnet34"


class ResNet50(ResNet18):
    architecture = "resnet50"
