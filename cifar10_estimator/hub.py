"""A published model's files: on the Hugging Face Hub, or in a folder that they were downloaded to."""

import re
import time
from pathlib import Path
from urllib.parse import unquote

from cifar10_estimator.errors import UserError, first_line, import_extra

HUB = "hf://"  # before the name of a model on the Hub
WEIGHTS_FILE = "model.safetensors"

_ADDRESS = re.compile(
    rf"{HUB}(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)


class _Waiting:
    secs = 0.0  # that this process has spent on the Hub


waiting = _Waiting()


class Unavailable(UserError):
    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(f"{reason}; {fix}." if fix else reason)  # a copy by pickle gets the whole message alone
        self.reason = reason


def _parts(address: str) -> re.Match[str]:
    if not (parts := _ADDRESS.fullmatch(address)):
        raise UserError(f"{address} names no model; write it like {HUB}timm/resnet18.a1_in1k.")
    return parts


def file_named_by(address: str) -> str:
    """What follows the model's name and its revision, if anything does."""
    return _parts(address)["file"] or ""


def at_revision(address: str, revision: str) -> str:
    return f"{HUB}{_parts(address)['name']}@{revision}" if revision else address


def revision_of(download: Path) -> str:
    """The Hub's client keeps each commit's files in a folder of that name."""
    return download.parent.name


def fetch(source: str, name: str) -> Path:
    """One file of a model's address or folder."""
    if not source.startswith(HUB):
        path = Path(source).expanduser() / name
        if not path.is_file():
            raise Unavailable(f"{source} has no {name}", "copy that from the model's page on the Hub")
        return path
    parts = _parts(source)
    client = import_extra("huggingface_hub", "pretrained", f"A model at {HUB}")
    began = time.monotonic()
    try:
        return Path(
            client.hf_hub_download(parts["name"], name, revision=parts["revision"] and unquote(parts["revision"]))
        )
    except Exception as error:  # the Hub's own kinds, and those of its HTTP client
        raise Unavailable(
            f"Could not get {name} of {source} ({first_line(error)})",
            "check the name and the connection, or download the model and give its folder",
        ) from None
    finally:
        waiting.secs += time.monotonic() - began
