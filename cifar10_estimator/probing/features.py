"""What a model's head takes, computed once for each image."""

import functools
import hashlib
import time

import numpy as np

from cifar10_estimator.config.models import MODELS
from cifar10_estimator.config.schema import Config
from cifar10_estimator.console import ProgressBar
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.index import Index
from cifar10_estimator.errors import UserError
from cifar10_estimator.models.classifying import EMBEDDINGS
from cifar10_estimator.models.contract import Model, Values
from cifar10_estimator.models.layouts import random_pass
from cifar10_estimator.models.plain import PlainModel
from cifar10_estimator.probing.cache import FeatureCache
from cifar10_estimator.tasks.contract import LOGITS
from cifar10_estimator.towers.inference import Predictor

_VERSION = 1  # raise it when an image's pixels, or a network's arithmetic, change
_SAVING_SECS = 30.0
_AFFECTING = "batch_norm_epsilon", "test_time_augmentation", "byte_order", "image_shape"

Caches = dict[str, FeatureCache]  # those that a run has opened, by key


def logits_of(model: Model, weights: Values, features: np.ndarray) -> np.ndarray:
    kernel, *bias = (weights[name] for name in model.head)
    return features @ kernel + sum(bias)


def _ends_in_dense_layer(model: Model) -> bool:
    shapes = [model.weights[name].shape for name in model.head]
    outputs = (model.task.outputs,)
    if not (shapes and shapes[0][1:] == outputs and shapes[1:] in ([], [outputs])):
        return False
    weights, batch = random_pass(model)
    found = PlainModel(model)(weights, batch)
    limit = 1e-3 * np.abs(found[LOGITS]).max()
    return EMBEDDINGS in found and np.allclose(logits_of(model, weights, found[EMBEDDINGS]), found[LOGITS], 0, limit)


def check_head(model: Model) -> None:
    if not (model.pretrained or _ends_in_dense_layer(model)):
        raise UserError(
            f"A probe needs logits that come straight from a dense layer, and those of {model.name} do not; end it "
            "in one, or train it with another recipe."
        )


def check_scaling(model: Model) -> None:
    """A temperature is folded into the head, so that every export has it."""
    if model.pretrained:
        return
    weights, batch = random_pass(model)
    plain, halved = PlainModel(model), {name: weights[name] / 2 for name in model.head}
    whole, half = (plain(each, batch)[LOGITS] for each in (weights, weights | halved))
    if not np.allclose(whole, 2 * half, 0, 1e-3 * np.abs(whole).max()):
        raise UserError(
            f"--calibrate needs logits that are proportional to the last layer's weights, and those of {model.name} "
            "are not; end it in a dense layer, or give --nocalibrate."
        )


def check_bias(model: Model) -> None:
    """An operating point is folded into the head too."""
    if not (model.pretrained or (len(model.head) == 2 and _ends_in_dense_layer(model))):
        raise UserError(
            f"--normal-class needs a logit for each class, straight from a dense layer with a bias, and {model.name} "
            "has none; end it in one, or give another --model."
        )


def _key(predictor: Predictor, weights: Values, config: Config, data: DataSpec) -> str:
    model, own = predictor.model, config.pretrained
    network = (
        (own.family, own.layout, own.mean, own.deviation, config.rich_features)
        if own
        else (model.name, config.mult_decay)
    )
    pixels = data.of_pixels, [getattr(config, name) for name in _AFFECTING]
    key = hashlib.sha256(repr((_VERSION, network, pixels, predictor.dtype.name, predictor.devices.on_gpus)).encode())
    for name in model.weights:
        if name not in model.head:
            key.update(weights[name].tobytes())
    return key.hexdigest()[:32]


def _keys_of(index: Index) -> list[int]:
    """Records of another size keep their files' digests, so a key has the checksum of what is read too."""
    return (index.digests ^ index.checksums).tolist()


class Features:
    def __init__(self, predictor: Predictor, weights: Values, config: Config, data: DataSpec, caches: Caches) -> None:
        self._caches = caches
        self._predictor, self._weights, self._config, self._data = predictor, weights, config, data

    @functools.cached_property
    def _cache(self) -> FeatureCache:
        """Not on disk for the user's own network, whose code may change under the same name and weights."""
        if (key := _key(self._predictor, self._weights, self._config, self._data)) not in self._caches:
            is_ours = self._config.pretrained or self._predictor.model.name in MODELS
            self._caches[key] = FeatureCache(key if is_ours else None)
        return self._caches[key]

    @property
    def computed(self) -> int:
        """How many images the cache did not have."""
        return self._cache.added

    def _checked(self, features: np.ndarray) -> np.ndarray:
        if not np.isfinite(features).all():
            raise UserError(f"{self._config.model} gives features that are NaN or infinite; check its weights.")
        return features

    def count_cached(self, index: Index) -> int:
        return sum(key in self._cache.known for key in _keys_of(index))

    def __call__(self, examples: Examples, again: bool = False) -> np.ndarray:
        """With `again`, it computes them whatever the cache has."""
        cache, keys = self._cache, _keys_of(examples.index)
        missing = {key: position for position, key in enumerate(keys) if again or key not in cache.known}
        waiting, saved_at = iter(missing), time.monotonic()
        new = examples.select(np.array(list(missing.values()), int))
        try:
            with ProgressBar("Computing features", len(missing)) as progress:
                for found in self._predictor.in_batches(self._weights, new, self._config.eval_batch_size):
                    cache.known |= {key: row for row, key in zip(self._checked(found[EMBEDDINGS]), waiting)}
                    progress.update(len(found[EMBEDDINGS]))
                    if time.monotonic() - saved_at > _SAVING_SECS:
                        cache.save()
                        saved_at = time.monotonic()
        finally:
            cache.save()
        return np.stack([cache.known[key] for key in keys])
