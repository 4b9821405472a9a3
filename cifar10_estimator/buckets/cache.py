"""Local copies of the data in buckets, within a bound. The copy that was used longest ago goes first."""

import contextlib
import hashlib
import logging
import shutil
from pathlib import Path

from cifar10_estimator import console
from cifar10_estimator.buckets.store import Store, Stored, in_parallel
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import cache_dir, locked, replacing

logger = logging.getLogger(__name__)

_in_use = contextlib.ExitStack()  # a shared lock on each copy that this process reads
_GB = 10**9


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _make_room(own: Path, url: str, size: int, limit_gb: float) -> None:
    others = sorted(set(own.parent.glob("*/")) - {own}, key=lambda copy: copy.stat().st_mtime)
    sizes = {copy: _bytes_in(copy) for copy in others if copy.is_dir()}
    for copy in list(sizes):
        if size + sum(sizes.values()) > limit_gb * _GB:
            with contextlib.suppress(BlockingIOError), locked(copy / "in-use", wait=False):
                shutil.rmtree(copy)
                del sizes[copy]
    if size + sum(sizes.values()) > limit_gb * _GB:
        raise UserError(
            f"{url} holds {size / _GB:.3g} GB, and running jobs use {sum(sizes.values()) / _GB:.3g} GB of the cache's "
            f"{limit_gb:g}; raise --bucket-cache-gb, or wait for them."
        )


def _download(store: Store, missing: dict[str, Stored], target: Path) -> None:
    total = sum(each.size for each in missing.values())

    def download(name: str) -> None:
        with replacing(target / name) as scratch:
            store.download(name, scratch)
            # An object that is stored compressed may arrive unpacked, so another size alone proves nothing.
            if scratch.stat().st_size != missing[name].size and store.list(name).get(name) != missing[name]:
                raise UserError(f"{store.url_of(name)} changed while it was downloaded; run the command again.")
        progress.update(missing[name].size)

    logger.info(f"Downloading {total / 1e6:,.1f} MB from {store.url} into the cache, {cache_dir()}.")
    with console.ProgressBar("Downloading", total, "B", unit_scale=True) as progress:
        in_parallel(download, missing)


def local_copy(url: str, limit_gb: float) -> Path:
    """Of a folder or one file. A copy is of one state of the bucket, so it never changes under its readers."""
    store = Store(url)
    objects = store.list()
    if not objects:
        raise UserError(f"There is nothing at {store.url}; correct the path, or put the data there.")
    size = sum(each.size for each in objects.values())
    if size > limit_gb * _GB:
        raise UserError(
            f"{store.url} holds {size / _GB:.3g} GB, and the cache is bound to {limit_gb:g}; raise --bucket-cache-gb, "
            "or mount the bucket."
        )
    copy = (
        cache_dir()
        / "bucket-data"
        / hashlib.sha256(ascii([store.url, sorted(objects.items())]).encode()).hexdigest()[:32]
    )
    target = copy / "files" / store.url.rpartition("/")[2].strip(".")
    copy.parent.mkdir(parents=True, exist_ok=True)
    with locked(copy.parent / "lock"):  # the tasks on one machine download once
        if missing := {name: each for name, each in objects.items() if not (target / name).is_file()}:
            _make_room(copy, store.url, size, limit_gb)
        copy.mkdir(exist_ok=True)
        copy.touch()
        _in_use.enter_context(locked(copy / "in-use", shared=True))
        if missing:
            for unfinished in list(copy.rglob(".partial-*")):
                unfinished.unlink()
            _download(store, missing, target)
    console.show_as(target, store.url)
    return target
