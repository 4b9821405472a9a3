"""Top-k compression with error feedback (Stich et al. 2018, arXiv 1809.07599).

python main.py --worker-transforms=examples.top_k:TopK --gradient-histograms --job-dir=jobs/top-k
"""

import math

import numpy as np
import tensorflow as tf

import cifar10_estimator as ce


class TopK(ce.GradientTransform):
    """Sends only the largest numbers of each gradient, and adds the rest to the next step's."""

    def __init__(self, share=0.01):
        self.share = share

    def init(self, weights):
        return {f"{name}/residual": np.zeros_like(weight) for name, weight in weights.items()}

    def update(self, gradients, state, weights, step):
        sent, residuals = {}, {}
        for name, gradient in gradients.items():
            whole = gradient + state[f"{name}/residual"]
            count = math.ceil(self.share * math.prod(whole.shape))
            least = tf.math.top_k(tf.reshape(tf.abs(whole), [-1]), count).values[-1]
            sent[name] = tf.where(tf.abs(whole) >= least, whole, 0.0)
            residuals[f"{name}/residual"] = whole - sent[name]
        return sent, residuals
