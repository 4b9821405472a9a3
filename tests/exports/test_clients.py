"""Each format is read by the client that docs/exports.md shows, which knows only the file."""

import concurrent.futures
import contextlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
import zipfile

import flatbuffers
import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator.exports import onnx, saved_model
from tests.helpers import MAIN, ROOT, TINY, command, encoded, free_addresses, result_of, wait_until

NAMES = ["blå", "green, dark", "red"]
PAGE = (ROOT / "docs/exports.md").read_text()
PREPARED = next(block for block in re.findall(r"(?s)```python\n(.*?)```", PAGE) if "def prepared" in block)
CLIENTS = {title: PREPARED + code for title, code in re.findall(r"### (.+)\n(?s:.*?)```python\n((?s:.*?))```", PAGE)}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Of many shapes, with detail that any other crop or resize would change. Some lie on their side."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(30):
        pixels = rng.integers(0, 180, (*rng.integers(8, 20, 2), 3), np.uint8).repeat(5, 0).repeat(5, 1)
        pixels[..., number % 3] += 60
        (exif := Image.Exif())[0x0112] = 1 + number % 8
        (root / NAMES[number % 3]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / NAMES[number % 3] / f"{number}.jpg", exif=exif)
    return root


@pytest.fixture(scope="module")
def job(photos, tmp_path_factory):
    job = tmp_path_factory.mktemp("job")
    flags = ["--model=tests.keras_models.builders:grouped", "--preprocessing=photo", "--image-size=24", "--seed=1"]
    command(f"--data-dir={photos}", f"--job-dir={job}", *flags, "--train-steps=5", "--batch-size=8", "--resize=crop")
    return job


@pytest.mark.parametrize("resize", ["squash", "pad"])
def test_the_pages_function_keeps_the_whole_photo_as_predict_does(resize, photos, tmp_path):
    flags = f"--model={TINY}", "--image-size=24", f"--resize={resize}", "--train-steps=3", "--batch-size=8"
    command(f"--data-dir={photos}", f"--job-dir={tmp_path}", *flags)
    rule = json.loads((tmp_path / "export/final/3/assets.extra/preprocessing.json").read_text())
    exec(PREPARED, own := {})
    paths = sorted(photos.glob("*/*"))
    by_hand = ce.predict(tmp_path, np.concatenate([own["prepared"](path, rule) for path in paths]))["logits"]
    np.testing.assert_allclose(by_hand, ce.predict(tmp_path, paths)["logits"], atol=0.01 * np.abs(by_hand).max())


