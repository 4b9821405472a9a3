"""Records that other programs wrote give the examples that were put in them."""

import gzip
import re
import zlib

import numpy as np
import pytest
from PIL import Image

from cifar10_estimator import UserError, make_config
from cifar10_estimator.compat import tf
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.data.records.manifest import CIFAR10_CLASSES
from tests.helpers import TINY, command, encoded, write_records

pytestmark = pytest.mark.no_exports

NAMES = ["blue", "green", "red"]
COUNTS = {"train": 12, "validation": 4, "eval": 5}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("cifar10_estimator.data.records.tfrecord.cache_dir", lambda: tmp_path / ".cache")


def pictures(rng, count, shape):
    """Smooth, as photos are."""
    coarse = rng.integers(0, 256, (count, 4, 4, 3), np.uint8)
    return np.stack([Image.fromarray(each).resize(shape[1::-1], Image.BICUBIC) for each in coarse])[..., : shape[2]]


def opened(folder, **settings):
    return open_dataset(make_config(data_dir=folder, **settings))


def everything(examples):
    return examples.read(np.arange(len(examples)))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_writer(rng, shape):
    """Returns a function from an image and a label to features, and the settings that they need."""
    image_name = pick(rng, "image", "image_raw", "img", "pix")
    label_name = pick(rng, "label", "class", "target", "image/class/label", "y")
    form, prefix = pick(rng, "planes", "rows", "png", "tensor"), pick(rng, "", "image/")
    sides = dict(zip((f"{prefix}height", f"{prefix}width", pick(rng, "depth", f"{prefix}channels")), shape))
    stated = pick(rng, sides, dict(list(sides.items())[:2]), {"shape": list(shape)}, {})
    as_bytes = {
        "planes": lambda image: image.transpose(2, 0, 1).tobytes(),
        "rows": lambda image: image.tobytes(),
        "png": lambda image: encoded(image.squeeze()),
        "tensor": lambda image: tf.io.serialize_tensor(image).numpy(),
    }[form]
    as_label = pick(
        rng,
        int,
        float,
        lambda label: np.eye(3, dtype=int)[label].tolist(),
        lambda label: np.eye(3)[label].tolist(),
        lambda label: NAMES[label].encode(),
    )
    settings = {"image_feature": "pix" * (image_name == "pix"), "label_feature": "y" * (label_name == "y")}
    settings |= {"image_shape": shape} if not stated and form in ("planes", "rows") else {}
    return lambda image, label: {image_name: as_bytes(image), label_name: as_label(label), **stated}, settings


