"""A published model's files: on the Hugging Face Hub, or in a folder that they were downloaded to."""

import re
from http import HTTPStatus
from pathlib import Path
from urllib.parse import unquote

from cifar10_estimator import one_off
from cifar10_estimator.errors import UserError, first_line, import_extra
from cifar10_estimator.files import read_json

HUB = "hf://"  # before the name of a model on the Hub
WEIGHTS_FILE = "model.safetensors"
SHARDS_FILE = f"{WEIGHTS_FILE}.index.json"  # it lists the files of a large model
_TO_SAFETENSORS = (
    "import glob, torch, safetensors.torch as s; s.save_file({k: v.clone().contiguous() for f in "
    "glob.glob('pytorch_model*.bin') for k, v in torch.load(f, 'cpu', weights_only=True).items()}, 'model.safetensors')"
)

_ADDRESS = re.compile(
    rf"{HUB}(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?(?:/(?P<file>.*))?"
)


class Unavailable(UserError):
    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(f"{reason}; {fix}." if fix else reason)  # a copy by pickle gets the whole message alone
        self.reason = reason


class NoSuchFile(Unavailable):
    pass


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


def _explained(error: Exception, source: str, name: str) -> Unavailable:
    """The client reports a failed request as a file that its cache lacks, and keeps the real cause beneath."""
    errors, model = import_extra("huggingface_hub.errors", "pretrained", "The Hub"), _parts(source)["name"]
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        fix = f"accept its terms at https://huggingface.co/{model}, and set HF_TOKEN to a token of that account"
        return Unavailable(f"{source} is a gated model", fix)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        fix = "try again in a few minutes, or set HF_TOKEN to a token of your account, which gets a higher limit"
        return Unavailable(f"The Hub's rate limit keeps this machine from getting {source}", fix)
    if isinstance(cause, errors.RepositoryNotFoundError):
        return Unavailable(f"The Hub shows no model {model}", "check the name or, if it is private, set HF_TOKEN")
    if isinstance(cause, errors.EntryNotFoundError) and status == HTTPStatus.NOT_FOUND:
        return NoSuchFile(f"{source} has no {name}", "check the name")
    return Unavailable(
        f"Could not get {name} of {source} ({first_line(cause)})",
        "check the name and the connection, or download the model and give its folder",
    )


def fetch(source: str, name: str) -> Path:
    """One file of a model's address or folder."""
    if not source.startswith(HUB):
        path = Path(source).expanduser() / name
        if not path.is_file():
            raise NoSuchFile(f"{source} has no {name}", "copy that from the model's page on the Hub")
        return path
    parts = _parts(source)
    client = import_extra("huggingface_hub", "pretrained", f"A model at {HUB}")
    revision = parts["revision"] and unquote(parts["revision"])
    try:
        with one_off.work():
            return Path(client.hf_hub_download(parts["name"], name, revision=revision))
    except Exception as error:  # the Hub's own kinds, and those of its HTTP client
        raise _explained(error, source, name) from None


def _without_safetensors(source: str) -> Unavailable:
    folder, getting = source, ""
    if source.startswith(HUB):
        folder = _parts(source)["name"].partition("/")[2]
        getting = f"run `hf download {_parts(source)['name']} --local-dir {folder}`, "
    return Unavailable(
        f"{source} has no {WEIGHTS_FILE}, and PyTorch's .bin files are not read, as they can hold code",
        f'if it has those, {getting}run `python -c "{_TO_SAFETENSORS}"` in {folder} where PyTorch is installed, and '
        "give that folder",
    )


def fetch_weights(source: str) -> Path:
    """The one file of a model's weights or, with all its shards beside it, the file that lists those."""
    try:
        return fetch(source, WEIGHTS_FILE)
    except Unavailable as error:
        try:  # without a connection, the shards may be in the cache
            listing = fetch(source, SHARDS_FILE)
        except NoSuchFile:
            raise _without_safetensors(source) from None
        except Unavailable as second_error:
            raise (second_error if isinstance(error, NoSuchFile) else error) from None
    fixed = at_revision(source, revision_of(listing)) if source.startswith(HUB) else source
    for shard in shards_in(listing):
        fetch(fixed, shard.name)
    return listing


def shards_in(listing: Path) -> list[Path]:
    by_weight = read_json(listing, "get it again").get("weight_map")
    if not (isinstance(by_weight, dict) and by_weight):
        raise UserError(f"{listing} lists no weights; get it again.")
    return [listing.parent / Path(name).name for name in sorted(set(map(str, by_weight.values())))]
