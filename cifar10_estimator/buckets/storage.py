"""Where a job is kept. For one in a bucket, the run writes to a local mirror, and a thread uploads what changes."""

import contextlib
import functools
import hashlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.mirror import Mirror
from cifar10_estimator.buckets.store import BucketError, Store
from cifar10_estimator.buckets.uploader import CLAIM, Uploader, upload_order
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import cache_dir, locked

logger = logging.getLogger(__name__)

CHECKPOINT_FILE = r"\.(index|meta|data-\d+-of-\d+)$"
# These are downloaded only when they are read.
_LARGE = (
    rf"{CHECKPOINT_FILE}|tfevents|^(graph\.pbtxt$|mistakes-|index\.npz$|examples-used|export-check)"
    r"|^(export|plugins|damaged|earlier-run-\d+|arrays-\w+)/"
)


class Storage:
    """`path` is the folder that was given or, for a bucket path, its mirror."""

    def __init__(self, given: str | Path, mirror: Mirror | None = None, uploader: Uploader | None = None) -> None:
        self._mirror = mirror or (Mirror(str(given).rstrip("/"), _LARGE) if is_bucket(given) else None)
        self._uploader, self.is_remote = uploader, bool(self._mirror)
        self.path = self._mirror.folder if self._mirror else Path(os.path.expanduser(given))
        self.refresh()

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    @contextlib.contextmanager
    def for_run(cls, given: str, is_chief: bool = True) -> Iterator[Self]:
        """Around a task's whole run, at whose end the bucket has everything. The chief's uploads wait for `claim`."""
        if not is_bucket(given):
            yield cls(given)
            return
        url = given.rstrip("/")
        with contextlib.ExitStack() as held:
            mirror, claim_file = _chiefs_mirror(url, held) if is_chief else (Mirror(url, _LARGE), None)
            storage = cls(url, mirror, uploader := Uploader(mirror, claim_file))
            if not is_chief:
                uploader.start()
            try:
                yield storage
            finally:
                if uploader.has_started:
                    logger.info(f"Finishing the upload to {url}.")
                    uploader.finish()
                if not (claim_file and claim_file.exists()):
                    mirror.remove()

    def refresh(self) -> None:
        """Brings what other processes have written."""
        if self._mirror:
            self._mirror.pull()

    def upload(self) -> None:
        """What a command that does not train has added."""
        if self._mirror:
            self._mirror.push(upload_order)

    def claim(self) -> None:
        """Once the chief knows that it may go on in this job. A run that is still writing there will stop."""
        if self._uploader:
            for data in list(self.path.glob("model.ckpt-*.data-*")):
                if not data.with_suffix(".index").exists():  # its upload was cut off
                    data.unlink()
            self._uploader.start()

    def check_claim(self) -> None:
        if self._uploader and self._uploader.fault:
            raise self._uploader.fault

    def is_claimed(self) -> bool:
        return self._mirror is not None and self._mirror.store.read(CLAIM) is not None

    def finish_uploads(self) -> None:
        """For a worker, whose process is ended from another thread and so never leaves `for_run`."""
        if self._uploader:
            try:
                self._uploader.finish()
            except BucketError as error:
                logger.warning(error)
            shutil.rmtree(self.path, ignore_errors=True)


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


@functools.cache
def _of_placeholders(url: str, start: str) -> Mirror:
    return Mirror(url, postponed="")


def source_of(given: str) -> Path:
    """A local path for what is only read: a folder of checkpoints, one checkpoint's prefix, or one file."""
    if not is_bucket(given):
        return Path(given)
    url, _, name = given.rstrip("/").rpartition("/")
    if url.endswith("/") or any(Store(given).list()):  # a whole bucket, or a folder
        url, name = given.rstrip("/"), ""
    mirror = _of_placeholders(url, start := re.sub(CHECKPOINT_FILE, "", name))
    mirror.pull(start)
    return mirror.folder / name
