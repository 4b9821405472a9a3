import numpy as np
import pytest

from cifar10_estimator.compat import tf
from cifar10_estimator.pruning import masks, selection
from cifar10_estimator.pruning.settings import parse_pruning

RNG = np.random.default_rng(0)


def mask_of(weights, sparsity, hparams="name=x", last=0.0):
    settings = parse_pruning(hparams)
    mask, threshold = masks.magnitude_mask(tf.constant(weights), np.float64(sparsity), last, settings.block, settings)
    return mask.numpy(), float(threshold)


def test_an_old_string_is_read_as_written():
    settings = parse_pruning(
        "name=cifar10_pruning,begin_pruning_step=10000, end_pruning_step=-1,do_not_prune=[''],nbins=256,use_tpu=False,"
        "weight_sparsity_map=[conv1:0.9,conv2/kernel:0.8],block_pooling_function=MAX,sparsity_function_exponent=3"
    )
    assert (settings.begin_pruning_step, settings.end_pruning_step, settings.block_pooling_function) == (
        10000,
        -1,
        "MAX",
    )
    assert settings.layer_targets() == {"conv1": 0.9, "conv2/kernel": 0.8}


def test_the_schedule_is_the_formula():
    settings = parse_pruning(
        "initial_sparsity=0.1,target_sparsity=0.9,sparsity_function_begin_step=20,sparsity_function_end_step=70"
    )
    steps = np.arange(100)
    expected = 0.9 + (0.1 - 0.9) * (1 - np.clip((steps - 20) / 50, 0, 1)) ** 3
    np.testing.assert_allclose(masks.scheduled_sparsity(settings, tf.constant(steps), 0.9), expected, atol=1e-12)


@pytest.mark.parametrize("sparsity", [0, 0.3, 0.9, 0.9999])
@pytest.mark.parametrize("decimals", [6, 0])
@pytest.mark.parametrize("shape", [(3, 3, 5, 7), (512, 256)])
def test_masks_match_numpy_and_ties_are_kept(sparsity, decimals, shape):
    weights = RNG.standard_normal(shape).round(decimals).astype(np.float32)
    threshold = np.sort(np.abs(weights), None)[::-1][max(1, round(weights.size * (1 - sparsity))) - 1]
    np.testing.assert_equal(mask_of(weights, sparsity), (np.abs(weights) >= threshold, threshold))


@pytest.mark.parametrize("misleading", [1e-6, 1e6])
def test_the_threshold_is_exact_even_if_its_sample_misleads(misleading):
    magnitudes = RNG.random(2**17, np.float32)
    magnitudes[selection.sample_positions(len(magnitudes))] *= misleading
    assert selection.nth_largest(tf.constant(magnitudes), 40_000) == np.sort(magnitudes)[-40_000]


def test_threshold_decay():
    mask, threshold = mask_of(np.arange(1, 11, dtype=np.float32), 0.5, "threshold_decay=0.75", last=2.0)
    assert (threshold, mask.sum()) == (0.75 * 2 + 0.25 * 6, 8)


@pytest.mark.parametrize(("pooling", "pool"), [("AVG", np.mean), ("MAX", np.max)])
def test_blocks_with_short_edges(pooling, pool):
    weights = RNG.standard_normal((1, 1, 7, 10)).astype(np.float32)
    scores = np.array([[pool(np.abs(weights[0, 0, i : i + 2, j : j + 4])) for j in (0, 4, 8)] for i in (0, 2, 4, 6)])
    expected = np.kron(scores > np.median(scores), np.ones((2, 4)))[:7, :10]
    hparams = f"block_height=2,block_width=4,block_pooling_function={pooling}"
    np.testing.assert_array_equal(mask_of(weights, 0.5, hparams)[0][0, 0], expected)
    spatial = RNG.standard_normal((3, 3, 4, 4)).astype(np.float32)
    np.testing.assert_equal(mask_of(spatial, 0.5, hparams), mask_of(spatial, 0.5))


def test_a_block_of_minus_one_spans_the_side():
    weights = RNG.standard_normal((6, 10)).astype(np.float32)
    scores = np.abs(weights).mean(0)
    np.testing.assert_array_equal(mask_of(weights, 0.5, "block_height=-1")[0], [scores > np.median(scores)] * 6)


def test_two_of_four_with_ties():
    weights = RNG.standard_normal((3, 3, 8, 5)).round().astype(np.float32)
    ranks = np.argsort(np.argsort(-np.abs(weights).reshape(-1, 4, 5), 1, kind="stable"), 1)
    mask, _ = masks.two_of_four_mask(tf.constant(weights), np.float64(0.5))
    np.testing.assert_array_equal(mask.numpy().reshape(-1, 4, 5), ranks < 2)
