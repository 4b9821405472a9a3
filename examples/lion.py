"""Lion (Chen et al. 2023, arXiv 2302.06675).

python main.py --optimizer=examples.lion:Lion --learning-rate=3e-4 --weight-decay=0.1 --job-dir=jobs/lion
"""

import tensorflow as tf

import cifar10_estimator as ce


class Lion(ce.Optimizer):
    slots = ("lion_momentum",)
    coupling = ce.Coupling.ELEMENTWISE
    decouples_weight_decay = True

    def move(self, gradient, weight, slots, rate):
        direction = tf.sign(self.momentum * slots[0] + (1 - self.momentum) * gradient)
        return rate * direction, [0.99 * slots[0] + 0.01 * gradient]
