"""An S3 and a GCS emulator on loopback. tests/conftest.py has already taken away any real credentials."""

import importlib.util
import logging
import threading
import uuid

import pytest

from tests.helpers import free_addresses


class Faults:
    """Stands before the S3 emulator. `rule(method, path)` may return a status to fail with, or take its time."""

    def __init__(self, application):
        self.application, self.rule, self.requests = application, None, []

    def __call__(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append((method, path, "HTTP_X_AMZ_COPY_SOURCE" in environ))
        if not (status := self.rule and self.rule(method, path)):
            return self.application(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(f"{status} Fault", [("Content-Type", "application/xml")])
        code = {403: "AccessDenied", 503: "ServiceUnavailable"}[status]
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]


def _need(*modules):
    if not all(map(importlib.util.find_spec, modules)):
        pytest.skip("needs the extras `dev`, `gcs` and `s3`")


@pytest.fixture(scope="session")
def s3_server():
    _need("moto", "s3fs")
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    faults = Faults(DomainDispatcherApplication(create_backend_app))
    server = make_server("127.0.0.1", 0, faults, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.port}", faults
    server.shutdown()


@pytest.fixture(scope="session")
def gcs_server():
    _need("gcp_storage_emulator", "gcsfs")
    from gcp_storage_emulator.server import create_server

    (address,) = free_addresses(1)
    with create_server("127.0.0.1", int(address.rpartition(":")[2]), in_memory=True):
        yield f"http://{address}"


class Bucket:
    """A new one, seen through a client of the test's own."""

    def __init__(self, scheme, client, faults=None):
        self.client, self.faults, self.name = client, faults, f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"{scheme}://{self.name}"
        client.mkdir(self.name)

    def names(self, folder):
        return [key.removeprefix(f"{self.name}/{folder}/") for key in self.client.find(f"{self.name}/{folder}")]

    def read(self, name):
        return self.client.cat_file(f"{self.name}/{name}")

    def write(self, name, content):
        self.client.pipe_file(f"{self.name}/{name}", content)

    def put(self, folder, name):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.write(f"{name}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{name}"

    def get(self, name, folder):
        for each in self.names(name):
            (folder / each).parent.mkdir(parents=True, exist_ok=True)
            (folder / each).write_bytes(self.read(f"{name}/{each}"))
        return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache for buckets alone: the compiled kernels are shared with the usual one."""
    from cifar10_estimator.files import cache_dir

    own = tmp_path / "cache" / "cifar10_estimator"
    own.mkdir(parents=True)
    for path in cache_dir().glob("*"):
        if not path.name.startswith("bucket-"):
            (own / path.name).symlink_to(path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(own.parent))
    return own


@pytest.fixture
def s3(s3_server, cache, monkeypatch):
    from s3fs import S3FileSystem

    endpoint, faults = s3_server
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    S3FileSystem.clear_instance_cache()
    faults.rule, faults.requests = None, []
    yield Bucket("s3", S3FileSystem(endpoint_url=endpoint, use_listings_cache=False), faults)
    faults.rule = None


@pytest.fixture
def gs(gcs_server, cache, monkeypatch):
    from gcsfs.core import GCSFileSystem

    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_server)
    return Bucket("gs", GCSFileSystem("test", token="anon", endpoint_url=gcs_server, use_listings_cache=False))


@pytest.fixture(params=["s3", "gs"])
def bucket(request):
    return request.getfixturevalue(request.param)