@pytest.mark.parametrize("seed", range(60))
def test_any_layout_gives_the_examples_that_were_written(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shape = pick(rng, (32, 32, 3), (24, 40, 3), (20, 12, 1))
    features, settings = draw_writer(rng, shape)
    words = {"train": pick(rng, "train", "training"), "validation": pick(rng, "val", "valid", "validation")}
    words["eval"] = pick(rng, "test", "eval")
    pattern = pick(
        rng,
        "{word}-{n:05}-of-00002",
        "toy/1.0.0/toy-{word}.tfrecord-{n:05}-of-00002",
        "ld_{word}{n:02}-1338.tfrec",
        "{word}/{n:02}-192x192-798.tfrec",
        "{word}_{n}.tfrecords.gz",
    )
    pack, written = pick(rng, bytes, gzip.compress, zlib.compress), {}
    for subset in ("train", *pick(rng, ["validation"], ["eval"], ["validation", "eval"])):
        written[subset] = pictures(rng, COUNTS[subset], shape), rng.permutation(COUNTS[subset]) % 3
        for n, shard in enumerate(np.array_split(np.arange(COUNTS[subset]), 2)):
            (path := tmp_path / pattern.format(word=words[subset], n=n)).parent.mkdir(parents=True, exist_ok=True)
            write_records(path, [features(*(each[i] for each in written[subset])) | {"id": int(i)} for i in shard])
            path.write_bytes(pack(path.read_bytes()))
    root = path.parent.parent if pattern.startswith("{word}/") else path.parent
    lines = [pick(np.random.default_rng(seed), "{1}", "{0}:{1}", "{0} {1}").format(*each) for each in enumerate(NAMES)]
    if not settings["label_feature"]:
        (root / pick(rng, "labels.txt", "label.labels.txt")).write_text("\r\n".join(lines), "utf-8-sig")

    dataset = opened(tmp_path, **settings)
    assert dataset.spec.shape == shape
    assert settings["label_feature"] or dataset.spec.class_names == tuple(NAMES)
    for subset, (images, labels) in written.items():
        examples = dataset.subsets["train+validation" if subset == "train" and "validation" not in written else subset]
        order = np.argsort(examples.ids.astype(int))
        np.testing.assert_array_equal(examples.read(order), images)
        np.testing.assert_array_equal(examples.labels[order], labels)


def write(folder, examples, subsets=("train", "validation", "eval")):
    for subset in subsets:
        write_records(folder / f"{subset}.tfrecords", examples)


def test_a_byte_order_that_cannot_be_told_is_said_and_the_flag_settles_it(tmp_path, capsys):
    noise = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    write(tmp_path, [{"image": image.tobytes(), "label": n} for n, image in enumerate(noise)])
    as_planes = noise.reshape(4, 3, 32, 32).transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(everything(opened(tmp_path).subsets["eval"]), as_planes)
    assert "give --byte-order=channels_last" in capsys.readouterr().err
    np.testing.assert_array_equal(everything(opened(tmp_path, byte_order="channels_last").subsets["eval"]), noise)
    assert capsys.readouterr().err == ""


def test_real_images_show_their_byte_order(real_data, tmp_path):
    rows = np.fromfile(real_data / "cifar-10-batches-bin/test_batch.bin", np.uint8).reshape(-1, 3073)[:12]
    images = rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    for name, order in (("image", (0, 1, 2)), ("image_raw", (2, 0, 1))):
        write(tmp_path, [{name: i.transpose(order).tobytes(), "label": r[0]} for i, r in zip(images, rows)])
        np.testing.assert_array_equal(everything(opened(tmp_path).subsets["eval"]), images)


def test_only_cifar10_gets_its_class_names(tmp_path):
    for first, names in ((6, CIFAR10_CLASSES), (5, tuple("0123456789"))):
        write(tmp_path, [{"image": bytes(3072), "label": label} for label in (first, 9, 9, 4, 1, 1, 2, 7, 8, 3)])
        assert opened(tmp_path).spec.class_names == names


def test_raw_images_of_many_sizes_are_resized_as_files_are(tmp_path):
    images = [pictures(np.random.default_rng(n), 1, (20 + n, 30, 3))[0] for n in range(4)]
    found = []
    for stored in (np.ndarray.tobytes, encoded):
        sizes = [{"height": len(image), "width": 30, "label": len(image) % 2} for image in images]
        write(tmp_path, [size | {"image_raw": stored(image)} for size, image in zip(sizes, images)])
        found.append(everything(opened(tmp_path, image_size=16).subsets["eval"]))
    np.testing.assert_array_equal(*found)


GREY = {"image": bytes(16), "height": 4, "width": 4}


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (GREY | {"label": [0, 1, 1]}, "not one-hot"),
        (GREY | {"label": [3, 7]}, "not one-hot"),
        (GREY | {"label": 0.5}, "no class's number"),
        (GREY | {"label": np.eye(3)[1].tobytes()}, "not a class's name"),
        (GREY | {"class": 1, "target": 0}, "both 'class' and 'target'; choose one with --label-feature"),
        (GREY | {"kind": 1}, "no label; name its feature with --label-feature"),
        (GREY | {"label": 100_000}, "outside the range 0 to 99999"),
        (GREY | {"label": 1, "image": bytes(4 * 48)}, "one byte a value"),
        (GREY | {"label": 1, "image": bytes(64), "depth": 4}, "grey or RGB"),
        (GREY | {"label": 1, "image": [0.5] * 16}, "list of 16 values"),
        ({"image": bytes(17), "label": 1}, "--image-shape"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(features, message, tmp_path, refused):
    write(tmp_path, [features] * 2)
    assert message in refused(f"--data-dir={tmp_path}", f"--job-dir={tmp_path}/job")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("red\ngreen\nblue", ("red", "green", "blue")),
        ("background\nred\ngreen\nblue", ("red", "green", "blue")),
        ("1:red\n3:blue", ("red", "2", "blue")),
        ("other\nred\ngreen\nblue", "may start at label 0 or at label 1"),
        ("1:red\n1:green", "Line 2"),
        ("\n", "is empty"),
    ],
)
def test_names_for_labels_that_start_at_one(text, expected, tmp_path):
    write(tmp_path, [GREY | {"label": label} for label in (1, 2, 3)])
    (tmp_path / "labels.txt").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            opened(tmp_path, labels_offset=1)
    else:
        assert opened(tmp_path, labels_offset=1).spec.class_names == expected


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_a_compressed_file_that_is_cut_short_is_refused(pack, tmp_path):
    write(tmp_path, [GREY | {"label": label} for label in range(9)])
    (path := tmp_path / "eval.tfrecords").write_bytes(pack(path.read_bytes())[:-3])
    with pytest.raises(UserError, match="eval.tfrecords is truncated"):
        opened(tmp_path)


def test_two_data_sets_in_one_folder_are_not_mixed(tmp_path):
    for name in ("a/1.0.0", "b/1.0.0"):
        (tmp_path / name).mkdir(parents=True)
        write(tmp_path / name, [GREY | {"label": 1}])
    with pytest.raises(UserError, match="several sets of records"):
        opened(tmp_path)


@pytest.mark.parametrize("form", [np.ndarray.tobytes, encoded])
def test_records_that_are_replaced_in_mid_run_are_not_read(form, tmp_path):
    def write_images(seed):
        images = pictures(np.random.default_rng(seed), 4, (32, 32, 3))
        write(tmp_path, [{"image": form(image), "label": n} for n, image in enumerate(images)])
        return images

    write_images(0)
    examples = opened(tmp_path, cache_mb=0).subsets["train"]
    write_images(1)
    with pytest.raises(UserError, match="train.tfrecords was changed during the run"):
        everything(examples)
    images = write_images(0)
    np.testing.assert_array_equal(everything(examples), images)


def test_a_run_says_what_it_read_and_what_is_lacking(tmp_path, capsys):
    images = pictures(np.random.default_rng(0), 21, (32, 32, 3))
    labels = [b"cat", b"dog"] * 10 + [b"emu"]
    write(tmp_path, [{"image": encoded(image), "label": label} for image, label in zip(images, labels)], ["train"])
    write(tmp_path, [{"image": encoded(images[0])}], ["test"])
    command(f"--data-dir={tmp_path}", f"--job-dir={tmp_path}/job", f"--model={TINY}", "--train-steps=1")
    log = capsys.readouterr().err
    assert "Passing over the 1 test records" in log and "validation subset has no example of the class emu" in log
    counts = re.search(r"(\d+) train, (\d+) validation images of 32×32×3, in 3 classes: cat, dog, emu\.", log)
    assert int(counts[1]) + int(counts[2]) == 21
