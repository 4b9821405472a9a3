"""TF-slim's LeNet."""

from cifar10_estimator.compat import Tensor
from cifar10_estimator.models.initializers import fan_in
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import Network
from cifar10_estimator.models.zoo.slim import slim_names


class LeNet(Network):
    def logits(self, net: Layers, x: Tensor) -> Tensor:
        # ReLU and max pooling commute, and pooling first leaves a quarter of the work.
        x = net.record("conv1", net.relu(net.max_pool(net.conv("conv1", x, 32, 5, bias=True, init=fan_in(1)))))
        x = net.record("conv2", net.relu(net.max_pool(net.conv("conv2", x, 64, 5, bias=True, init=fan_in(1)))))
        x = net.record("fc3", net.relu(net.dense("fc3", net.flatten(x), 1024, init=fan_in(1))))
        return net.head("fc4", net.dropout("dropout3", x), self.num_classes)

    def foreign_names(self) -> dict[str, str]:
        return slim_names(self, "LeNet/")
