"""A job directory in a bucket. The run writes to a local mirror, and a thread uploads what changes there."""

import contextlib
import functools
import hashlib
import logging
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.mirror import Mirror
from cifar10_estimator.buckets.store import BucketError, Store
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import cache_dir, locked
from cifar10_estimator.jobs.uploader import CLAIM, Uploader, upload_order

logger = logging.getLogger(__name__)

_CHECKPOINT_FILE = r"\.(index|meta|data-\d+-of-\d+)$"
# These are downloaded only when they are read.
_LARGE = (
    rf"{_CHECKPOINT_FILE}|tfevents|^(graph\.pbtxt$|mistakes-|examples-used|export-check)"
    r"|^(export|plugins|damaged|earlier-run-\d+)/"
)

_mirrors: dict[str, Mirror] = {}
_uploaders: dict[Path, Uploader] = {}


def folder_of(job_dir: str | Path, refresh: bool = False) -> Path:
    """The job directory, or the mirror of one in a bucket. `refresh` brings what other processes have written."""
    if not is_bucket(job_dir):
        return Path(job_dir)
    url = str(job_dir).rstrip("/")
    if url not in _mirrors:
        _mirrors[url], refresh = Mirror(url, _LARGE), True
    if refresh:
        _mirrors[url].pull()
    return _mirrors[url].folder


@functools.cache
def _of_placeholders(url: str, start: str) -> Mirror:
    return Mirror(url, postponed="")


def source_of(given: str) -> Path:
    """The same for what is only read: a folder of checkpoints, one checkpoint's prefix, or one file."""
    if not is_bucket(given):
        return Path(given)
    url, _, name = given.rstrip("/").rpartition("/")
    if url.endswith("/") or any(Store(given).list()):  # a whole bucket, or a folder
        url, name = given.rstrip("/"), ""
    mirror = _of_placeholders(url, start := re.sub(_CHECKPOINT_FILE, "", name))
    mirror.pull(start)
    return mirror.folder / name


def _chiefs_mirror(url: str, held: contextlib.ExitStack) -> tuple[Mirror, Path]:
    """It outlives a crash. What is in it still counts if no other run has claimed the job since."""
    home = cache_dir().absolute() / "bucket-jobs" / hashlib.sha256(ascii(url).encode()).hexdigest()[:32]
    home.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(locked(home / "lock", wait=False))
    except BlockingIOError:
        raise UserError(f"{url} is in use by a run on this machine; stop that, or choose another --job-dir.") from None
    claim_file = home / "claim"
    if not claim_file.exists() or Store(url).read(CLAIM) != claim_file.read_text():
        claim_file.unlink(missing_ok=True)
        for outdated in list(home.glob("job-*")):
            shutil.rmtree(outdated)
    # Under an earlier run's name, Estimator would go on writing to that run's event files, which are gone.
    return Mirror(url, _LARGE, next(home.glob("job-*"), home / f"job-{secrets.token_hex(4)}")), claim_file


@contextlib.contextmanager
def writing(job_dir: str, is_chief: bool = True) -> Iterator[None]:
    """Around a task's whole run, at whose end the bucket has everything. The chief's uploads wait for `claim`."""
    if not is_bucket(job_dir):
        yield
        return
    url = job_dir.rstrip("/")
    with contextlib.ExitStack() as held:
        mirror, claim_file = _chiefs_mirror(url, held) if is_chief else (Mirror(url, _LARGE), None)
        uploader = Uploader(mirror, claim_file)
        _mirrors[url], _uploaders[mirror.folder] = mirror, uploader
        held.callback(_mirrors.pop, url)
        held.callback(_uploaders.pop, mirror.folder)
        mirror.pull()
        if not is_chief:
            uploader.start()
        try:
            yield
        finally:
            if uploader.has_started:
                logger.info(f"Finishing the upload to {url}.")
                uploader.finish()
            if not (claim_file and claim_file.exists()):
                mirror.remove()


def claim(folder: Path) -> None:
    """Once the chief knows that it may go on in this job. A run that is still writing there will stop."""
    if folder in _uploaders:
        for data in list(folder.glob("model.ckpt-*.data-*")):
            if not data.with_suffix(".index").exists():  # its upload was cut off
                data.unlink()
        _uploaders[folder].start()


def check_claim(folder: Path) -> None:
    if folder in _uploaders and (fault := _uploaders[folder].fault):
        raise fault


def finish_uploads() -> None:
    """For a worker, whose process is ended from another thread and so never leaves `writing`."""
    for folder, uploader in list(_uploaders.items()):
        try:
            uploader.finish()
        except BucketError as error:
            logger.warning(error)
        shutil.rmtree(folder, ignore_errors=True)


def is_claimed(job_dir: str) -> bool:
    return is_bucket(job_dir) and Store(job_dir).read(CLAIM) is not None


def upload(folder: Path) -> None:
    """What a command that does not train has added to a job."""
    for mirror in _mirrors.values():
        if mirror.folder == folder:
            mirror.push(upload_order)
