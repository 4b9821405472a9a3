"""The objects under one bucket path, through fsspec. Its clients retry passing errors, and the rest get one line."""

import contextlib
import errno
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from cifar10_estimator.errors import UserError, first_line, import_extra

_PARALLEL_REQUESTS = 16
_CREDENTIALS = {
    "gs": "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
    "s3": "run `aws configure`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
}


class BucketError(UserError):
    pass


class Unreachable(BucketError):
    """It may pass."""


class Stored(NamedTuple):
    size: int
    version: str  # it changes with the content


def _client(scheme: str) -> Any:
    if scheme == "s3":
        return import_extra("s3fs", "s3", "An s3:// path").S3FileSystem(use_listings_cache=False)
    is_emulated = os.environ.get("STORAGE_EMULATOR_HOST", "default") not in ("", "default")
    if is_emulated:  # then nothing has reason to ask Google's metadata server
        os.environ.setdefault("NO_GCE_CHECK", "true")
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs a traceback of each error that it raises
    # The package's own default class needs gRPC, and a further permission to ask what kind a bucket is.
    plain = import_extra("gcsfs", "gcs", "A gs:// path").core.GCSFileSystem
    return plain(use_listings_cache=False, **{"token": "anon"} if is_emulated else {})


def in_parallel(request: Callable[[str], None], names: Iterable[str]) -> None:
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
    try:
        list(pool.map(request, names))
    finally:
        pool.shutdown(cancel_futures=True)


class Store:
    """Names are relative to the path, with slashes."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._scheme, _, self._root = self.url.partition("://")
        if not self._root.partition("/")[0]:
            raise UserError(f"{url} names no bucket; write it like {url[:2]}://my-bucket/folder.")
        with self._explaining("open"):
            self._client = _client(self._scheme)

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}".rstrip("/")

    def _explained(self, error: Exception, action: str, name: str) -> BucketError:
        failed = f"Could not {action} {self.url_of(name)}"
        reason = first_line(error).rstrip(".")
        kind = type(error).__name__
        if isinstance(error, FileNotFoundError):
            return BucketError(
                f"There is no bucket {self._scheme}://{self._root.partition('/')[0]}; correct its name, or create it."
            )
        if "Credential" in kind or "Token" in kind or kind == "RefreshError" or getattr(error, "code", None) == 401:
            return BucketError(f"{failed}, as there are no valid credentials ({reason}); {_CREDENTIALS[self._scheme]}.")
        if isinstance(error, PermissionError) or reason.startswith("Forbidden"):
            return BucketError(f"{failed}, as access is denied ({reason}); check your credentials and their rights.")
        return Unreachable(f"{failed} ({reason}); check the path and the connection.")

    @contextlib.contextmanager
    def _explaining(self, action: str, name: str = "", may_be_gone: bool = False) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the clients', their HTTP libraries' and their credentials' kinds
            if may_be_gone and isinstance(error, FileNotFoundError):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url_of(name)) from None
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):  # of the local disk
                raise
            raise self._explained(error, action, name) from None

    def list(self, start: str = "") -> dict[str, Stored]:
        """All objects whose names begin with `start`. If the path is itself an object, that has the name ""."""
        with self._explaining("list"):
            found = self._client.find(self._root, detail=True, prefix=start)
        files = {
            key.removeprefix(self._root).removeprefix("/"): Stored(
                int(info["size"]), str(info.get("ETag") or info.get("generation"))
            )
            for key, info in found.items()
            if info["type"] == "file" and not key.endswith("/")
        }
        # Some tools mark a folder with an empty object. And no name may lead out of a local copy.
        folders = {str(parent) for name in files for parent in PurePosixPath(name).parents}
        return {
            name: stored
            for name, stored in files.items()
            if (name or ".") not in folders and not (name and {"", ".", ".."} & set(name.split("/")))
        }

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def download(self, name: str, path: Path) -> None:
        with self._explaining("download", name, may_be_gone=True):
            self._client.get_file(self._key(name), str(path))

    def upload(self, path: Path, name: str) -> None:
        """The object appears whole or not at all."""
        with self._explaining("upload", name):
            self._client.put_file(str(path), self._key(name))

    def read(self, name: str) -> str | None:
        """A short text; None if it is not there."""
        with contextlib.suppress(FileNotFoundError), self._explaining("read", name, may_be_gone=True):
            return self._client.cat_file(self._key(name)).decode(errors="replace")
        return None

    def write(self, name: str, text: str) -> None:
        with self._explaining("write to"):
            self._client.pipe_file(self._key(name), text.encode())

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._explaining("delete", name, may_be_gone=True):
            self._client.rm_file(self._key(name))
