"""Two ResNets of one shape: with scale-only batch norm, and with no batch norm at all."""

from abc import abstractmethod

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models import initializers
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import Network
from cifar10_estimator.models.zoo.resnet import WIDTHS, stages

_MOMENT_AFTER_RELU = 0.5


class _BiasedResNet(Network):
    @abstractmethod
    def conv(self, net: Layers, name: str, x: Tensor, channels: int, size: int, stride: int) -> Tensor: ...

    @abstractmethod
    def join(self, net: Layers, shortcut: Tensor, branch: Tensor, number: int) -> Tensor: ...

    def preprocess(self, net: Layers, images: Tensor) -> Tensor:
        return (images - net.weight("input/mean", self.shape, initializers.mean_image, trainable=False)) / 128

    def unit(self, net: Layers, name: str, x: Tensor, channels: int, size: int = 3, stride: int = 1) -> Tensor:
        return self.conv(net, name, net.relu(net.bias(f"{name}/before", x)), channels, size, stride)

    def block(self, net: Layers, x: Tensor, channels: int, stride: int, number: int) -> Tensor:
        branch = self.unit(net, "conv2", self.unit(net, "conv1", x, channels, stride=stride), channels)
        if stride > 1:
            rows, columns = (x.shape[axis] for axis in net.spatial_axes(x))
            if rows % 2 or columns % 2:
                raise ValueError("its 2×2 shortcuts need image sides that divide by 4")
            x = self.unit(net, "shortcut", x, channels, stride, stride)
        return self.join(net, x, branch, number)

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        x = stages(net, self.conv(net, "stem", x, WIDTHS[0], 3, 1), self.config.num_layers, self.block)
        return net.head("logits", net.global_pool(net.relu(net.bias("head", x))), self.num_classes)


class ScaleNormResNet(_BiasedResNet):
    def conv(self, net: Layers, name: str, x: Tensor, channels: int, size: int, stride: int) -> Tensor:
        return net.norm(f"{name}/norm", net.conv(name, x, channels, size, stride), offset=False)

    def join(self, net: Layers, shortcut: Tensor, branch: Tensor, number: int) -> Tensor:
        factor = self.config.mult_decay**number
        return shortcut + (branch if factor == 1 else branch * factor)


class ThetaResNet(_BiasedResNet):
    """Normalised kernels keep each branch at unit variance, and a rotation keeps their sum there.

    That holds on average for random kernels, but with 16 channels the level wanders by a factor of 30 over
    110 layers. So each branch starts as a linear map to a vector perpendicular to its shortcut.
    """

    def conv(self, net: Layers, name: str, x: Tensor, channels: int, size: int, stride: int) -> Tensor:
        moment, init = _MOMENT_AFTER_RELU, initializers.looks_linear(quarter_turn=name == "conv2")
        if name == "stem":
            init = initializers.paired_outputs
            moment = net.weight("input/variance", self.shape[2:], initializers.channel_variance, False) / 128**2
        x = net.conv(name, x, channels, size, stride, init=init, input_moment=moment)
        return net.center(name, x) if self.config.center else x

    def join(self, net: Layers, shortcut: Tensor, branch: Tensor, number: int) -> Tensor:
        first = initializers.constant(self.config.theta_init)
        theta = net.per_channel("theta", branch, first, rate=self.config.theta_lr_mult)
        return shortcut * tf.cos(theta) + branch * tf.sin(theta)
