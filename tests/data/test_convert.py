import gzip
import hashlib
import http.server
import json
import os
import pickle
import shutil
import subprocess
import threading

import numpy as np
import pytest
from PIL import Image

from cifar10_estimator import UserError, create_network, make_config
from cifar10_estimator.compat import tf
from cifar10_estimator.data.converting import download
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.data.photos import images
from tests.helpers import PYTHON, ROOT, cifar_batches, command, encoded, write_cifar_binary


def convert(source, *flags):
    target = source.parent / "out"
    command("convert", f"--source={source}", f"--data-dir={target}", *flags)
    return open_dataset(make_config(data_dir=target))


def pixels(examples):
    return examples.read(np.arange(len(examples)))


def test_the_script_writes_the_originals_schema(tmp_path):
    write_cifar_binary(tmp_path / "raw")
    script = [PYTHON, ROOT / "data_prep/generate_cifar10_tfrecords.py", "--data-dir=d", "--source=raw"]
    subprocess.run(script, cwd=tmp_path, check=True)
    schema = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    parsed = tf.io.parse_example(list(tf.data.TFRecordDataset(tmp_path / "d/validation.tfrecords")), schema)
    labels, planes = cifar_batches()["data_batch_5"]
    np.testing.assert_array_equal(parsed["label"], labels)
    np.testing.assert_array_equal(tf.io.decode_raw(parsed["image"], tf.uint8), planes)
    manifest = json.loads((tmp_path / "d/manifest.json").read_text())
    assert (manifest["counts"], manifest["shape"]) == ({"train": 160, "validation": 40, "eval": 37}, [32, 32, 3])


@pytest.mark.parametrize(("packing", "protocol"), [(None, 2), ("gztar", 4), ("zip", 5)])
def test_the_python_version_gives_the_same_records(packing, protocol, data_dir, tmp_path):
    folder = tmp_path / "raw/downloads/cifar-10-batches-py"
    folder.mkdir(parents=True)
    for name, (labels, planes) in cifar_batches().items():
        (folder / name).write_bytes(pickle.dumps({b"data": planes, b"labels": labels.tolist()}, protocol))
    source = shutil.make_archive(tmp_path / "packed", packing, tmp_path / "raw") if packing else tmp_path / "raw"
    command("convert", f"--source={source}", f"--data-dir={tmp_path}/out")
    assert (tmp_path / "out/train.tfrecords").read_bytes() == (data_dir / "train.tfrecords").read_bytes()


def test_a_pickle_cannot_run_code(tmp_path, refused):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(MakesAFolder()))
    assert "refused" in refused("convert", f"--source={tmp_path}", f"--data-dir={tmp_path}/out")
    assert not (tmp_path / "ran").exists()


def test_a_failed_conversion_leaves_the_old_records(data_dir, tmp_path, refused):
    target = shutil.copytree(data_dir, tmp_path / "out")
    write_cifar_binary(tmp_path / "raw")
    (tmp_path / "raw/test_batch.bin").write_bytes(bytes([10]) * 3073)
    assert "label 10" in refused("convert", f"--source={tmp_path}/raw", f"--data-dir={target}")
    assert "already holds cifar10" in refused("convert", "--dataset=shapes", f"--data-dir={target}")
    assert {p.name: p.read_bytes() for p in target.iterdir()} == {p.name: p.read_bytes() for p in data_dir.iterdir()}


def test_raw_files_convert_by_themselves_even_after_a_cut_off_attempt(tmp_path):
    write_cifar_binary(tmp_path / "cifar-10-batches-bin")
    (tmp_path / ".converting").mkdir()
    (tmp_path / "train.tfrecords").write_bytes(b"")
    assert len(open_dataset(make_config(data_dir=tmp_path)).subsets["train+validation"]) == 200


