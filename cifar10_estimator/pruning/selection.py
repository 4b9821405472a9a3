"""The n-th largest of many magnitudes: exact, and without ordering them all."""

from cifar10_estimator.compat import Tensor, tf

_SAMPLE = 2**14
_MARGIN = 2**8  # places in the sample: at least four standard deviations of where the answer falls
_STRIDE = 2654435761  # a prime, so that the sample follows no row or column


def _directly(values: Tensor, rank: Tensor) -> Tensor:
    return tf.raw_ops.NthElement(input=values, n=rank - 1, reverse=True)


def sample_positions(size: int) -> Tensor:
    return tf.range(_SAMPLE, dtype=tf.int64) * _STRIDE % size


def nth_largest(magnitudes: Tensor, rank: Tensor) -> Tensor:
    """`rank` 1 is the largest.

    NthElement takes one CPU core, wherever the tensor is. So a sample brackets the answer, and it
    gets only the few magnitudes between.
    """
    flat = tf.reshape(magnitudes, [-1])
    size = flat.shape[0]
    if size <= 4 * _SAMPLE:
        return _directly(flat, rank)
    sample = tf.concat([tf.gather(flat, sample_positions(size)), [0.0, float("inf")]], 0)
    place = tf.cast(tf.cast(rank, tf.float32) * (_SAMPLE / size), tf.int32)
    high, low = (_directly(sample, tf.clip_by_value(place + off, 1, _SAMPLE + 2)) for off in (-_MARGIN, _MARGIN))
    above = flat > high
    between = tf.gather_nd(flat, tf.where((flat >= low) & ~above))
    rank_between = rank - tf.cast(tf.math.count_nonzero(above), tf.int32)  # a GPU would sum int32 on the host
    is_between = (rank_between >= 1) & (rank_between <= tf.size(between))
    return tf.cond(is_between, lambda: _directly(between, rank_between), lambda: _directly(flat, rank))
