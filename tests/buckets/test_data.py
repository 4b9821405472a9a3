import gzip
import http.server
import itertools
import json
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from cifar10_estimator.buckets import cache as copies
from tests.helpers import MAIN, TINY, command


def train(data, job, *flags):
    return [f"--data-dir={data}", f"--job-dir={job}", f"--model={TINY}", "--train-steps=1", *flags]


def test_convert_reads_from_a_bucket_and_writes_to_one(bucket, data_dir, tmp_path, refused):
    source, target = bucket.put(data_dir.parent / "raw", "raw"), f"--data-dir={bucket.url}/records"
    command("convert", f"--source={source}", target, "--shard-mb=0.3")
    assert "train-00001-of-00002.tfrecords" in bucket.names("records")
    command("convert", f"--source={source}", target)
    assert set(bucket.names("records")) == {"manifest.json", *(path.name for path in data_dir.glob("*.tfrecords"))}
    assert bucket.read("records/train.tfrecords") == (data_dir / "train.tfrecords").read_bytes()
    assert json.loads(bucket.read("records/manifest.json"))["source"] == source
    assert f"{bucket.url}/records already holds cifar10" in refused("convert", "--dataset=shapes", target)


def test_a_source_may_be_one_archive(bucket, data_dir, tmp_path):
    archive = shutil.make_archive(tmp_path / "cifar", "gztar", data_dir.parent, "raw")
    bucket.write("cifar.tar.gz", Path(archive).read_bytes())
    bucket.write("cifar.tar.gz.md5", b"another object")
    command("convert", f"--source={bucket.url}/cifar.tar.gz", f"--data-dir={tmp_path}/records")
    assert (tmp_path / "records/eval.tfrecords").read_bytes() == (data_dir / "eval.tfrecords").read_bytes()


def test_records_whose_upload_broke_off_are_not_trained_on(s3, data_dir, tmp_path, refused):
    convert = ["convert", f"--source={data_dir.parent / 'raw'}", f"--data-dir={s3.url}/records"]
    s3.faults.rule = lambda method, path: 403 * (method == "PUT" and "validation" in path)
    assert "Could not upload" in refused(*convert)
    s3.faults.rule = None
    assert "no whole records" in refused(*train(f"{s3.url}/records", tmp_path / "job"))
    command(*convert)
    command(*train(f"{s3.url}/records", tmp_path / "job"))


def test_changed_records_are_read_anew_and_faults_name_the_bucket(bucket, data_dir, tmp_path, refused):
    data = bucket.put(data_dir, "data")
    command(*train(data, tmp_path / "job"))
    content = bytearray(bucket.read("data/eval.tfrecords"))
    content[5000] ^= 1
    bucket.write("data/eval.tfrecords", bytes(content))
    assert f"{data}/eval.tfrecords is corrupt at record 1" in refused(*train(data, tmp_path / "job"))


def test_the_cache_keeps_its_bound_and_what_is_in_use(s3, cache, refused, tmp_path):
    def held():
        return sorted(path.parent.name for path in cache.glob("bucket-data/*/files/*/file"))

    def use(name):
        return copies.local_copy(f"{s3.url}/{name}", limit_gb=2500e-9)

    for name in "abc":
        s3.write(f"{name}/file", bytes(1000))
    use("a"), use("b"), use("a")
    with pytest.raises(copies.UserError, match="running jobs use 2e-06 GB"):
        use("c")
    copies._in_use.close()
    use("c")
    assert held() == ["a", "c"]
    assert "raise --bucket-cache-gb" in refused(*train(f"{s3.url}/b", tmp_path, "--bucket-cache-gb=5e-7"))
    assert held() == ["a", "c"]


def test_folder_markers_and_names_that_lead_out_are_passed_over(s3, cache):
    for name in ("data/sub/file", "data/sub", "data/../../outside", "data2/file"):
        s3.write(name, b"")
    s3.client.call_s3("put_object", Bucket=s3.name, Key="data/empty/")
    copy = copies.local_copy(f"{s3.url}/data", 1)
    assert [path.relative_to(copy).as_posix() for path in copy.rglob("*")] == ["sub", "sub/file"]
    assert not list(cache.glob("bucket-data/**/outside"))


@pytest.mark.parametrize("flag", ["--data-dir", "--job-dir", "--warm-start-from", "--resume-from"])
def test_a_missing_bucket_gets_one_line(flag, bucket, data_dir, tmp_path, refused):
    line = refused(*train(data_dir, tmp_path / "job", f"{flag}={bucket.url}-typo/folder"))
    assert f"There is no bucket {bucket.url}-typo;" in line and not (tmp_path / "job").exists()


def test_paths_that_hold_nothing_or_cannot_be_buckets_get_one_line(bucket, data_dir, trained, tmp_path, refused):
    nothing = f"{bucket.url}/typo"
    assert f"nothing at {nothing}" in refused(*train(nothing, tmp_path))
    assert f"{nothing} has no config.json" in refused("evaluate", f"--job-dir={nothing}")
    assert "holds no checkpoint" in refused(*train(data_dir, tmp_path, f"--warm-start-from={nothing}"))
    assert "names no bucket" in refused(*train(bucket.url[:5], tmp_path))
    assert "--output takes no bucket" in refused("export", f"--job-dir={trained}", f"--output={nothing}")


def test_missing_credentials_get_one_line(s3, tmp_path, monkeypatch):
    class Unauthorised(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.end_headers()
            self.wfile.write(b'{"error": {"code": 401, "message": "Anonymous caller"}}')

    server = http.server.HTTPServer(("127.0.0.1", 0), Unauthorised)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for scheme, fix in (("s3", "aws configure"), ("gs", "gcloud auth")):
        done = subprocess.run([*MAIN, *train(f"{scheme}://{s3.name}/data", tmp_path)], capture_output=True, text=True)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1 and "no valid credentials" in line and fix in line
    server.shutdown()


def test_an_object_that_is_stored_gzipped_arrives_unpacked_and_one_that_changes_is_refused(cache, monkeypatch):
    """The emulator does not unpack as Google's servers do, so this stands in for both."""
    text, generations = b"cat\ndog\n" * 99, itertools.repeat("1")

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            stored = {
                "name": "data/labels.txt",
                "bucket": "b",
                "size": len(gzip.compress(text)),
                "contentEncoding": "gzip",
            }
            stored["generation"], is_content = next(generations), "alt=media" in self.path
            self.send_response(
                200 if is_content or "/o/" not in self.path or "labels" in self.path.split("?")[0] else 404
            )
            if is_content:
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            self.wfile.write(gzip.compress(text) if is_content else json.dumps(stored | {"items": [stored]}).encode())

    pytest.importorskip("gcsfs")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        pytest.importorskip("gcsfs.core").GCSFileSystem.clear_instance_cache()
        assert (copies.local_copy("gs://b/data", 1) / "labels.txt").read_bytes() == text
        generations = map(str, itertools.count(2))
        with pytest.raises(copies.UserError, match="changed while it was downloaded"):
            copies.local_copy("gs://b/data", 1)
        server.shutdown()
