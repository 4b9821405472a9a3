import numpy as np
import pytest

from cifar10_estimator import UserError, create_network, make_config
from tests.helpers import assert_same, latest, save_v1


def weights(**settings):
    return create_network(make_config(**{"synthetic": True, "num_layers": 8} | settings))[1]


def test_patterns_choose_what_is_loaded_and_it_is_reported(trained, capsys):
    loaded = weights(warm_start_from=trained, warm_start_include="stage|logits", warm_start_exclude="^logits")
    stored, fresh = latest(trained), weights()
    assert_same(loaded, {name: (stored if name.startswith("stage") else fresh)[name] for name in fresh}, 0)
    assert "loaded 30 of 37" in capsys.readouterr().err


def test_the_tensorflow_1_example_loads_without_its_eleventh_logit(tmp_path):
    rng, values = np.random.default_rng(0), {}
    for number, shape in enumerate([(3, 16), (16, 16), (16, 16), (16, 32), (32, 32), (32, 64), (64, 64)]):
        suffix = f"_{number}" if number else ""
        values[f"resnet/conv2d{suffix}/kernel"] = rng.random((3, 3, *shape), np.float32)
        for leaf in ("gamma", "beta", "moving_mean", "moving_variance"):
            values[f"resnet/BatchNorm{suffix}/{leaf}"] = rng.random(shape[1], np.float32)
    values |= {"resnet/dense/kernel": rng.random((64, 11), np.float32), "resnet/dense/bias": rng.random(11, np.float32)}
    save_v1(tmp_path / "model.ckpt-9", values)
    expected = {
        "stem/conv/kernel": values["resnet/conv2d/kernel"],
        "stage1/block1/conv2/kernel": values["resnet/conv2d_2/kernel"],
        "stage3/block1/norm1/moving_variance": values["resnet/BatchNorm_5/moving_variance"],
        "logits/kernel": values["resnet/dense/kernel"][:, :10],
        "logits/bias": values["resnet/dense/bias"][:10],
    }
    assert_same(weights(warm_start_from=tmp_path), expected, 0)


def test_a_wrong_shape_is_named(tmp_path):
    prefix = save_v1(tmp_path / "other.ckpt", {"stem/norm/beta": np.zeros(7, np.float32)})
    with pytest.raises(UserError, match=r"stem/norm/beta has shape \(7,\).*--warm-start-exclude=stem/norm"):
        weights(warm_start_from=prefix)
