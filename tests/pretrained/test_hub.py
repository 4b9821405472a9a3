"""What the Hub may answer, from a stand-in for it on loopback."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import threading

import numpy as np
import pytest

import cifar10_estimator as ce
from tests.helpers import MAIN

pytestmark = pytest.mark.no_exports
safetensors = pytest.importorskip("safetensors.numpy")
COMMIT = "a" * 40


@pytest.fixture(scope="module")
def models(published, tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    for name in ("sharded", "pickled"):
        shutil.copytree(published("registers"), root / name, ignore=shutil.ignore_patterns("*.safetensors"))
    (root / "pickled/pytorch_model.bin").write_bytes(b"never read")
    stored = safetensors.load_file(published("registers") / "model.safetensors")
    by_weight = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(stored)}
    for shard in set(by_weight.values()):
        safetensors.save_file(
            {name: stored[name] for name in stored if by_weight[name] == shard}, root / "sharded" / shard
        )
    (root / "sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": by_weight}))
    return root


@pytest.fixture(scope="module")
def endpoint(models):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, model, *_, name = self.path.split("/")
            path = models / model / name
            content = path.read_bytes() if path.is_file() else b""
            faults = {"gated": (401, "GatedRepo"), "limited": (429, ""), "absent": (401, "RepoNotFound")}
            status, code = faults.get(model, (200, "") if content else (404, "EntryNotFound"))
            self.send_response(status)
            headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
            for header, value in (headers | {"Content-Length": len(content), "RateLimit": '"api";r=0;t=0'}).items():
                self.send_header(header, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def train(model, endpoint, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(folder / "hub"), "no_proxy": "127.0.0.1"}
    flags = f"--model=hf://someone/{model}", "--synthetic", "--image-size=28", "--train-steps=1", "--nocalibrate"
    return subprocess.run([*MAIN, *flags, f"--job-dir={folder}/job"], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("gated", "is a gated model; accept its terms"),
        ("limited", "rate limit"),
        ("absent", "shows no model someone/absent"),
        ("pickled", "hf download someone/pickled"),
    ],
)
def test_the_cause_is_named(model, words, endpoint, tmp_path):
    done = train(model, endpoint, tmp_path)
    assert done.returncode == 1 and words in done.stderr.splitlines()[-1], done.stderr


def test_shards_are_read_as_one_file_is(models, published, endpoint, tmp_path):
    whole, sharded = (
        ce.create_network(ce.make_config(model=folder, synthetic=True, image_size=28, seed=1))[1]
        for folder in (published("registers"), models / "sharded")
    )
    np.testing.assert_equal(sharded, whole)
    done = train("sharded", endpoint, tmp_path)
    assert done.returncode == 0, done.stderr
