import numpy as np
import pytest

from cifar10_estimator.compat import tf
from cifar10_estimator.pruning.pruner import Pruner
from cifar10_estimator.pruning.settings import parse_pruning
from tests.helpers import TINY_PLAIN, Steps, model_named


def pruner_of(hparams):
    return Pruner(parse_pruning(hparams), model_named("lenet", (28, 28, 1)), 100)


@pytest.mark.parametrize(
    ("entries", "targets"),
    [
        ("[conv.*/kernel:0.8]", [0.8, 0.8, 0.5, 0.5]),
        ("[(conv1|fc4):0.1, fc[3]:0.9]", [0.1, 0.5, 0.9, 0.1]),
        ("['^LeNet/fc:0.7']", [0.5, 0.5, 0.7, 0.7]),
        ("[conv:0.2,conv2/weights:0.6]", [0.2, 0.6, 0.5, 0.5]),
        ("['']", [0.5] * 4),
    ],
)
def test_layers_are_named_by_part_or_by_pattern(entries, targets):
    assert list(pruner_of(f"weight_sparsity_map={entries},block_dims_map=['']").targets.values()) == targets


def test_each_layer_may_have_its_own_blocks():
    hparams = "block_dims_map=[logits:4x2],sparsity_function_end_step=1,pruning_frequency=1"
    steps = Steps(1, model=TINY_PLAIN, pruning_hparams=hparams)
    scores = np.abs(steps.after["logits/kernel"]).reshape(-1, 4, 5, 2).mean((1, 3))
    expected = np.kron(scores > np.median(scores), np.ones((4, 2)))
    np.testing.assert_array_equal(steps.after["logits/kernel/mask"], expected)


@pytest.mark.parametrize(
    ("hparams", "said"),
    [
        ("weight_sparsity_map=[*conv:0.5]", "not a regular expression"),
        ("do_not_prune=[(conv]", "not a regular expression"),
        ("block_dims_map=[logits:4]", "write [dense1:4x4"),
        ("block_dims_map=[logit5:4x1]", "names look like logits/kernel"),
        ("block_width=0", "side is 0"),
        ("block_dims_map=[logits:4x1],sparsity_structure=channel", "do not combine"),
    ],
)
def test_wrong_settings_get_one_line(hparams, said, refused, tmp_path):
    flags = ["--synthetic", f"--model={TINY_PLAIN}", f"--job-dir={tmp_path}/job", "--train-steps=1"]
    assert said in refused(*flags, f"--pruning_hparams={hparams}")
    assert not (tmp_path / "job").exists()


def test_what_is_said_of_the_schedule_agrees_with_its_steps():
    rng, model = np.random.default_rng(0), model_named(TINY_PLAIN)
    for _ in range(200):
        begin, length, frequency, end, last = map(int, rng.integers([0, -8, 1, 0, 1], [12, 30, 12, 30, 40]))
        hparams = f"begin_pruning_step={begin},end_pruning_step={begin + length if length >= 0 else -1},"
        pruner = Pruner(
            parse_pruning(f"{hparams}pruning_frequency={frequency},sparsity_function_end_step={end}"), model, last
        )
        steps = np.arange(1, last + 1)
        updates = steps[pruner.is_due(tf.constant(steps))]
        assert bool(pruner.warnings(None)) == (not np.any(updates >= end))
        assert pruner.settled_step == min(updates[updates >= end], default=max(updates, default=0))
