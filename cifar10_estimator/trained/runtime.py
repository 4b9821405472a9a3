"""A model on its devices: the sessions and the cached features that all its checkpoints share."""

from typing import Any

from cifar10_estimator.compat import tf
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.exports.checked import Exporter
from cifar10_estimator.models.contract import Model, Values
from cifar10_estimator.probing.features import Caches, Features
from cifar10_estimator.probing.probe import Probe
from cifar10_estimator.towers.devices import Devices
from cifar10_estimator.towers.inference import Predictor, quick_predictor


class Runtime:
    """A session starts when it is first used, and ends with `close`."""

    def __init__(
        self,
        model: Model,
        devices: Devices,
        config: Config,
        data: DataSpec,
        batch_size: int,
        caches: Caches | None = None,
    ) -> None:
        """Give `caches` to share features with another."""
        self.model, self.devices, self.config, self.data, self._batch_size = model, devices, config, data, batch_size
        self.exporter = Exporter(model, data)
        self._predictors: dict[tuple[Model, Any], Predictor] = {}
        self._caches: Caches = {} if caches is None else caches
        self.quick = quick_predictor(model, devices, batch_size)
        if self.quick.rough:
            self._predictors[model, self.quick.rough.dtype] = self.quick.rough
        else:
            self._predictors[model, tf.float32] = self.quick

    def predictor(self, dtype: Any = tf.float32, model: Model | None = None) -> Predictor:
        """`model` may be a calibrated copy of its own."""
        model = model or self.model
        if (model, dtype) not in self._predictors:
            self._predictors[model, dtype] = Predictor(model, self.devices, self._batch_size, dtype)
        return self._predictors[model, dtype]

    @property
    def rough(self) -> Predictor:
        """For many images, where the last digits do not matter."""
        return self.quick.rough or self.quick

    def features(self, weights: Values) -> Features:
        return Features(self.rough, weights, self.config, self.data, self._caches)

    def probe(self, weights: Values) -> Probe:
        return Probe(self.quick, weights, self.config, self.data, self._caches)

    def close(self) -> None:
        for predictor in (self.quick, *self._predictors.values()):
            predictor.close()
        self._caches = {}
