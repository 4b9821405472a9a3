"""Batch norm over all towers."""

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.contract import PoolMoments
from cifar10_estimator.towers.stages import SumOverTowers


def pooling(sum_over_towers: SumOverTowers, tower: Tensor, towers: int, examples: int) -> PoolMoments:
    """Each tower fills its own row of the sum, and so gets everyone's moments. Second moments would lose digits."""

    def pool(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        own = tf.stack([mean, variance, tf.fill(mean.shape, float(examples))])
        means, variances, counts = tf.unstack(sum_over_towers(tf.one_hot(tower, towers)[:, None] * own[:, None]))
        shares = tf.stop_gradient(counts / tf.reduce_sum(counts, 0))
        mean = tf.reduce_sum(shares * means, 0)
        return mean, tf.reduce_sum(shares * (variances + tf.square(means - mean)), 0)

    return pool
