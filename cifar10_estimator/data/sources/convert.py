"""Raw data to sharded records and a manifest, written whole or not at all."""

import logging
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cifar10_estimator import console
from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.mirror import Mirror
from cifar10_estimator.compat import plain_file_errors, tf
from cifar10_estimator.config.choices import AUTO, DataSetKind
from cifar10_estimator.data import labels
from cifar10_estimator.data.contract import SUBSETS
from cifar10_estimator.data.photos.images import UnreadableImage, files_under, none_readable
from cifar10_estimator.data.records import record_folder, tfrecord
from cifar10_estimator.data.records.manifest import FILE_NAME, Manifest, read_manifest
from cifar10_estimator.data.sources import cifar, download, folder, idx, parquet, replacing, shapes
from cifar10_estimator.data.sources.source import ARCHIVES, RawSubset, ReadOptions, Source, refuse_archives
from cifar10_estimator.data.subsets import copies, splits
from cifar10_estimator.data.subsets.splits import Draw
from cifar10_estimator.errors import UserError, listed
from cifar10_estimator.files import flush_to_disk, locked, plain_path

logger = logging.getLogger(__name__)

SHARD_MB = 128
_STAGING, _LOCK = ".converting-staged", ".converting-lock"
_UNFINISHED = ".converting"  # it is there while records are moved into place
_CHUNK = 256
_USUAL_FILE_BYTES = 2**17

Part = tuple[RawSubset, np.ndarray]  # the examples at these positions


def _partition(source: Source, draw: Draw, earlier: copies.Listing | None) -> dict[str, Part]:
    """An image stays in the subset that it has in the `earlier` records."""
    parts = {subset: (raw, np.arange(len(raw.labels))) for subset, raw in source.subsets.items()}
    for subset, (raw, _) in parts.items():
        classes = labels.strata(raw.labels)
        for position in np.flatnonzero((classes < 0) | (classes >= len(source.spec.class_names)))[:1]:
            raise UserError(
                f"Example {position} of the {subset} data has label {raw.labels[position]}, outside the range "
                f"0 to {len(source.spec.class_names) - 1}; check --dataset, or get the files again."
            )
    pool, wanted = source.subsets["train"], [subset for subset in splits.HELD_OUT if subset not in parts]
    division = splits.divide(pool.labels, pool.digests, wanted, Draw.BY_CONTENT if earlier else draw, pool.groups)
    if earlier and pool.groups is None and pool.ids and pool.digests is not None:
        by_id, by_digest = (dict(zip(keys.tolist(), earlier.subsets)) for keys in (earlier.ids, earlier.digests))
        known = np.array(
            [by_id.get(name) or by_digest.get(key, "") for name, key in zip(pool.ids, pool.digests.tolist())]
        )
        subsets = np.where(np.isin(known, ["train", *wanted]), known, division.subsets)
        if np.isin(["train", *wanted], subsets).all():
            division = splits.Division(subsets, division.moved[known[division.moved] == ""])
    division.announce(pool.ids or ())
    return parts | {subset: (pool, np.flatnonzero(division.subsets == subset)) for subset in ("train", *wanted)}


def _warn_of_copies(source: Source, unreadable: Sequence[str]) -> None:
    given = {name: source.subsets[name] for name in SUBSETS if name in source.subsets}
    columns = {
        name: (raw.ids, raw.labels, raw.digests) for name, raw in given.items() if raw.ids and raw.digests is not None
    }
    if columns:
        listing = copies.Listing.of(columns, source.spec.class_names)
        is_read = ~np.isin(listing.ids, [each.partition(": ")[0] for each in unreadable])
        copies.warn_of_copies(copies.Listing(*(column[is_read] for column in listing)))
    copies.warn_of_shared_groups({name: raw.groups for name, raw in given.items()})


def _with_ids(part: Part) -> Part:
    """An example whose place in the source is not its position in the records gets that place as its id."""
    raw, positions = part
    if raw.ids or (not raw.first_place and len(positions) == len(raw.labels)):
        return part
    return replace(raw, ids=[str(raw.first_place + place) for place in range(len(raw.labels))]), positions


def places_in_source(manifest: Manifest) -> dict[str, np.ndarray]:
    """The same ids, by subset, for the first release's records, which have none. Its hold-outs are drawn again."""
    counts = manifest.counts
    if manifest.source is not None or manifest.dataset in (DataSetKind.FOLDER, DataSetKind.SHAPES):
        return {}
    if manifest.dataset == DataSetKind.CIFAR10:
        return {"validation": counts["train"] + np.arange(counts["validation"])}
    for held_out in (("eval", "validation"), ("validation",), ("eval",)):
        places = {"train": np.arange(counts["train"] + sum(counts[subset] for subset in held_out))}
        with suppress(UserError):
            for subset in held_out:
                kept, held = splits.hold_out(places["train"], stratified=False)
                places |= {"train": places["train"][kept], subset: places["train"][held]}
            if all(len(own) == counts[subset] for subset, own in places.items()):
                return places
    return {}