def test_cifar100_takes_the_fine_labels_and_shards(tmp_path):
    (tmp_path / "raw").mkdir()
    table = np.random.default_rng(0).integers(0, 100, (50, 3074), np.uint8)
    for name in ("train", "test"):
        (tmp_path / f"raw/{name}.bin").write_bytes(table.tobytes())
    dataset = convert(tmp_path / "raw", "--dataset=cifar100", "--shard-mb=0.05")
    assert len(dataset.spec.class_names) == 100 and len(list(tmp_path.glob("out/eval-*-of-00003.tfrecords"))) == 3
    np.testing.assert_array_equal(dataset.subsets["eval"].labels, table[:, 1])
    np.testing.assert_array_equal(pixels(dataset.subsets["eval"]).transpose(0, 3, 1, 2).reshape(50, -1), table[:, 2:])
    assert (len(dataset.subsets["train"]), len(dataset.subsets["validation"])) == (45, 5)


@pytest.mark.parametrize(
    ("pattern", "pack"), [("{}-{}-idx{}-ubyte.gz", gzip.compress), ("emnist-{}-{}.idx{}-ubyte", bytes)]
)
def test_idx_gzipped_or_not(pattern, pack, tmp_path, refused):
    (tmp_path / "raw").mkdir()
    arrays = {"images": np.random.default_rng(0).integers(0, 256, (20, 9, 7), np.uint8), "labels": np.arange(20) % 4}
    for subset in ("train", "t10k"):
        for kind, array in arrays.items():
            content = (
                bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("u1").tobytes()
            )
            (path := tmp_path / "raw" / pattern.format(subset, kind, array.ndim)).write_bytes(pack(content))
    dataset = convert(tmp_path / "raw", "--dataset=idx")
    np.testing.assert_array_equal(pixels(dataset.subsets["eval"])[..., 0], arrays["images"])
    assert dataset.spec.class_names == ("0", "1", "2", "3")
    path.write_bytes(path.read_bytes()[:-3])
    assert "truncated" in refused("convert", "--dataset=idx", f"--source={path.parent}", f"--data-dir={tmp_path}/b")


def test_a_folder_of_images_as_people_have_them(tmp_path, capsys):
    red, sideways = Image.new("RGB", (30, 20), (200, 0, 0)), Image.new("RGB", (16, 16), "white")
    sideways.paste("black", (0, 0, 8, 16))
    exif = sideways.getexif()
    exif[274] = 6  # shown turned clockwise, so the black left half is on top
    files = {
        "rgb.PNG": (red, (200, 0, 0)),
        "palette.gif": (red.quantize(), (200, 0, 0)),
        "cmyk.JPG": (red.convert("CMYK"), (200, 0, 0)),
        "grey é.bmp": (Image.new("L", (9, 50), 77), (77, 77, 77)),
        "clear.png": (Image.new("RGBA", (20, 20), (0, 0, 0, 0)), (255, 255, 255)),
        "deep.png": (Image.fromarray(np.full((20, 20), 257 * 100, np.uint16)), (100, 100, 100)),
        "turned.jpeg": (sideways, (0, 0, 0)),
    }
    for subset in ("Train", "val", "test"):
        for name in ("猫", "train"):
            (folder := tmp_path / "raw/wrapper" / subset / name).mkdir(parents=True)
            for file, (image, _) in files.items():
                image.save(folder / file, exif=exif if "turned" in file else b"")
    for stray in (".DS_Store", "._rgb.png", "notes.txt", "broken.jpg"):
        (folder / stray).write_bytes(b"not an image")
    dataset = convert(tmp_path / "raw", "--dataset=folder", "--image-size=16")
    test = dataset.subsets["eval"]
    assert (dataset.spec.class_names, len(test)) == (("train", "猫"), 14)
    for name, image, label in zip(test.ids, pixels(test), test.labels):
        assert dataset.spec.class_names[label] == name.split("/")[-2]
        np.testing.assert_allclose(image[1, -1], files[name.split("/")[-1]][1], atol=4, err_msg=name)
    log = capsys.readouterr().err
    assert "broken.jpg" in log and "1 unreadable" in log and "notes.txt" in log


