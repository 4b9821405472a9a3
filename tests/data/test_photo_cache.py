"""Decoded photos are kept, and large ones are decoded at a reduced scale."""

import csv
import os

import numpy as np
import pytest
from PIL import Image, ImageOps

import cifar10_estimator as ce
from cifar10_estimator.data.batching.batches import Batches, InputShard
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.data.photos import images
from cifar10_estimator.data.photos.cache import Room
from cifar10_estimator.files import trim_cache
from cifar10_estimator.kernels import photos as kernels
from tests.data import profiles
from tests.helpers import command

pytestmark = pytest.mark.no_exports


def save_smooth(path, size, orientation=1, seed=0, **options):
    (exif := Image.Exif())[274] = orientation
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(path, exif=exif, **options)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number, size in enumerate([(40, 30), (300, 200), (21, 90), (130, 130)] * 6):
        name = f"{number % 2}/{number}.{'png' if number % 7 == 0 else 'jpg'}"
        save_smooth(
            root / name,
            size,
            1 + number % 3 * 3,
            number,
            icc_profile=profiles.wide_gamut() if number % 5 == 0 else None,
        )
    return root


@pytest.fixture
def decoded(monkeypatch):
    """The size of each decoding, or None for a part's."""
    sizes, decode, by_kernel = [], images.decode, kernels.cut_out_jpeg
    monkeypatch.setattr(images, "decode", lambda *given: sizes.append((image := decode(*given)).size) or image)
    monkeypatch.setattr(kernels, "cut_out_jpeg", lambda *given, **more: sizes.append(None) or by_kernel(*given, **more))
    return sizes


@pytest.mark.parametrize("shrinks", [False, True])
@pytest.mark.parametrize("room", [Room(1e9), Room(0, 1e9), Room(2e4, 1e9)], ids=["memory", "disk", "both"])
def test_batches_are_the_same_from_any_cache_and_need_no_second_decoding(room, shrinks, folder, decoded):
    dataset = open_dataset(ce.make_config(data_dir=folder, preprocessing="photo", image_size=16, shrink_photos=shrinks))
    shard = InputShard(len(dataset.subsets["train"]), 0, len(dataset.subsets["train"]))
    cached, plain = (Batches(dataset, "train", shard, 0, True, None, each) for each in (room, Room()))
    expected = [plain(epoch) for epoch in range(3)]
    decoded.clear()
    np.testing.assert_equal([cached(epoch) for epoch in range(3)], expected)
    assert len(decoded) == shard.size


def test_photos_that_do_not_fit_are_decoded_each_time(folder, decoded):
    dataset = open_dataset(ce.make_config(data_dir=folder, preprocessing="photo", image_size=16))
    batches = Batches(dataset, "train", InputShard(9, 0, 9), 0, True, None, Room(1e4, 1e4))
    decoded.clear()
    assert [len(batches(step)["image"]) for step in range(5)] == [9] * 5 and len(decoded) >= 45


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_jpeg_is_decoded_small_and_upright_however_it_is_turned(orientation, tmp_path, decoded):
    path, data = save_smooth(tmp_path / "a.jpg", (1203, 802), orientation), DataSpec((32, 32, 3), (), shrinks=True)
    upright = ImageOps.exif_transpose(Image.open(path))
    whole, middle = images.whole(path.read_bytes(), data), images.load(path, data)
    assert sorted(whole.shape[:2]) == [48, 72] and [sorted(size) for size in decoded] == [[101, 151]] * 2
    # At an eighth, the file's colours have half the detail that is kept. A wrong turn would differ by some 70.
    assert np.abs(whole - np.float32(upright.resize(whole.shape[1::-1], Image.Resampling.LANCZOS))).mean() < 3
    assert np.abs(middle - np.float32(ImageOps.fit(upright, (32, 32), Image.Resampling.BILINEAR))).mean() < 3


@pytest.mark.parametrize(("flags", "size"), [([], (600, 800)), (["--shrink-photos"], (75, 100))], ids=str)
def test_predict_decodes_each_photo_once_and_at_the_jobs_own_scale_unless_told(flags, size, trained, tmp_path, decoded):
    paths = [save_smooth(tmp_path / f"in/{number}.jpg", (800, 600), 6, number) for number in range(5)]
    paths[1].write_bytes(paths[1].read_bytes()[:900])
    command("predict", f"--job-dir={trained}", f"--input={tmp_path}/in", f"--output={tmp_path}/out.csv", *flags)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["id"] for row in rows] == list(map(str, [paths[0], *paths[2:]])) and decoded == [size] * 4


def test_a_cache_loses_what_was_used_longest_ago(tmp_path):
    for age, name in enumerate("cadb"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (1000 - age, 0))
    trim_cache(tmp_path.iterdir(), 25)
    assert sorted(os.listdir(tmp_path)) == ["a", "c"]
