"""More of the recorded jobs' own code, which the first release could not run. Never change it."""

import numpy as np

from cifar10_estimator import GradientTransform, Network


class AnyLabels(Network):
    def logits(self, net, x):
        x = net.conv("conv", x, 4, stride=2, bias=True)
        return net.dense("logits", net.flatten(net.average_pool(x, 8, 8)), self.num_classes)


class Smoothed(GradientTransform):
    def init(self, weights):
        return {f"{name}/last": np.zeros_like(weight) for name, weight in weights.items()}

    def update(self, gradients, state, weights, step):
        mean = {name: (gradient + state[f"{name}/last"]) / 2 for name, gradient in gradients.items()}
        return mean, {f"{name}/last": value for name, value in mean.items()}


def keras_model():
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Rescaling(1 / 128, -1), keras.layers.Conv2D(4, 4, 4, "valid", use_bias=False, name="conv")]
    layers += [keras.layers.BatchNormalization(name="norm"), keras.layers.Activation("tanh")]
    layers += [keras.layers.AveragePooling2D(4), keras.layers.Flatten(), keras.layers.Dense(10, name="logits")]
    return keras.Sequential([keras.Input((32, 32, 3)), *layers])
