"""A local folder that stands for a bucket path, where files can be renamed and appended to as usual."""

import atexit
import contextlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from cifar10_estimator import console
from cifar10_estimator.buckets.store import Store, in_parallel
from cifar10_estimator.files import replacing

# Times of last change that no real write gives. They stay with a file that is moved, and through a crash.
_PLACEHOLDER = 1  # it holds only its object's name, until `fill` is asked for it
_DOWNLOADED = 2

_mirrors: dict[Path, "Mirror"] = {}

Stamp = tuple[int, int]


def _mark_of(path: Path) -> float | None:
    with contextlib.suppress(FileNotFoundError):
        return seconds if (seconds := path.stat().st_mtime) in (_PLACEHOLDER, _DOWNLOADED) else None
    return None


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


def fill(paths: Iterable[Path]) -> None:
    """Downloads those that are placeholders. Call it before reading files that may be."""
    for path in paths:
        mirror = next((_mirrors[folder] for folder in path.parents if folder in _mirrors), None)
        if mirror and _mark_of(path) == _PLACEHOLDER:
            mirror.download(path.read_text("utf-8"), path)


class Mirror:
    """It uploads what was written here and deletes what was removed here. Others may write other names meanwhile."""

    def __init__(self, url: str, postponed: str = "(?!)", folder: Path | None = None) -> None:
        """Names that match `postponed` get placeholders. A `folder` may hold what an earlier process did not upload."""
        self.store = Store(url)
        self._postponed = re.compile(postponed)
        self._lock = threading.Lock()
        self.folder = folder or Path(tempfile.mkdtemp(prefix="bucket-")).resolve()
        self._versions: dict[str, str | None] = {}  # of the objects that have a file here; None if it is from here
        self._uploaded: dict[str, Stamp] = {}
        if not folder:
            atexit.register(self.remove)
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in [path for path in self.folder.rglob("*") if _mark_of(path)]:
            path.unlink()
        _mirrors[self.folder] = self
        console.show_as(self.folder, self.store.url)

    def remove(self) -> None:
        _mirrors.pop(self.folder, None)
        shutil.rmtree(self.folder, ignore_errors=True)

    def download(self, name: str, path: Path) -> None:
        with replacing(path) as scratch:
            self.store.download(name, scratch)
            os.utime(scratch, (_DOWNLOADED, _DOWNLOADED))

    def pull(self, start: str = "") -> None:
        """Brings what others have changed, of the names that begin with `start`. Files written here are left alone."""

        def bring(name: str) -> None:
            path = self.folder / name
            if path.exists() and not _mark_of(path):
                if self._postponed.search(name) and path.stat().st_size == objects[name].size:
                    self._uploaded.setdefault(name, _stamp(path.stat()))  # an earlier process got that far
            elif self._postponed.search(name):
                with replacing(path) as scratch:
                    scratch.write_text(name, "utf-8")
                    os.utime(scratch, (_PLACEHOLDER, _PLACEHOLDER))
            else:
                try:
                    self.download(name, path)
                except FileNotFoundError:
                    return
            self._versions[name] = objects[name].version

        with self._lock:
            objects = {name: each for name, each in self.store.list(start).items() if name}
            for name in self._versions.keys() - objects.keys():
                del self._versions[name]
                if _mark_of(self.folder / name):
                    (self.folder / name).unlink()
            in_parallel(
                bring,
                [name for name, each in objects.items() if self._versions.get(name, "") not in (None, each.version)],
            )

    def _files(self) -> set[str]:
        """Hidden ones are locks, or still being written."""
        found = set()
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            paths = [Path(parent, name) for name in files if not name.startswith(".")]
            found |= {str(path.relative_to(self.folder)) for path in paths if path.is_file()}
        return found

    def _is_changed(self, name: str) -> bool:
        status = (self.folder / name).stat()
        if status.st_mtime in (_PLACEHOLDER, _DOWNLOADED) and name in self._versions:
            return False
        return _stamp(status) != self._uploaded.get(name)

    def changes(self) -> tuple[list[str], list[str]]:
        """The names to upload and those to delete, as of one moment."""
        while True:
            with contextlib.suppress(FileNotFoundError):
                files = self._files()
                changed = list(filter(self._is_changed, files))
                if files == self._files():
                    return changed, [name for name in self._versions.keys() - files if "/." not in f"/{name}"]

    def push(self, order: Callable[[str], Any]) -> None:
        """Uploads in that order, and only then deletes, in the opposite one."""
        with self._lock, contextlib.ExitStack() as held:
            while True:
                changed, gone = self.changes()
                fill(self.folder / name for name in changed)  # a placeholder that was moved
                with contextlib.suppress(FileNotFoundError):
                    # While it is open, a file outlives the run's removing it.
                    files = {name: held.enter_context((self.folder / name).open("rb")) for name in changed}
                    break
            for name in sorted(files, key=order):
                stamp = _stamp(os.fstat(files[name].fileno()))
                with tempfile.NamedTemporaryFile(prefix=".upload-", dir=self.folder) as copy:  # the file may be growing
                    shutil.copyfileobj(files[name], copy, 2**24)
                    copy.flush()
                    self.store.upload(Path(copy.name), name)
                files[name].close()
                self._versions[name], self._uploaded[name] = None, stamp
            for name in sorted(gone, key=order, reverse=True):
                self.store.delete(name)
                del self._versions[name]
                self._uploaded.pop(name, None)
