"""Ray's shards, called directly, against the update in one piece."""

import dataclasses

import numpy as np
import pytest

from cifar10_estimator import UserError, make_config
from cifar10_estimator.cluster.ray.actors import Order, Shard, ShardReport, Worker
from cifar10_estimator.cluster.ray.sharding import Sharding, cuts_of, pieces_of
from cifar10_estimator.optim.contract import GradientTransform
from cifar10_estimator.towers.sums import Sums
from cifar10_estimator.towers.vectors import Vector
from cifar10_estimator.training.plan import make_plan
from tests.helpers import SMOOTH, SMOOTH_PLAIN, Steps


def on_shards(steps, count):
    plan, values = steps.plan, steps.before
    sharding = Sharding(plan.model, plan.update, count)
    same = sharding.update, Sums(plan.model.objectives[0], plan.model.weights), plan.rates.factors
    shards = [
        Shard(*same, pieces, sharding.on_shard(number, values), sharding.shared, False, plan.seed)
        for number, pieces in enumerate(sharding.pieces)
    ]
    worker, shared = (
        Worker(plan.config, 0, [10], sharding.cuts, {}, plan.history),
        {name: values[name] for name in sharding.shared},
    )
    for step in range(len(steps.outputs)):
        report, *pieces = worker.work(step, step, False, shared, *(shard.weights() for shard in shards))
        order, totals = Order(step, float(plan.rates.step(step).learning_rate), np.ones(1, np.float32), False), []
        results = [shard.begin(order, report, piece) for shard, piece in zip(shards, pieces, strict=True)]
        while not isinstance(results[0], ShardReport):
            totals.append(sum(results))
            results = [shard.advance(totals) for shard in shards]
        shared = results[0].state
    return sharding, sharding.join([shard.values() for shard in shards])


@pytest.mark.parametrize(
    ("settings", "cuts_weights"),
    [
        ({"optimizer": "adamw", "weight_decay": 0.1, "moving_average_decay": 0.5, "clip_gradient_norm": 0.1}, True),
        ({"optimizer": "muon", "clip_gradient_norm": 0.1}, False),
        ({"model": SMOOTH_PLAIN, "per_example_clip": 1, "noise_multiplier": 1}, False),
    ],
    ids=str,
)
def test_shards_make_the_whole_update(settings, cuts_weights):
    steps = Steps(3, **{"model": SMOOTH, "learning_rate": 0.01} | settings)
    sharding, joined = on_shards(steps, 4)
    assert len(sharding.pieces) > 1 and joined.keys() == steps.after.keys() - {"global_step"}
    shapes = [(piece.shape, steps.after[name].shape) for pieces in sharding.pieces for name, piece in pieces.items()]
    assert any(piece != whole for piece, whole in shapes) == cuts_weights
    steps.assert_reached_by(joined)


def test_all_shards_skip_an_overflow_and_halve_the_loss_scale():
    steps = Steps(2, {"loss_scale/scale": np.float32(2**40)}, model=SMOOTH_PLAIN, precision="mixed")
    joined = on_shards(steps, 3)[1]
    assert joined.pop("loss_scale/scale") == 2**38
    np.testing.assert_equal(joined, {name: steps.before[name] for name in joined})


def test_a_transform_that_does_not_say_what_it_couples_is_never_cut():
    class Unknown(GradientTransform):
        def update(self, gradients, state, weights, step):
            return gradients, {}

    plan = make_plan(make_config(synthetic=True, model=SMOOTH))
    update = dataclasses.replace(plan.update, on_sum=Unknown())
    assert len(Sharding(plan.model, update, 1).pieces) == 1
    with pytest.raises(UserError, match="cannot be sharded; use --ps=1"):
        Sharding(plan.model, update, 2)


def test_pieces_cover_every_number_once():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shapes = {f"w{number}": tuple(rng.integers(1, 5, rng.integers(3))) for number in range(rng.integers(1, 6))}
        layout, shards, whole = Vector(shapes), rng.integers(1, 9), rng.random() < 0.5
        vector, cuts = np.arange(layout.size, dtype=np.float32), cuts_of(layout, shards, whole)
        arrays, seen = layout.split_arrays(vector), []
        assert len(cuts) <= shards + 1
        for low, high in zip(cuts, cuts[1:]):
            for name, piece in pieces_of(layout, low, high).items():
                np.testing.assert_array_equal(arrays[name].ravel()[piece.in_array], vector[low:high][piece.in_shard])
                assert piece.shape == shapes[name] or not whole
                seen += vector[low:high][piece.in_shard].tolist()
        assert seen == vector.tolist()
