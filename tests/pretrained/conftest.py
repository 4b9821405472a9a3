import functools

import pytest

from cifar10_estimator.arrays import cache
from tests.pretrained.published import publish, write_photos


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """From a name in library_features.CONFIGS to its folder."""
    return functools.cache(functools.partial(publish, parent=tmp_path_factory.mktemp("published")))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(autouse=True)
def feature_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_dir", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "features"
