"""Downloads with progress, retries and a checksum."""

import errno
import hashlib
import http.client
import socket
import time
import urllib.error
import urllib.request
from http import HTTPStatus
from pathlib import Path

from cifar10_estimator.console import ProgressBar
from cifar10_estimator.errors import UserError, first_line

_CIFAR = "https://www.cs.toronto.edu/~kriz/"
_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist/"
# Address → the MD5 that the data set's publishers give.
FILES = {
    "cifar10": {_CIFAR + "cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    "cifar100": {_CIFAR + "cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"},
    "mnist": {
        _MNIST + "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        _MNIST + "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        _MNIST + "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        _MNIST + "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
}
_ATTEMPTS = 3
_TIMEOUT_SECS = 20


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _fetch(url: str, md5: str, target: Path) -> None:
    """What has arrived is kept in a hidden file, from whose end the next attempt goes on."""
    partial = target.with_name(f".{target.name}.download")
    held = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={held}-"} if held else {})
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECS) as response:
            received = held if response.status == HTTPStatus.PARTIAL_CONTENT else 0
            total = received + response.length if response.length else 0
            with (
                partial.open("ab" if received else "wb") as file,
                ProgressBar(
                    f"Downloading {target.name}", total, "B", unit_scale=True, initial=received, delay=0
                ) as bar,
            ):
                while chunk := response.read1(2**18):
                    received += file.write(chunk)
                    bar.update(len(chunk))
            if received < total:
                raise OSError("the connection was closed early")
    except urllib.error.HTTPError as error:
        if not (held and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):  # there is no more to get
            raise
    if _checksum(partial) != md5:
        partial.unlink()
        raise OSError("the checksum is wrong")
    partial.replace(target)


def download(url: str, md5: str, folder: Path, pause_secs: float = 1.0) -> None:
    target = folder / url.rpartition("/")[2]
    if target.exists() and _checksum(target) == md5:
        return
    folder.mkdir(parents=True, exist_ok=True)
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            _fetch(url, md5, target)
            return
        except (OSError, http.client.HTTPException) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            reason = getattr(error, "reason", error)
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if attempt == _ATTEMPTS or refused or isinstance(reason, socket.gaierror):
                raise UserError(
                    f"Could not download {url} ({first_line(reason)}); fetch it another way and put it in "
                    f"{folder}, or run `main.py convert --dataset=shapes` for a built-in data set."
                ) from None
            time.sleep(pause_secs * attempt)
