"""Simonyan and Zisserman 2014 (arXiv 1409.1556), with TF-slim's layer names."""

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.initializers import fan_in
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import Network
from cifar10_estimator.models.zoo.slim import slim_names


class Vgg16(Network):
    _STAGES = ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512))
    _RGB_MEANS = (123.68, 116.78, 103.94)

    def preprocess(self, net: Layers, images: Tensor) -> Tensor:
        return images - tf.constant(self._RGB_MEANS)

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        for stage, (depth, channels) in enumerate(self._STAGES, 1):
            for number in range(1, depth + 1):
                init = fan_in(2 / 128**2 if stage == number == 1 else 2)  # its input is not scaled down
                x = net.relu(net.conv(f"conv{stage}/conv{stage}_{number}", x, channels, bias=True, init=init))
            x = net.record(f"pool{stage}", net.max_pool(x))
        x = net.flatten(x)
        for name in ("fc6", "fc7"):
            x = net.dropout(f"{name}/dropout", net.record(name, net.relu(net.dense(name, x, 4096))))
        return net.head("fc8", x, self.num_classes)

    def foreign_names(self) -> dict[str, str]:
        return slim_names(self, "vgg_16/")
