"""What the network sees of an image file: its range, its colours, its ends and its sides."""

import json
import os
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import cifar10_estimator as ce
from cifar10_estimator.arrays import cache
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.data.photos import images
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.step.inputs import Inputs
from tests.data.profiles import P3, light, wide_gamut
from tests.helpers import as_given, command, encoded, result_of, serve

LINEAR = "--model=tests.networks:Linear", "--train-steps=1"
LEVELS = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)


def write(root, save, suffix, count=12):
    for number in range(count):
        (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        save(folder / f"{number:02}.{suffix}", number)
    return root


def read(root, **settings):
    """In the order of the files' numbers."""
    examples = as_given(ce.make_config(data_dir=root, **settings))
    return examples.read(np.argsort([name[2:] for name in examples.ids])).astype(int)


def converted(root, *flags):
    command("convert", "--dataset=folder", f"--source={root}", f"--data-dir={root}-records", *flags)
    return f"{root}-records"


def deep_colour_png(path, values):
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    chunks = {b"IHDR": struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT": zlib.compress(lines), b"IEND": b""}
    packed = (struct.pack(f">I4s{len(c)}sI", len(c), kind, c, zlib.crc32(kind + c)) for kind, c in chunks.items())
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(packed))


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix"),
    [
        *((0, 2**bits - 1, np.uint16, "png") for bits in (10, 12, 16)),
        (29000, 31000, np.uint16, "tif"),
        (-1024, 3071, np.int32, "tif"),
        *((low, high, np.float32, "tif") for low, high in ((0, 1), (0, 4095), (-0.5, 0.01), (273, 310))),
        (0, 4095, "colour", "png"),
    ],
)
def test_deep_images_share_one_range(low, high, dtype, suffix, tmp_path):
    """The last image is dark, and stays so."""
    levels = np.concatenate([LEVELS[:-1], LEVELS[-1:] // 8])[..., : 3 if dtype == "colour" else 1]
    values = low + levels * ((high - low) / 255)

    def save(path, number):
        if dtype == "colour":
            return deep_colour_png(path, values[number].round())
        return Image.fromarray(values[number, ..., 0].astype(dtype)).save(path)

    root = write(tmp_path / "deep", save, suffix)
    for data in (root, converted(root), converted(root, "--keep-size")):
        assert np.abs(read(data) - levels).max() <= 1
    assert np.abs(read(root, pixel_range=(low, 2 * high - low)) - levels / 2).max() <= 1


def as_of_second_release(job):
    """It knew no range and no profiles."""
    record = json.loads((job / "config.json").read_text())
    data = {name: record["data"][name] for name in ("shape", "class_names", "crop_fraction")}
    history = record["history"] | {"stratified": True}
    (job / "config.json").write_text(json.dumps(record | {"format_version": 1, "data": data, "history": history}))
    (job / "index.npz").unlink()
    (job / "examples-used.csv").unlink()


def test_a_job_and_its_export_keep_the_range_and_a_released_job_its_pixels(tmp_path, capsys):
    values = LEVELS[..., 0].astype(np.uint16) * 16
    root, job = write(tmp_path / "deep", lambda path, n: Image.fromarray(values[n]).save(path), "png"), tmp_path / "job"
    command(f"--data-dir={root}", f"--job-dir={job}", *LINEAR)
    assert "0 is black and 4095 white" in capsys.readouterr().err
    dark, export = values[0] // 8, result_of(job)["export_dir"]
    logits = ce.predict(job, [encoded(dark), dark, np.uint8(np.rint(dark * (255 / 4095)))])["logits"]
    served = serve(export, "serving_bytes", image_bytes=[encoded(dark)])["logits"]
    np.testing.assert_allclose([*logits[:2], *served], logits[[2, 2, 2]], atol=1e-5)
    with open(f"{export}/assets.extra/preprocessing.json") as file:
        assert json.load(file)["pixel_range"] == [0, 4095]

    as_of_second_release(job)
    command(f"--data-dir={root}", f"--job-dir={job}", *LINEAR, "--train-steps=2")
    assert np.asarray(Image.open(job / "export-check.png")).max() <= 16
    data = json.loads((job / "config.json").read_text())["data"]
    assert (data["pixel_range"], data["to_srgb"]) == (None, False)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
def test_a_colour_profile_is_converted_to_srgb(suffix, tmp_path):
    srgb = np.array([[0.43607, 0.22249, 0.01392], [0.38515, 0.71687, 0.09708], [0.14307, 0.06061, 0.71410]])
    colours = np.random.default_rng(1).integers(70, 220, (12, 3))
    linear = light(colours / 255) @ srgb @ np.linalg.inv(P3)
    stored = np.rint(np.interp(linear, light(np.arange(256) / 255), np.arange(256))).astype(int).tolist()
    options = (
        {"icc_profile": wide_gamut(), "quality": 100, "lossless": True}
        if suffix != "tif"
        else {"icc_profile": wide_gamut()}
    )
    root = write(
        tmp_path / "p3", lambda path, n: Image.new("RGB", (8, 8), tuple(stored[n])).save(path, **options), suffix
    )
    for data in (root, converted(root), converted(root, "--keep-size")):
        assert np.abs(read(data)[:, 4, 4] - colours).max() <= 3 < np.abs(colours - stored).mean()


def test_heic_is_read_through_its_extra(tmp_path, refused, monkeypatch):
    heif, colours = pytest.importorskip("pillow_heif"), LEVELS[:, 0, 0]
    root = write(
        tmp_path / "phone",
        lambda path, n: heif.from_pillow(Image.new("RGB", (64, 64), tuple(colours[n]))).save(path),
        "HEIC",
    )
    assert np.abs(read(root)[:, 9, 9] - colours).max() <= 4
    images._heic_format.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "pip install '.[heic]'" in refused(f"--data-dir={root}", f"--job-dir={tmp_path / 'job'}", *LINEAR)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_padding_and_squashing_are_pillows(kind, tmp_path):
    for rows, columns in ((20, 100), (100, 40), (30, 30), (1, 300)):
        file = encoded(np.random.default_rng(0).integers(0, 256, (rows, columns, 3), np.uint8), kind)
        image = images.decode(file, 3)
        squashed = image.resize((20, 20), Image.BILINEAR)
        padded = ImageOps.pad(image, (20, 20), Image.BILINEAR) if rows > 1 else None
        for resize, expected in (("squash", squashed), ("pad", padded)):
            data, out = DataSpec((20, 20, 3), (), resize=resize), np.ones((20, 20, 3), np.uint8)
            images.cut_out(file, lambda *size, data=data: images.central_box(data, *size), out, data)
            np.testing.assert_array_equal(out, images.load(file, data))
            assert np.array_equal(out, expected) if expected else out.any((1, 2)).sum() == 1


@pytest.fixture
def long(tmp_path):
    """Dark but for the left end."""

    def save(path, number):
        (image := Image.new("RGB", (300, 60), (number,) * 3)).paste("white", (0, 0, 60, 60))
        image.save(path)

    return write(tmp_path / "long", save, "png")


def test_a_crop_that_loses_much_is_named_and_the_other_ways_keep_the_ends(long, tmp_path, capsys):
    command(f"--data-dir={long}", f"--job-dir={tmp_path / 'job'}", *LINEAR, "--image-size=16")
    converted(long, "--image-size=16")
    assert capsys.readouterr().err.count("a crop keeps about 20% of them; add --resize=pad") == 2
    assert read(long).max() < 20 and read(converted(long, "--resize=pad")).max((1, 2, 3)).min() > 200
    for resize in ("pad", "squash"):
        config = ce.make_config(data_dir=long, resize=resize, preprocessing="photo", image_size=40, model="lenet")
        assert Inputs(make_plan(config)).batches(0)["image"].max((1, 2, 3)).min() > 200
    assert "a crop keeps" not in capsys.readouterr().err


@pytest.mark.parametrize("preprocessing", ["crop_flip", "alternating_flip", "cifarnet", "inception", "photo"])
def test_nomirror_keeps_left_and_right(preprocessing, tmp_path):
    ramp = np.broadcast_to(np.arange(64, 192, 4, np.uint8)[:, None], (32, 32, 3))
    root = write(tmp_path, lambda path, number: Image.fromarray(ramp + np.uint8(number)).save(path), "png")
    for mirror, shares in ((None, (0.3, 0.7)), (False, (0, 0))):
        settings = {
            "preprocessing": preprocessing,
            "mirror": mirror,
            "image_size": 32,
            "model": "tests.networks:Linear",
        }
        batches = Inputs(make_plan(ce.make_config(data_dir=root, **settings))).batches
        row = batches(0)["image"][:, 16, :, 0]
        assert shares[0] <= np.mean(row[:, 8] > row[:, 23]) <= shares[1]
        assert ("mirrored (add --nomirror" in batches.description) == (mirror is None)


def test_a_second_start_decodes_only_what_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_dir", lambda: tmp_path / "cache")
    root, opened, open_image = tmp_path / "photos", [], Image.open
    write(root, lambda path, number: Image.new("L", (8, 8), number).save(path), "bmp", 120)
    monkeypatch.setattr(
        Image, "open", lambda file, **options: opened.append(file.getvalue()) or open_image(file, **options)
    )

    def decoded():
        opened.clear()
        return open_dataset(ce.make_config(data_dir=root)).subsets["train"].index.fingerprint(), len(set(opened))

    first, count = decoded()
    assert (count, decoded()) == (120, (first, 0))
    before = (changed := root / "a/02.bmp").stat()
    Image.new("L", (8, 8), 200).save(changed)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    second, count = decoded()
    assert count == 1 and second != first
    for damaged in (tmp_path / "cache/checks").rglob("*.npz"):
        damaged.write_bytes(damaged.read_bytes()[:-40])
    assert decoded() == (second, 120)
