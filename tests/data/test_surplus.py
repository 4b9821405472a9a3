"""No pixel is left out without a word."""

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator.data.photos import images
from tests.helpers import as_given, command, result_of, serve, write_records

pytestmark = pytest.mark.no_exports

BANDS = np.random.default_rng(0).integers(1, 255, (12, 8, 8, 4), np.uint8)


def write(root, suffix, pictures=BANDS, **options):
    for n, pixels in enumerate(pictures):
        (root / f"class{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / f"class{n % 2}/{n:02}.{suffix}", **options)
    return root


def pixels_of(root):
    examples = as_given(ce.make_config(data_dir=root))
    return examples.read(np.argsort([name.partition("/")[2] for name in examples.ids]))


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_fourth_band_of_data_is_left_out_and_named(suffix, tmp_path, capsys):
    np.testing.assert_array_equal(pixels_of(write(tmp_path / "data", suffix)), BANDS[..., :3])
    for n, flags in enumerate(([], ["--keep-size"])):
        command("convert", "--dataset=folder", f"--source={tmp_path}/data", f"--data-dir={tmp_path}/{n}", *flags)
        assert "12 images have a band besides" in capsys.readouterr().err
        np.testing.assert_array_equal(pixels_of(tmp_path / str(n)), BANDS[..., :3])


def test_transparency_is_still_laid_over_white(tmp_path):
    cut_outs = BANDS.copy()
    cut_outs[:, :3, :, 3], cut_outs[:, 4:, :, 3] = 0, 255
    found = pixels_of(write(tmp_path, "png", cut_outs))
    assert (found[:, :3] == 255).all() and (found[:, 4:] == BANDS[:, 4:, :, :3]).all()


@pytest.mark.exports
def test_predict_and_the_export_leave_it_out_too(tmp_path):
    data, job = write(tmp_path / "data", "png"), tmp_path / "job"
    command(f"--data-dir={data}", f"--job-dir={job}", "--model=tests.networks:Linear", "--train-steps=1")
    path, wanted = data / "class0/00.png", ce.predict(job, BANDS[0, ..., :3])["logits"]
    np.testing.assert_allclose(ce.predict(job, path)["logits"], wanted, atol=1e-5)
    served = serve(result_of(job)["export_dir"], "serving_bytes", image_bytes=[path.read_bytes()])
    np.testing.assert_allclose(served["logits"], wanted, atol=1e-4)


@pytest.mark.parametrize("suffix", ["tif", "gif"])
def test_further_pages_are_named(suffix, tmp_path, capsys):
    second = Image.fromarray(BANDS[0, ..., 1])
    write(tmp_path / "data", suffix, BANDS[..., 0], save_all=True, append_images=[second])
    command("convert", "--dataset=folder", f"--source={tmp_path}/data", f"--data-dir={tmp_path}/out")
    assert "12 images have several pages or frames" in capsys.readouterr().err


@pytest.mark.parametrize(
    "wide",
    [
        lambda pixels: np.float32(pixels),
        lambda pixels: np.float32(pixels / 255),
        lambda pixels: np.float32((pixels - 120.3) / 61.7),
        lambda pixels: np.int32(pixels),
        lambda pixels: np.dstack([pixels, np.full((16, 16), 255, np.uint8)]),
    ],
)
def test_records_of_four_bytes_a_value_are_not_read_as_larger_images(wide, tmp_path, refused):
    pictures = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    examples = [{"image": wide(pixels).tobytes(), "label": n % 2} for n, pixels in enumerate(pictures)]
    write_records(tmp_path / "train.tfrecords", examples)
    assert "look like float32" in refused(f"--data-dir={tmp_path}", f"--job-dir={tmp_path}/job")


@pytest.mark.parametrize("size", ["9248 6936", "12032 9024"])
def test_the_photos_of_64_and_108_megapixel_phones_are_within_the_limit(size):
    assert images.peek(f"P5 {size} 255 ".encode())[:2] == tuple(map(int, size.split()))[::-1]