def _write_shard(path: Path, part: Part, each: Callable[..., Iterable[bytes | str]], unreadable: list[str]) -> int:
    """`each` is `map`, or a pool's."""
    (raw, positions), digests = part, part[0].digests

    def serialized(position: int) -> bytes | str:
        name, digest = raw.ids[position] if raw.ids else None, None if digests is None else int(digests[position])
        try:
            group = None if raw.groups is None else int(raw.groups[position])
            return tfrecord.serialize(raw.image(position), raw.labels[position], name, digest, group)
        except UnreadableImage as error:
            return f"{name}: {error}"

    written, status = 0, console.StatusLine(quiet_at_first=True)
    with plain_file_errors(path.parents[1]), tf.io.TFRecordWriter(str(plain_path(path.parent) / path.name)) as writer:
        for start in range(0, len(positions), _CHUNK):
            chunk = positions[start : start + _CHUNK]
            for record in each(serialized, chunk):
                if isinstance(record, str):
                    logger.warning(f"cannot read {record}")
                    unreadable.append(record)
                else:
                    writer.write(record)
                    written += 1
            status.show(f"Writing {path.name}: {start + len(chunk):,} of {len(positions):,}")
    flush_to_disk(path)
    logger.info(f"Wrote {written:,} examples to {path.name}.")
    return written