@pytest.mark.parametrize(
    ("title", "kind", "path"),
    [
        ("SavedModel", "saved_model", "model"),
        ("LiteRT", "tflite", "model.tflite"),
        ("ONNX", "onnx", "model.onnx"),
        ("Keras", "keras", "model.keras"),
    ],
)
def test_a_client_that_knows_only_the_file_agrees_with_predict(title, kind, path, job, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("export", f"--job-dir={job}", f"--format={kind}", f"--output={path}")
    assert len(list(filter(None, CLIENTS[title].removeprefix(PREPARED).splitlines()))) <= 10
    paths = sorted(photos.glob("*/*"))[::8]
    expected = ce.predict(job, paths)
    for photo, label, logits in zip(paths, expected["labels"], expected["logits"]):
        shutil.copy(photo, "photo.jpg")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(CLIENTS[title], found := {})
        assert printed.getvalue() == f"{label}\n"
        np.testing.assert_allclose(np.ravel(found["logits"]), logits, atol=1e-4)


def test_litert_names_its_labels_by_its_own_convention(job, tmp_path, capsys):
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    command("export", f"--job-dir={job}", "--format=tflite", "--quantize=int8", f"--output={tmp_path}/m.tflite")
    assert re.search(r"int8 model agrees with the job on \d of \d validation images", capsys.readouterr().err)
    model = schema.ModelT.InitFromPackedBuf((tmp_path / "m.tflite").read_bytes())
    (content,) = (bytes(model.buffers[each.buffer].data) for each in model.metadata if each.name == b"TFLITE_METADATA")

    def tables(parent, field):
        place = parent.Offset(4 + 2 * field)
        starts = (parent.Vector(place) + 4 * number for number in range(parent.VectorLen(place)))
        return [flatbuffers.Table(content, parent.Indirect(start)) for start in starts]

    def name_of(table):
        return table.String(table.Pos + table.Offset(4))

    (graph,) = tables(flatbuffers.Table(content, int.from_bytes(content[:4], "little")), 3)
    in_signature = {each.tensorIndex: each.name for each in model.signatureDefs[0].outputs}
    outputs = {name_of(each): [name_of(file) for file in tables(each, 6)] for each in tables(graph, 3)}
    assert content[4:8] == b"M001" and list(outputs) == [in_signature[index] for index in model.subgraphs[0].outputs]
    assert outputs[b"probabilities"] == [b"labels.txt"] and next(iter(outputs)) == b"probabilities"
    assert zipfile.ZipFile(tmp_path / "m.tflite").read("labels.txt").decode().splitlines() == NAMES


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.no_exports
def test_padded_max_pools_reach_onnx_whatever_the_hash_seed(seed, tmp_path):
    command("--synthetic", "--model=tests.networks:Pooled", "--train-steps=1", f"--job-dir={tmp_path}")
    exporting = [*MAIN, "export", f"--job-dir={tmp_path}", "--format=onnx", f"--output={tmp_path}/m.onnx"]
    exporting.append("--model=tests.networks:Pooled")
    subprocess.run(exporting, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": str(seed)}, check=True)
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    (found,) = (
        pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "m.onnx").run(["logits"], {"image": images})
    )
    np.testing.assert_allclose(found, ce.predict(tmp_path, images)["logits"], atol=1e-4)


@pytest.mark.no_exports
def test_a_large_matrix_is_inside_the_onnx_file(tmp_path):
    command("--synthetic", "--model=tests.networks:Wide", "--train-steps=1", f"--job-dir={tmp_path}")
    command("export", f"--job-dir={tmp_path}", "--format=onnx", f"--output={tmp_path}/m.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "m.onnx")
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    (found,) = session.run(["logits"], {"image": images})
    np.testing.assert_allclose(found, ce.predict(tmp_path, images)["logits"], atol=1e-4)
    assert [each.name for each in session.get_inputs()] == ["image"] and not session.get_overridable_initializers()


def test_a_broken_export_never_takes_its_name(trained, tmp_path, refused, monkeypatch):
    exporting, convert = ["export", f"--job-dir={trained}"], onnx.convert
    (tmp_path / "m.onnx").write_text("earlier")
    monkeypatch.setattr(onnx, "convert", lambda *arguments: convert(*arguments)[:-999])
    assert "fails in its runtime" in refused(*exporting, "--format=onnx", f"--output={tmp_path}/m.onnx")
    monkeypatch.setattr(
        saved_model, "shrink", lambda _, weights, __: weights | {"logits/bias": weights["logits/bias"] + 0.1}
    )
    for kind in ("saved_model", "tflite"):
        assert "other logits than the job" in refused(*exporting, f"--format={kind}", f"--output={tmp_path}/{kind}")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.onnx": "earlier"}


def test_the_report_counts_frozen_weights_too(data_dir, tmp_path):
    command(
        f"--data-dir={data_dir}", f"--job-dir={tmp_path}", f"--model={TINY}", "--freeze=conv|norm", "--train-steps=1"
    )
    command("export", f"--job-dir={tmp_path}", "--format=tflite", "--report")
    kernels, scales, head = 3 * 3 * 3 * 8 + 3 * 3 * 8 * 8, 8 + 8, 4 * 4 * 8 * 10 + 10  # the offsets are still zero
    assert json.loads((tmp_path / "report.json").read_text())["model"]["nonzero_weights"] == kernels + scales + head


def test_the_server_answers_forty_at_once_beside_idle_connections(job, photos):
    pytest.importorskip("waitress")
    (address,) = free_addresses(1)
    port, paths = int(address.rpartition(":")[2]), (sorted(photos.glob("*/*")) * 2)[:40]

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def post(content):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://{address}", content, 60
            ) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            return error.code

    with contextlib.ExitStack() as stack:
        server = subprocess.Popen([sys.executable, ROOT / "examples/serve.py", result_of(job)["export_dir"], str(port)])
        stack.callback(server.wait)
        stack.callback(server.kill)
        wait_until(is_up, server)
        for start in (b"", b"POST / HTTP/1.1\r\nContent-Length: 99\r\n\r\n") * 8:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(start)
        with concurrent.futures.ThreadPoolExecutor(40) as pool:
            answers = list(pool.map(post, [path.read_bytes() for path in paths]))
        assert [post(each) for each in (b"", b"text", encoded(np.zeros((11000, 11000), bool)))] == [400] * 3
    expected = ce.predict(job, paths)["probabilities"]
    found = [row[NAMES.index(answer["label"])] for row, answer in zip(expected, answers)]
    np.testing.assert_allclose([[answer["probability"] for answer in answers], found], [expected.max(1)] * 2, atol=0.02)
