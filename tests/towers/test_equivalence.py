import functools

import numpy as np
import pytest

from cifar10_estimator import FlatWorker, make_config
from cifar10_estimator.config.building import build_config
from tests.helpers import SMOOTH, SMOOTH_PLAIN, TINY, TINY_PLAIN, Steps, assert_same, unflatten, with_slow


@functools.cache
def one_tower(model, count=1):
    return Steps(count, model=model, num_gpus=1)


@pytest.mark.parametrize("towers", with_slow([3], [2, 4]))
@pytest.mark.parametrize("model", [SMOOTH, "resnet"])
def test_synchronised_towers_make_one_towers_update(model, towers):
    one_tower(model).assert_reached_by(Steps(model=model, num_gpus=towers, sync_batch_norm=True).after)


@pytest.mark.parametrize("model", [SMOOTH_PLAIN, TINY_PLAIN])
def test_the_limits_catch_towers_that_are_weighted_equally(model):
    """Ten examples on three towers are 4, 3 and 3."""
    one, settings = one_tower(model), {"model": model, "synthetic": True, "seed": 1, "sync": True}
    workers = [FlatWorker(make_config(**settings), index=index, batch_sizes=[4, 3, 3]) for index in range(3)]
    gradients = np.stack([worker.compute_gradients() for worker in workers])
    names = [name.removesuffix("/momentum") for name in one.after if name.endswith("/momentum")]

    def stepped(shares):
        return unflatten(workers[0].get_weights() - 0.1 * (shares @ gradients), one.before, names)

    one.assert_reached_by(stepped([0.4, 0.3, 0.3]), names)
    with pytest.raises(AssertionError, match="rounding explains"):
        one.assert_reached_by(stepped([1 / 3] * 3), names)


def test_unsynchronised_towers_differ_but_pool_their_statistics():
    many, one = Steps(model=TINY, num_gpus=3).after, one_tower(TINY).after
    assert np.abs(many["conv1/kernel"] - one["conv1/kernel"]).max() > 1e-4
    assert_same(many, {name: one[name] for name in ("norm1/moving_mean", "norm1/moving_variance")})


def test_the_first_step_sets_the_statistics_to_the_batchs():
    steps = Steps(model=TINY, num_gpus=4)
    x = np.pad(steps.batches(0)["image"] / 128 - 1, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2]
    y = np.einsum("nhwcij,ijck->nhwk", windows, steps.before["conv1/kernel"])
    assert_same(steps.after, {"norm1/moving_mean": y.mean((0, 1, 2)), "norm1/moving_variance": y.var((0, 1, 2))})


@pytest.mark.parametrize(
    "settings",
    [
        {"num_gpus": 4},
        {"num_gpus": 3, "variable_strategy": "GPU"},
        {"num_gpus": 3, "variable_strategy": "replicated"},
        {"num_gpus": 2, "variable_strategy": "replicated", "xla": True, "data_format": "channels_first"},
        {"num_gpus": 2, "accumulate_steps": 3},
        {"num_gpus": 4, "accumulate_steps": 5},
    ],
    ids=str,
)
def test_without_batch_norm_any_arrangement_equals_one_tower(settings):
    steps = Steps(3, model=SMOOTH_PLAIN, **settings)
    for replica in steps.replicas:
        one_tower(SMOOTH_PLAIN, 3).assert_reached_by(replica)


@pytest.mark.parametrize(
    "settings",
    [{"data_format": "channels_first"}, {"data_format": "channels_first", "xla": True}, {"cpu_kernels": False}],
    ids=str,
)
@pytest.mark.parametrize("model", [SMOOTH, "resnet"])
def test_data_formats_and_kernels_agree(model, settings):
    one_tower(model).assert_reached_by(Steps(model=model, num_gpus=1, **settings).after)


def test_dropout_and_flattening_agree_between_data_formats():
    steps = Steps(model=SMOOTH, num_gpus=3, sync_batch_norm=True, data_format="channels_first")
    one_tower(SMOOTH).assert_reached_by(steps.after)


def test_xla_draws_the_same_dropout():
    one_tower(SMOOTH).assert_reached_by(Steps(model=SMOOTH, xla=True).after)


GPU_DEFAULTS = {"xla": True, "variable_strategy": "replicated", "data_format": "channels_first"}


@pytest.mark.parametrize("settings", [{}, GPU_DEFAULTS], ids=str)
def test_mixed_precision_follows_float32(settings):
    mixed, exact = Steps(model=TINY_PLAIN, num_gpus=2, precision="mixed", **settings), one_tower(TINY_PLAIN)
    name = "conv1/kernel/momentum"
    assert 0 < np.linalg.norm(mixed.after[name] - exact.after[name]) < 0.1 * np.linalg.norm(exact.after[name])


def test_an_overflow_skips_the_step_and_halves_the_loss_scale():
    start = {"loss_scale/scale": np.float32(2**40)}
    steps = Steps(1, start, model=TINY_PLAIN, num_gpus=2, precision="mixed", variable_strategy="replicated")
    for replica in steps.replicas:
        np.testing.assert_array_equal(replica["conv1/kernel"], steps.before["conv1/kernel"])
        assert replica["loss_scale/scale"] == 2**39


def test_the_loss_scale_doubles_after_steady_steps():
    start = {"loss_scale/scale": np.float32(4), "loss_scale/steady_steps": np.float32(999)}
    assert Steps(1, start, model=TINY_PLAIN, precision="mixed").after["loss_scale/scale"] == 8


def test_a_gans_towers_equal_one_and_each_pair_is_one_step():
    def after(towers):
        settings = {"model": "tests.networks:TinyGan", "synthetic": True, "optimizer": "sgd", "learning_rate": 0.01}
        settings |= {"num_gpus": towers, "sync_batch_norm": True, "train_batch_size": 7, "seed": 0}
        return Steps(2, **vars(build_config(settings, gan=True)))

    one, three = after(1), after(3)
    one.assert_reached_by(three.after)
    assert one.after["global_step"] == 2
    for name in ("generator/project/kernel", "discriminator/conv/kernel"):
        assert np.abs(one.after[name] - one.before[name]).max() > 1e-5
