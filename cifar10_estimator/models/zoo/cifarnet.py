"""The network of TensorFlow's CIFAR-10 tutorial."""

import math

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.initializers import fan_in
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import Network
from cifar10_estimator.models.zoo.slim import slim_names


class CifarNet(Network):
    def preprocess(self, net: Layers, images: Tensor) -> Tensor:
        margin = max(1, min(self.shape[:2]) // 8)
        images = images[:, margin:-margin, margin:-margin]
        mean, variance = tf.nn.moments(images, [1, 2, 3], keepdims=True)
        return (images - mean) * tf.math.rsqrt(tf.maximum(variance, 1 / math.prod(images.shape[1:])))

    def logits(self, net: Layers, x: Tensor) -> Tensor:
        def norm(x: Tensor) -> Tensor:
            return net.local_response_norm(x, radius=4, bias=1.0, alpha=0.001 / 9, beta=0.75)

        x = net.record("conv1", net.relu(net.conv("conv1", x, 64, 5, bias=True, init=fan_in(0.2))))
        x = norm(net.max_pool(x, 3))
        x = net.record("conv2", net.relu(net.conv("conv2", x, 64, 5, bias=True)))
        x = net.flatten(net.max_pool(norm(x), 3))
        x = net.record("local3", net.relu(net.dense("local3", x, 384)))
        x = net.record("local4", net.relu(net.dense("local4", x, 192)))
        return net.head("softmax_linear", x, self.num_classes)

    def foreign_names(self) -> dict[str, str]:
        return slim_names(self, "")
