"""Batches that a device makes, against the host's own."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from cifar10_estimator.data.batching.batches import Batches, InputShard
from cifar10_estimator.data.examples import remembering
from cifar10_estimator.data.label_kinds import CLASSES
from cifar10_estimator.data.on_device.batches import DeviceBatches
from cifar10_estimator.data.on_device.uploaded import Uploaded
from cifar10_estimator.data.opening import dataset_of, open_dataset
from cifar10_estimator.data.sources.arrays import Arrays, Part
from tests.helpers import with_slow

WHOLE, SECOND_WORKER = InputShard(50, 0, 50), InputShard(30, 20, 50)


def differences(batches, stays=True, steps=range(2, 6)):
    """Of each pixel. All else must be equal."""
    on_device = DeviceBatches(batches, stays * 1e9, stays * 1e9)
    assert on_device.stays == stays
    chunk, make, found = on_device.chunk(steps), tf.function(on_device.batch, jit_compile=True, autograph=False), []
    images = on_device.uploaded.all_on(0) if on_device.uploaded else on_device.images
    for row, step in enumerate(steps):
        actual, expected = make({name: each[row] for name, each in chunk.items()}, images), batches(step)
        found.append(np.abs(actual.pop("image").numpy().astype(int) - expected.pop("image")))
        np.testing.assert_equal({name: each.numpy() for name, each in actual.items()}, expected)
    return np.array(found)


def raw_batches(name="none", shape=(32, 32, 3), shard=WHOLE, turns="none", **settings):
    rng = np.random.default_rng(0)
    pixels = rng.integers(rng.integers(0, 99, (70, 1, 1, 1)), rng.integers(99, 257, (70, 1, 1, 1)), (70, *shape))
    source = Arrays(CLASSES, "0123456789", {"train": Part(pixels.astype(np.uint8), rng.integers(0, 10, 70))})
    dataset = dataset_of(source, ce.make_config(preprocessing=name, turns=turns))
    return Batches(dataset, "train", shard, 3, True, ce.make_config(**settings))


@pytest.mark.parametrize("shape", [(32, 32, 3), (9, 20, 1), (1, 2, 3)], ids=str)
@pytest.mark.parametrize("name", ["none", "crop", "crop_flip", "alternating_flip"])
def test_shifts_mirrors_erasing_and_pasting_are_exact(name, shape):
    assert not differences(raw_batches(name, shape, random_erasing=0.7, cutmix=1)).any()


@pytest.mark.parametrize(
    ("turns", "shape", "quarters"), [("half", (9, 20, 3), {0, 2}), ("quarter", (9, 9, 3), {0, 1, 2, 3})]
)
def test_turns_are_numpys_on_the_host_and_on_the_device(turns, shape, quarters):
    batches = raw_batches("none", shape, turns=turns)
    found = [
        next(quarter for quarter in range(4) if np.array_equal(np.rot90(plain, quarter), turned))
        for plain, turned in zip(raw_batches("none", shape)(0)["image"], batches(0)["image"])
    ]
    assert set(found) == quarters and not differences(batches).any()
    assert batches.description == f"Training images are given {turns} turns."


def test_only_square_images_are_turned_by_a_quarter():
    with pytest.raises(ce.UserError, match="--turns=half"):
        raw_batches("none", (9, 20, 3), turns="quarter")


@pytest.mark.parametrize("stays", [True, False])
def test_a_worker_mixes_with_anothers_examples(stays):
    found = differences(raw_batches("crop_flip", shard=SECOND_WORKER, mixup=0.2, cutmix=2, random_erasing=0.3), stays)
    assert found.max() <= 1 and found.mean() < 1e-4


@pytest.mark.parametrize(
    ("name", "shape", "policy"),
    with_slow(
        [("cifarnet", (32, 32, 3), "none"), ("none", (24, 32, 3), "trivialaugment")],
        [("none", (32, 20, 1), "trivialaugment"), ("crop_flip", (32, 32, 3), "randaugment")],
    ),
    ids=str,
)
def test_colours_and_policies_differ_only_where_a_rare_pixel_rounds_the_other_way(name, shape, policy):
    found = differences(raw_batches(name, shape, auto_augment=policy))
    assert (found > 0).mean() < 1e-4 and (found.max() <= 1 or policy == "randaugment")  # its second change amplifies


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number, size in enumerate([(50, 40), (31, 70), (12, 9), (24, 24), (130, 11), (96, 128)] * 3):
        (exif := Image.Exif())[274] = 6 if number % 4 == 0 else 1
        (folder / "train" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8))
        image.save(folder / "train" / str(number % 2) / f"{number}.{'jpg' if number % 5 else 'png'}", exif=exif)
    return folder


@pytest.mark.parametrize(
    ("settings", "interpolation"),
    with_slow(
        [
            ({"preprocessing": "inception", "mixup": 1}, "bilinear"),
            ({"resize": "pad", "shrink_photos": True}, "bicubic"),
        ],
        [({"preprocessing": "vgg"}, "bicubic"), ({"resize": "squash"}, "bilinear")],
    ),
    ids=str,
)
def test_crops_of_photos_are_pillows(settings, interpolation, photos):
    config = ce.make_config(data_dir=photos, image_size=24, **{"preprocessing": "photo"} | settings)
    dataset = open_dataset(dataclasses.replace(config, interpolation=interpolation))
    found = differences(Batches(dataset, "train", WHOLE, 3, True, config))
    assert found.max() <= 1 and found.mean() < 1e-4


@pytest.mark.parametrize("are_resized", [True, False])
def test_images_that_were_uploaded_before_give_the_hosts_batches(are_resized, photos):
    config = ce.make_config(data_dir=photos, image_size=24, preprocessing="photo", resize="squash")
    dataset = open_dataset(config)
    pixels, places = remembering(dataset.pixels), np.arange(3, len(dataset.index))
    uploaded = Uploaded(places, pixels.read(places), ["/device:CPU:0"])
    pixels = pixels._replace(uploaded=uploaded, are_resized=np.full(len(dataset.index), are_resized))
    some = dataclasses.replace(dataset, pixels=pixels, index=dataset.index.select(dataset.index.places > 5))
    found = differences(Batches(some, "train", WHOLE, 3, True, config))
    assert found.max() <= 1 and found.mean() < 1e-4
