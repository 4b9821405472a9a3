"""Our photo kernels against Pillow and NumPy, whose very pixels they must give."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

import cifar10_estimator as ce
from cifar10_estimator.data.batching import augment
from cifar10_estimator.data.photos import images
from cifar10_estimator.kernels import loading, photos
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.step.inputs import Inputs
from tests.helpers import TINY, assert_same, latest, write_records

pytestmark = pytest.mark.no_exports


@pytest.fixture
def kernels():
    if not loading.photo_library():
        pytest.skip("the photo kernels need x86-64 Linux, AVX2 and g++")


def jpeg(rng, width, height, mode="RGB", **options):
    coarse = Image.fromarray(rng.integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8))
    coarse.resize((width, height), Image.Resampling.NEAREST).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def by_pillow(file, box, shape, is_cubic=False):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
    return np.asarray(upright.resize(shape[1::-1], Image.BICUBIC if is_cubic else Image.BILINEAR, box))


KINDS = [{"subsampling": each} for each in range(3)] + [
    {"progressive": True},
    {"mode": "L"},
    {"restart_marker_rows": 1},
]


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_any_box_of_any_jpeg_gets_pillows_pixels(options, kernels):
    rng = np.random.default_rng(0)
    for trial in range(150):
        width, height = (int(side) for side in np.exp(rng.uniform(np.log(4) * (trial > 9), np.log(400), 2)))
        file, out = jpeg(rng, width, height, **options), np.zeros((*rng.integers(1, 70, 2), 3), np.uint8)
        box = augment.inception.box(rng.random(augment.DRAWS), width, height) if trial % 5 else (0, 0, width, height)
        for is_cubic in (False, True):
            assert photos.cut_out_jpeg(file, (width, height), box, out, is_cubic)
            np.testing.assert_array_equal(out, by_pillow(file, box, out.shape, is_cubic), f"{width}×{height}, {box}")


def rotated():
    exif = Image.Exif()
    exif[0x112] = 6
    return {"exif": exif}


@pytest.mark.parametrize(("size", "options"), [((60, 40), {"mode": "CMYK"}), ((60, 40), rotated())])
def test_other_jpegs_go_through_pillow(size, options):
    file, out = jpeg(np.random.default_rng(0), *size, **options), np.zeros((16, 16, 3), np.uint8)
    images.cut_out(file, lambda width, height: (1, 2, width, height), out)
    width, height = size[::-1] if "exif" in options else size
    np.testing.assert_array_equal(out, by_pillow(file, (1, 2, width, height), out.shape))


def test_a_truncated_jpeg_is_refused():
    file = jpeg(np.random.default_rng(0), 200, 200)
    with pytest.raises(images.UnreadableImage, match="truncated"):
        images.cut_out(file[: len(file) // 2], lambda *size: (0, 0, *size), np.zeros((8, 8, 3), np.uint8))


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for subset in ("train", "validation"):
        files = (jpeg(rng, *rng.integers(30, 90, 2).tolist()) for _ in range(20))
        examples = ({"image/encoded": file, "image/class/label": i % 2} for i, file in enumerate(files))
        write_records(folder / f"{subset}.tfrecord", examples)
    more = {"train_subset": "train+validation", "train_batch_size": 9, "seed": 1}
    return {"data_dir": folder, "model": TINY, "image_size": 32} | more


def test_batches_are_the_same_without_the_kernels(settings, kernels, monkeypatch):
    plan = make_plan(ce.make_config(**settings))
    batches = Inputs(plan).batches

    def read():
        return [batches(step)["image"] for step in range(5)] + [plan.dataset.subsets["eval"].read(np.arange(9))]

    expected = read()
    monkeypatch.setattr(photos, "_load", lambda: None)
    np.testing.assert_array_equal(read(), expected)


def test_a_run_on_photos_resumes_exactly(settings, tmp_path):
    like_gpus = {"variable_strategy": "replicated", "num_gpus": 2, "steps_per_call": 3}
    for job, steps in (("whole", 8), ("halves", 4), ("halves", 8)):
        ce.train(ce.make_config(job_dir=tmp_path / job, train_steps=steps, **settings, **like_gpus))
    assert_same(latest(tmp_path / "halves"), latest(tmp_path / "whole"), 0)
