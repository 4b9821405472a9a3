"""A tower's metrics and batch statistics as one vector, in a form that towers and workers can simply add up."""

from collections.abc import Mapping, Sequence

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.contract import Objective, Role, WeightSpec
from cifar10_estimator.towers.vectors import Vector, concatenated, in_shapes


class Sums:
    """The metrics, then the means, then the variances as second moments."""

    def __init__(self, objective: Objective, weights: Mapping[str, WeightSpec]) -> None:
        own = {name: spec for name, spec in weights.items() if name.startswith(objective.prefix)}
        self._metrics = objective.metrics
        self._means = Vector({name: spec.shape for name, spec in own.items() if spec.role is Role.MEAN})
        self._variances = Vector({name: spec.shape for name, spec in own.items() if spec.role is Role.VARIANCE})
        self.size = len(self._metrics) + self._means.size + self._variances.size
        self._mean_of = {name: own[name].mean for name in self._variances.shapes}

    def _squared_means(self, statistics: Mapping[str, Tensor]) -> Tensor:
        return tf.square(self._variances.join({name: statistics[mean] for name, mean in self._mean_of.items()}))

    def pack(self, metrics: Sequence[Tensor], statistics: Mapping[str, Tensor]) -> Tensor:
        """`metrics` are by example."""
        parts = [tf.reduce_mean(tf.stack(metrics), 1)]
        if self._means.shapes:
            parts.append(self._means.join(statistics))
        if self._variances.shapes:
            parts.append(self._variances.join(statistics) + self._squared_means(statistics))
        return concatenated(parts)

    def unpack(self, sums: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """From the average over a batch: its metrics, and its statistics by the weights' names."""
        metrics, means, second_moments = in_shapes(
            sums, [(len(self._metrics),), self._means.shape, self._variances.shape]
        )
        statistics = self._means.split(means)
        if self._variances.shapes:
            statistics |= self._variances.split(tf.nn.relu(second_moments - self._squared_means(statistics)))
        return dict(zip(self._metrics, tf.unstack(metrics))), statistics
