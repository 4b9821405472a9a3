"""main.py convert"""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.cache import local_copy
from cifar10_estimator.cli.arguments import parse
from cifar10_estimator.config.choices import OF_IMAGE_FILES, DataSetKind
from cifar10_estimator.config.fields import flag_name, option
from cifar10_estimator.config.parsing import checked_path, parse_settings
from cifar10_estimator.config.schema import DataSettings, LabelSettings
from cifar10_estimator.errors import UserError

_USAGE = """usage: cifar10-estimator convert [--dataset=cifar10] [--source=PATH] [--data-dir=D]

Writes train, validation and eval records with a manifest. CIFAR and MNIST download if there is no source."""
_SPELLINGS = {"cifar_10": "cifar10", "cifar_100": "cifar100", "images": "folder", "image_folder": "folder"}
_OPTIONS = [
    option("dataset", str, "cifar10", "The source's format.", choices=(*DataSetKind, *_SPELLINGS)),
    option("source", str, "", "An archive or a folder.", takes_bucket=True),
    option("image_size", int | None, None, "folder, parquet: the side that images are resized to.", least=8, most=1024),
    option("keep_size", bool, False, "folder, parquet: store small images as files too, as photos are."),
    option("shard_mb", float, 128, "Image megabytes in one file.", above=0),
]
_SETTINGS = [*(field.name for field in dataclasses.fields(LabelSettings)), "resize", "pixel_range"]
_ONLY_FOR: dict[str, Sequence[str]] = dict.fromkeys((*_SETTINGS, "image_size", "keep_size"), OF_IMAGE_FILES)
_ONLY_FOR["labels"] = _ONLY_FOR["files"] = [DataSetKind.FOLDER]


def run(words: list[str]) -> None:
    parsed = parse(words, _USAGE, _OPTIONS, [*_SETTINGS, "data_dir", "bucket_cache_gb"])
    options = parsed.options
    settings = DataSettings(**parse_settings(parsed.settings), image_size=options["image_size"])
    dataset = _SPELLINGS.get(options["dataset"], options["dataset"])
    given = checked_path("--source", options["source"])
    source = Path(given).expanduser() if given and not is_bucket(given) else None
    if source and not source.exists():
        raise UserError(f"--source={source} does not exist; give an archive or a folder.")
    for name, kinds in _ONLY_FOR.items():
        if (options | parsed.settings).get(name) and dataset not in kinds:
            raise UserError(f"--dataset={dataset} takes no {flag_name(name)}; drop it, or give --dataset={kinds[0]}.")
    for name in ("image_size", "resize"):
        if options["keep_size"] and (options | parsed.settings).get(name):
            raise UserError(f"--keep-size contradicts {flag_name(name)}; drop one of them.")
    from cifar10_estimator.data.converting.convert import Conversion, convert

    if is_bucket(given):
        source = local_copy(given, settings.bucket_cache_gb)
    conversion = Conversion(dataset, source, settings, options["keep_size"], options["shard_mb"])
    convert(conversion, os.path.expanduser(settings.data_dir))
