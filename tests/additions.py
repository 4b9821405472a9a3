"""One of each thing that docs/architecture.md shows how to add. test_additions.py checks that they are its examples."""

from cifar10_estimator import Callback
from cifar10_estimator.compat import tf
from cifar10_estimator.data.batching.augment import MIRROR, Augmentation
from cifar10_estimator.optim.contract import Coupling
from cifar10_estimator.optim.optimizers import Optimizer


class RmsProp(Optimizer):
    coupling = Coupling.ELEMENTWISE
    slots = ("mean_square",)

    def move(self, gradient, weight, slots, rate):
        mean_square = self.momentum * slots[0] + (1 - self.momentum) * gradient**2
        return rate * gradient / tf.sqrt(mean_square + 1e-7), [mean_square]


@Augmentation
def negative(images, draws):
    chosen = draws[:, MIRROR] < 0.5
    return tf.where(chosen[:, None, None, None], 255 - images, images)


def squeeze_and_excite(net, name, x):
    with net.scope(name):
        hidden = net.relu(net.dense("squeeze", net.global_pool(x), net.channels(x) // 4))
        gates = tf.sigmoid(net.dense("excite", hidden, net.channels(x)))
    return x * net.unflatten(gates, 1, 1)


class StopAtAccuracy(Callback):
    def after_evaluation(self, run, metrics):
        if metrics["accuracy"] >= 0.9:
            run.stop()
