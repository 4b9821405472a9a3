"""The thread that keeps a bucket up to date with a running job, in an order that leaves it whole at any moment."""

import logging
import os
import re
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any

from cifar10_estimator.buckets.mirror import Mirror
from cifar10_estimator.buckets.store import BucketError, Unreachable
from cifar10_estimator.errors import explained
from cifar10_estimator.files import replacing

logger = logging.getLogger(__name__)

CLAIM = ".chief"  # an object that names the run which may write checkpoints; it is there until that run has ended
_GROWING = re.compile(r"tfevents|metrics\.csv$")
_POLL_SECS, _GROWING_SECS, _RETRY_SECS = 1.0, 30.0, 5.0
_LAST_ATTEMPTS = 3


def upload_order(name: str) -> tuple[Any, ...]:
    """A file that vouches for others comes after them. So does a checkpoint's index, by its name."""
    last = name.rpartition("/")[2]
    if last == "config.json":
        return 0, name
    ranks = {"saved_model.pb": 3, "checkpoint": 4, "best.json": 4, "result.json": 5}
    return ranks.get(last, 2 if name.startswith("model.ckpt") else 1), name


class _TakenOver(BucketError):
    pass


class Uploader:
    def __init__(self, mirror: Mirror, claim_file: Path | None) -> None:
        """The chief has a `claim_file`, where it keeps what it has written to CLAIM."""
        self._mirror, self._claim_file = mirror, claim_file
        self._stopped, self._thread = threading.Event(), threading.Thread(target=self._run, daemon=True)
        self.has_started = False
        self.fault: _TakenOver | None = None

    def start(self) -> None:
        if self._claim_file:
            if not self._claim_file.exists():
                with replacing(self._claim_file) as scratch:
                    scratch.write_text(f"process {os.getpid()} on {socket.gethostname()}, run {secrets.token_hex(4)}")
            self._mirror.store.write(CLAIM, self._claim_file.read_text())
        self.has_started = True
        self._thread.start()

    def _push(self) -> None:
        store = self._mirror.store
        if self._claim_file and (holder := store.read(CLAIM)) != self._claim_file.read_text():
            self.fault = _TakenOver(
                f"{store.url} has been taken over by {holder or 'another run'}, so this run ends; give each run "
                "its own --job-dir."
            )
            raise self.fault
        self._mirror.push(upload_order)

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
                    self._mirror.store.delete(CLAIM)
                    self._claim_file.unlink()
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
