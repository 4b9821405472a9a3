"""A job directory in a bucket. The run writes to a local mirror, and a thread uploads what changes there."""

import contextlib
import functools
import hashlib
import logging
import os
import re
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.mirror import Mirror
from cifar10_estimator.buckets.store import BucketError, Store, Unreachable
from cifar10_estimator.errors import UserError, explained
from cifar10_estimator.files import cache_dir, locked, replacing

logger = logging.getLogger(__name__)

_CLAIM = ".chief"  # an object that names the run which may write checkpoints; it is there until that run has ended
_LARGE = (
    r"\.(index|meta|data-\d+-of-\d+)$|tfevents|^graph\.pbtxt$|^mistakes-|^(export|plugins|damaged|earlier-run-\d+)/"
)
_GROWING = re.compile(r"tfevents|metrics\.csv$")
_POLL_SECS, _GROWING_SECS, _RETRY_SECS = 1.0, 30.0, 5.0
_LAST_ATTEMPTS = 3

_mirrors: dict[str, Mirror] = {}
_uploaders: dict[Path, "_Uploader"] = {}


def _order(name: str) -> tuple[Any, ...]:
    """A file that vouches for others comes after them. So does a checkpoint's index, by its name."""
    last = name.rpartition("/")[2]
    if last == "config.json":
        return 0, name
    ranks = {"saved_model.pb": 3, "checkpoint": 4, "best.json": 4, "result.json": 5}
    return ranks.get(last, 2 if name.startswith("model.ckpt") else 1), name


class _TakenOver(BucketError):
    pass


class _Uploader:
    def __init__(self, mirror: Mirror, claim_file: Path | None) -> None:
        """The chief has a `claim_file`, where it keeps what it has written to _CLAIM."""
        self._mirror, self._claim_file = mirror, claim_file
        self._stopped, self._thread = threading.Event(), threading.Thread(target=self._run, daemon=True)
        self.has_started = False
        self.fault: _TakenOver | None = None

    def start(self) -> None:
        if self._claim_file:
            if not self._claim_file.exists():
                with replacing(self._claim_file) as scratch:
                    scratch.write_text(f"process {os.getpid()} on {socket.gethostname()}, run {secrets.token_hex(4)}")
            self._mirror.store.write(_CLAIM, self._claim_file.read_text())
        self.has_started = True
        self._thread.start()

    def _push(self) -> None:
        store = self._mirror.store
        if self._claim_file and (holder := store.read(_CLAIM)) != self._claim_file.read_text():
            self.fault = _TakenOver(
                f"{store.url} has been taken over by {holder or 'another run'}, so this run ends; give each run "
                "its own --job-dir."
            )
            raise self.fault
        self._mirror.push(_order)

    def _run(self) -> None:
        pushed_at, is_failing = time.monotonic(), False
        while not self._stopped.wait(_RETRY_SECS if is_failing else _POLL_SECS):
            changed, gone = self._mirror.changes()
            is_overdue = time.monotonic() - pushed_at > _GROWING_SECS
            if not (gone or any(is_overdue or not _GROWING.search(name) for name in changed)):
                continue
            try:
                self._push()
            except _TakenOver:
                return
            except (BucketError, OSError) as error:
                if not is_failing:
                    reason = explained(error) if isinstance(error, OSError) else error
                    logger.warning(f"{reason} The run goes on, and keeps trying.")
                is_failing = True
            else:
                if is_failing:
                    logger.info(f"{self._mirror.store.url} is up to date again.")
                pushed_at, is_failing = time.monotonic(), False

    def finish(self) -> None:
        self._stopped.set()
        self._thread.join()
        for attempts_left in reversed(range(_LAST_ATTEMPTS)):
            try:
                self._push()
                if self._claim_file:
                    self._mirror.store.delete(_CLAIM)
                return
            except _TakenOver:
                raise
            except BucketError as error:
                if not (attempts_left and isinstance(error, Unreachable)):
                    kept = (
                        f" The job is kept under {self._claim_file.parents[1]}, and the same command uploads it."
                        if self._claim_file
                        else ""
                    )
                    raise BucketError(f"{error}{kept}") from None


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
def source_of(given: str) -> Path:
    """The same for a folder of checkpoints, one checkpoint's prefix or one file, which are only read."""
    if not is_bucket(given):
        return Path(given)
    url = given.rstrip("/")
    parent, _, name = url.rpartition("/")
    is_folder = any(Store(url).list()) or not is_bucket(parent + "/") or parent.endswith("/")
    mirror = Mirror(url if is_folder else parent, postponed="")
    mirror.pull("" if is_folder else re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", name))
    return mirror.folder if is_folder else mirror.folder / name


def _chiefs_mirror(url: str, held: contextlib.ExitStack) -> tuple[Mirror, Path]:
    """It outlives a crash. What is in it still counts if no other run has claimed the job since."""
    home = cache_dir().absolute() / "bucket-jobs" / hashlib.sha256(ascii(url).encode()).hexdigest()[:32]
    home.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(locked(home / "lock", wait=False))
    except BlockingIOError:
        raise UserError(f"{url} is in use by a run on this machine; stop that, or choose another --job-dir.") from None
    claim_file = home / "claim"
    if not claim_file.exists() or Store(url).read(_CLAIM) != claim_file.read_text():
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
        uploader = _Uploader(mirror, claim_file)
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
                uploader.finish()
            if claim_file and uploader.has_started:
                claim_file.unlink()
            if not (claim_file and claim_file.exists()):
                mirror.remove()


def claim(folder: Path) -> None:
    """Once the chief knows that it may go on in this job. A run that is still writing there will stop."""
    if folder in _uploaders:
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
    return is_bucket(job_dir) and Store(job_dir).read(_CLAIM) is not None


def upload(folder: Path) -> None:
    """What a command that does not train has added to a job."""
    for mirror in _mirrors.values():
        if mirror.folder == folder:
            mirror.push(_order)