def _write_all(
    manifest: Manifest, source: Source, staging: Path, shard_mb: float, earlier: copies.Listing | None
) -> None:
    """Fills in the manifest's files, counts and unreadable images."""
    parts = _partition(source, manifest.draw, earlier)
    splits.name_lacking_classes({name: raw.labels[own] for name, (raw, own) in parts.items()}, source.spec.class_names)
    per_shard = max(1, int(shard_mb * 2**20) // (math.prod(source.spec.shape) or _USUAL_FILE_BYTES))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        each = pool.map if manifest.dataset in replacing.OF_IMAGE_FILES else map  # threads pay only for decoding
        for subset in SUBSETS:
            raw, positions = _with_ids(parts[subset])
            shards = np.array_split(positions, math.ceil(len(positions) / per_shard))
            counts = {}
            for number, shard in enumerate(shards):
                name = subset + (f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else "") + ".tfrecords"
                counts[name] = _write_shard(staging / name, (raw, shard), each, manifest.unreadable)
            manifest.files[subset] = [name for name, count in counts.items() if count]
            manifest.counts[subset] = sum(counts.values())
            if not manifest.counts[subset]:
                raise none_readable(subset, manifest.unreadable[-1].rpartition(": ")[2])
    _warn_of_copies(source, manifest.unreadable)


# By --dataset: (source, options) → what the source holds. Drawn shapes need no source.
_READERS: dict[str, Callable[[Path, ReadOptions], Source]] = {
    DataSetKind.CIFAR10: lambda source, _: cifar.read_cifar10(source),
    DataSetKind.CIFAR100: lambda source, _: cifar.read_cifar100(source),
    DataSetKind.MNIST: lambda source, _: idx.read_idx(source),
    DataSetKind.IDX: lambda source, _: idx.read_idx(source),
    DataSetKind.FOLDER: folder.read_folder,
    DataSetKind.PARQUET: parquet.read_parquet,
    DataSetKind.SHAPES: lambda *_: shapes.draw_shapes(),
}


def _read(dataset: str, source: Path | None, data_dir: Path, options: ReadOptions) -> Source:
    if source is None and dataset != DataSetKind.SHAPES:
        if dataset not in download.FILES:
            raise UserError(f"--dataset={dataset} has nothing to download; give --source.")
        if raw_dataset_in(data_dir) != dataset:
            for url, md5 in download.FILES[dataset].items():
                download.download(url, md5, data_dir)
    raw = _READERS[dataset](source or data_dir, options)
    if options.settings.task == AUTO and (advice := labels.advice_on(raw.spec.class_names)):
        logger.warning(f"{advice}, or --task=single_label if they are classes.")
    return raw


def _publish(manifest: Manifest, staging: Path, previous: Manifest | None) -> None:
    data_dir, names = staging.parent, {name for shards in manifest.files.values() for name in shards}
    (data_dir / _UNFINISHED).mkdir(exist_ok=True)
    (data_dir / FILE_NAME).unlink(missing_ok=True)
    for name in names:
        (staging / name).replace(data_dir / name)
    (staging / FILE_NAME).replace(data_dir / FILE_NAME)
    shutil.rmtree(data_dir / _UNFINISHED)
    for shards in previous.files.values() if previous else ():
        for stale in set(shards) - names:
            (data_dir / Path(stale).name).unlink(missing_ok=True)


def _convert(
    dataset: str, source: Path | None, data_dir: Path, options: ReadOptions, shard_mb: float, keep_existing: bool
) -> Manifest | None:
    data_dir.mkdir(parents=True, exist_ok=True)
    staging, origin = data_dir / _STAGING, console.shown(source.resolve()) if source else ""
    with locked(data_dir / _LOCK):  # the tasks of a cluster may all find the folder unconverted
        previous = read_manifest(data_dir)
        if previous and keep_existing:
            return None
        unlisted = [] if previous or is_unconverted(data_dir) else record_folder.records_in(data_dir)
        replacing.check_before(data_dir, previous, unlisted, dataset, origin)
        raw = _read(dataset, source, data_dir, options)
        # Published arrays never grow, and jobs on them must resume after a new download.
        draw = Draw.BY_CONTENT if dataset in replacing.OF_IMAGE_FILES else Draw.STRATIFIED
        manifest = Manifest(dataset, raw.spec, {}, {}, [], origin, previous.draw if previous else draw)
        staging.mkdir(exist_ok=True)
        try:
            _write_all(manifest, raw, staging, shard_mb, replacing.drawn_by_position(data_dir, previous))
            manifest.write(staging)
            replacing.check_after(staging, manifest, previous, unlisted)
            _publish(manifest, staging, previous)
        finally:
            shutil.rmtree(staging)
    return manifest


def _upload(mirror: Mirror) -> None:
    """As `_publish` does on a disk, it leaves a mark for as long as the records are only part of a set."""
    mark = f"{_UNFINISHED}/upload"
    mirror.store.write(mark, "The upload of these records has not finished.\n")
    mirror.store.delete(FILE_NAME)
    mirror.push(order=lambda name: (name == FILE_NAME, name))
    mirror.store.delete(mark)


def convert(
    dataset: str,
    source: Path | None,
    data_dir: Path | str,
    options: ReadOptions,
    shard_mb: float = SHARD_MB,
    keep_existing: bool = False,
) -> None:
    """`data_dir` may be a bucket path."""
    if mirror := Mirror(str(data_dir)) if is_bucket(data_dir) else None:
        mirror.pull()  # what is there decides whether it may be replaced
    if not (
        manifest := _convert(
            dataset, source, mirror.folder if mirror else Path(data_dir), options, shard_mb, keep_existing
        )
    ):
        return
    if mirror:
        _upload(mirror)
    counts = ", ".join(f"{count:,} {subset}" for subset, count in manifest.counts.items())
    skipped = f"; {len(manifest.unreadable):,} unreadable, listed in {FILE_NAME}" if manifest.unreadable else ""
    names, task = manifest.spec.class_names, manifest.spec.task
    logger.info(f"{data_dir} holds {counts} examples of {labels.counted(task, names)} ({listed(names)}){skipped}.")


def is_unconverted(data_dir: Path) -> bool:
    """Whether a conversion was cut off here, so that any records are only part of a set."""
    return (data_dir / _UNFINISHED).exists() and not (data_dir / FILE_NAME).exists()


def raw_dataset_in(data_dir: Path) -> str | None:
    paths = list(files_under(data_dir))
    if any(idx.IDX_FILE.fullmatch(path.name) for path in paths):
        return DataSetKind.MNIST
    if any(cifar.CIFAR10_FILE.fullmatch(path.name) for path in paths):
        return DataSetKind.CIFAR10
    if any("cifar-100" in str(path.relative_to(data_dir)) for path in paths):
        return DataSetKind.CIFAR100
    return DataSetKind.CIFAR10 if any(path.name.lower().endswith(ARCHIVES) for path in paths) else None


def _convert_found(data_dir: Path) -> None:
    """Converts the raw files in a folder that has no records, or downloads CIFAR-10 into an empty one."""
    if data_dir.is_file():
        refuse_archives([data_dir] * ("cifar" not in data_dir.name.lower()))
        raise UserError(f"--data-dir={data_dir} is a file; give the folder that holds it.")
    dataset = raw_dataset_in(data_dir)
    if dataset is None and (next(files_under(data_dir), None) or is_unconverted(data_dir)):
        refuse_archives(files_under(data_dir))
        raise UserError(
            f"{data_dir} holds no whole records, no images and no raw CIFAR or MNIST; run `main.py convert` or "
            "correct --data-dir."
        )
    convert(dataset or DataSetKind.CIFAR10, None, data_dir, ReadOptions(), keep_existing=True)


def root_of_records(data_dir: Path) -> Path:
    """The folder that holds the records, once any raw files have been converted."""
    root = record_folder.find_root(data_dir)
    if root and not is_unconverted(root):
        return root
    _convert_found(root or data_dir)
    return root or data_dir