def test_a_folder_without_subsets_is_split_without_overlap(tmp_path):
    for number in range(40):
        (folder := tmp_path / "raw" / ("2", "10")[number % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(encoded(np.full((12, 10), number, np.uint8)))
    dataset = convert(tmp_path / "raw", "--dataset=folder")
    assert (dataset.spec.shape, dataset.spec.class_names) == ((12, 10, 1), ("2", "10"))
    found = [pixels(dataset.subsets[subset])[:, 0, 0, 0] for subset in ("train", "validation", "eval")]
    assert sorted(np.concatenate(found)) == list(range(40)) and set(dataset.subsets["eval"].labels) == {0, 1}


def test_an_image_past_the_pixel_limit_is_refused_from_its_header():
    with pytest.raises(images.UnreadableImage, match="120,000,000 pixels"):
        images.decode(b"P5 11000 11000 255 ", 3)


@pytest.fixture
def server():
    """A local server that gives out `replies` in turn."""
    replies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            reply = replies.pop(0)
            status, body, *length = reply(self.headers["Range"]) if callable(reply) else reply
            self.send_response(status)
            self.send_header("Content-Length", *length or [len(body)])
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}/cifar-10-binary.tar.gz", replies
        httpd.shutdown()


def test_an_empty_folder_downloads_with_retries_and_a_checksum(server, tmp_path, monkeypatch):
    url, replies = server
    write_cifar_binary(tmp_path / "raw")
    with open(shutil.make_archive(tmp_path / "packed", "gztar", tmp_path / "raw"), "rb") as file:
        archive = file.read()
    monkeypatch.setitem(download.FILES, "cifar10", {url: hashlib.md5(archive).hexdigest()})
    monkeypatch.setattr(download.time, "sleep", lambda seconds: None)
    replies += [(200, b"wrong")] * 3
    with pytest.raises(UserError, match="checksum is wrong.*put it in"):
        open_dataset(make_config(data_dir=tmp_path / "data"))
    assert [path.name for path in (tmp_path / "data").iterdir()] == [".converting-lock"]
    replies += [(503, b""), (200, archive[:99]), (200, archive)]
    assert len(open_dataset(make_config(data_dir=tmp_path / "data")).subsets["eval"]) == 37


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_download_goes_on_where_it_stopped_even_in_a_later_run(takes_ranges, server, tmp_path):
    (url, replies), content, asked = server, np.random.default_rng(0).bytes(1000), []

    def some_more(wanted):
        asked.append(wanted)
        start = int(wanted[6:-1]) if wanted and takes_ranges else 0
        return 206 if start else 200, content[start : 300 * len(asked)], len(content) - start

    replies += [some_more] * 4
    with pytest.raises(UserError, match="closed early"):
        download.download(url, hashlib.md5(content).hexdigest(), tmp_path, pause_secs=0)
    download.download(url, hashlib.md5(content).hexdigest(), tmp_path, pause_secs=0)
    assert asked == [None, "bytes=300-", "bytes=600-", "bytes=900-"]
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_real_cifar10_and_mnist_have_their_known_values(real_data, tmp_path):
    for name in ("cifar10", "mnist"):
        command("convert", f"--dataset={name}", f"--source={real_data}", f"--data-dir={tmp_path / name}")
    cifar, mnist = (open_dataset(make_config(data_dir=tmp_path / name)).subsets for name in ("cifar10", "mnist"))
    assert cifar["train"].labels[:10].tolist() == [6, 9, 9, 4, 1, 1, 2, 7, 8, 3]
    means = pixels(cifar["train+validation"]).mean((0, 1, 2))
    assert means == pytest.approx([125.3069, 122.9504, 113.8654], abs=1e-4)
    _, weights = create_network(make_config(model="resnet_theta", num_layers=8, data_dir=tmp_path / "cifar10"))
    assert weights["input/variance"] == pytest.approx([3944.545, 3794.660, 4351.450], rel=0.01)
    assert pixels(mnist["train+validation"]).mean() == pytest.approx(33.3184, abs=1e-4)
