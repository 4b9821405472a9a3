"""What a step measures besides its objective, and the tags that TensorBoard shows it under."""

import re
from collections.abc import Callable, Iterable, Sequence

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import ActivationSummary
from cifar10_estimator.models.contract import Objective
from cifar10_estimator.optim.contract import Tensors

ORIGINAL, MODIFIED = "_ORG", "_MODIFIED"  # the ends of the gradient histograms' tags
GRADIENT_SECS, WAITING_SECS, STALENESS = "time/gradient_secs", "time/waiting_secs", "time/staleness_steps"

_ACTIVATION_MEASURES: dict[str, Callable[[Tensor], Tensor]] = {
    ActivationSummary.MEAN: tf.reduce_mean,
    ActivationSummary.RMS: lambda x: tf.sqrt(tf.reduce_mean(tf.square(x))),
    ActivationSummary.HISTOGRAM: tf.identity,
}


def noise_terms(squares: Tensor, sizes: list[int], batch_squared_norm: Tensor) -> Tensors:
    """What the towers' disagreement says of the gradient noise (McCandlish et al. 2018, appendix A).

    `squares` holds the squared norm of each tower's gradient, weighted by its share of the batch.
    """
    big, small = sum(sizes), sum(sizes) / len(sizes)
    # Its expectation is |G|² + S / small, however unequal the towers are.
    small_squared_norm = tf.reduce_sum(squares * [big / size for size in sizes])
    own = tf.reduce_sum(squares)
    return {
        "gradient_noise/signal": (big * batch_squared_norm - small * small_squared_norm) / (big - small),
        "gradient_noise/variance": (small_squared_norm - batch_squared_norm) / (1 / small - 1 / big),
        # The mean cosine between two towers' gradients, weighted by their norms.
        "gradient_noise/tower_agreement": tf.math.divide_no_nan(
            batch_squared_norm - own, tf.square(tf.reduce_sum(tf.sqrt(squares))) - own
        ),
    }


def activation_details(kinds: Sequence[str], activations: Tensors) -> Tensors:
    return {
        f"activation_{kind}/{name}": _ACTIVATION_MEASURES[kind](tf.cast(x, tf.float32))
        for kind in kinds
        for name, x in activations.items()
    }


def with_loss(objective: Objective, scalars: Tensors) -> Tensors:
    """Adds the whole loss, and puts the objective's prefix before each tag."""
    scalars = scalars | {"loss": scalars[objective.metrics[0]] + scalars["weight_decay"]}
    return {objective.prefix + tag: value for tag, value in scalars.items()}


def watched_weights(pattern: str, names: Iterable[str]) -> list[str]:
    """Those of --param-histograms."""
    return [name for name in names if pattern and re.search(pattern, name)]


def clock(after: Tensor, host: str) -> Tensor:
    """The time at which a tensor is ready."""
    with tf.device(after.device):
        glimpse = tf.reshape(after, [-1])[:1]
    # A copy to the host, unlike a control edge, waits for a GPU to finish.
    with tf.device(host), tf.control_dependencies([tf.identity(glimpse)]):
        return tf.timestamp()
