import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.data.batching.batches import Batches, InputShard
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.tools.tower_check import replicas_after
from tests.helpers import SMOOTH_PLAIN, Steps, assert_same

ALL = {"mixup": 0.4, "cutmix": 1, "random_erasing": 0.5, "auto_augment": "trivialaugment"}


@pytest.fixture(scope="module")
def batch_of(data_dir):
    dataset = open_dataset(ce.make_config(data_dir=data_dir))

    def batch(shard=InputShard(120, 0, 120), step=3, **settings):  # noqa: B008
        return Batches(dataset, "train", shard, 0, True, ce.make_config(**settings))(step)

    return batch


@pytest.mark.parametrize("settings", [ALL, {"auto_augment": "randaugment"}], ids=str)
def test_workers_share_out_the_very_batch_that_one_makes(settings, batch_of):
    parts = [batch_of(InputShard.of_worker(index, [33, 7, 5], True), **settings) for index in range(3)]
    whole = batch_of(InputShard(45, 0, 45), **settings)
    assert_same({name: np.concatenate([part[name] for part in parts]) for name in whole}, whole, 0)


def test_mixup_blends_by_the_labels_shares(batch_of):
    plain, mixed = batch_of(), batch_of(mixup=2)
    share = mixed["other_share"][:, None, None, None]
    assert np.abs(mixed["image"] - ((1 - share) * plain["image"] + share * plain["image"][::-1])).max() <= 0.5001
    np.testing.assert_array_equal([mixed["label"], mixed["other_label"]], [plain["label"], plain["label"][::-1]])
    assert share.mean() == pytest.approx(0.5, abs=0.06) and share.var() == pytest.approx(1 / 20, rel=0.3)  # Beta(2, 2)


def changed_box(image, plain):
    rows, columns = np.nonzero((image != plain).any(2))
    return (slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)) if len(rows) else np.s_[:0, :0]


def test_cutmix_pastes_a_box_whose_area_is_the_labels_share(batch_of):
    plain, mixed = batch_of()["image"], batch_of(cutmix=1)
    for image, own, other, share in zip(mixed["image"], plain, plain[::-1], mixed["other_share"]):
        box = changed_box(image, own)
        np.testing.assert_array_equal(image[box], other[box])
        # Where both have the shift's black edge, the box does not show.
        assert (image != own).any(2).mean() <= share <= (image == other).all(2).mean()
    assert 0.15 < mixed["other_share"].mean() < 0.45


def test_erasing_fills_one_box_in_that_share_of_the_images(batch_of):
    plain, erased = batch_of()["image"], batch_of(random_erasing=0.25)["image"]
    areas = np.array([image[changed_box(image, own)].size / image.size for image, own in zip(erased, plain)])
    assert 15 < np.count_nonzero(areas) < 45 and 0.01 < areas[areas > 0].min() < areas.max() < 0.37


def test_randaugments_magnitude_sets_how_far_images_move(batch_of):
    plain = batch_of()["image"].astype(int)
    moved = [
        np.abs(batch_of(auto_augment="randaugment", randaugment_magnitude=m)["image"] - plain).mean((1, 2, 3))
        for m in (0, 9, 30)
    ]
    assert np.median(moved[0]) == 0 and 0 < np.median(moved[1]) < np.median(moved[2])


def test_policies_take_grey_images():
    dataset = open_dataset(ce.make_config(synthetic=True), "lenet")
    plain, changed = (
        Batches(dataset, "train", InputShard(64, 0, 64), 0, True, ce.make_config(**s))(0) for s in ({}, ALL)
    )
    assert changed["image"].shape == (64, 28, 28, 1) and (changed["image"] != plain["image"]).mean() > 0.5


def test_with_all_of_them_towers_and_the_gpu_step_equal_one_tower(data_dir):
    settings = {"model": SMOOTH_PLAIN, "data_dir": data_dir, "class_weights": "balanced", **ALL}
    one = Steps(2, **settings)
    one.assert_reached_by(Steps(2, num_gpus=3, **settings).after)
    for replica in replicas_after(Steps(0, num_gpus=2, variable_strategy="replicated", **settings).plan, 2):
        one.assert_reached_by(replica)
