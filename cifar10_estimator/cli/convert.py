"""main.py convert"""

import os
from pathlib import Path

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.buckets.cache import local_copy
from cifar10_estimator.cli.arguments import option, parse
from cifar10_estimator.config.choices import DataSetKind
from cifar10_estimator.config.fields import flag_name
from cifar10_estimator.config.parsing import checked_path, parse_settings
from cifar10_estimator.config.schema import DataSettings
from cifar10_estimator.errors import UserError

_USAGE = """usage: cifar10-estimator convert [--dataset=cifar10] [--source=PATH] [--data-dir=D]

Writes train, validation and eval records with a manifest. CIFAR and MNIST download if there is no source."""
_SPELLINGS = {"cifar_10": "cifar10", "cifar_100": "cifar100", "images": "folder", "image_folder": "folder"}
_OPTIONS = [
    option("dataset", str, "cifar10", "The source's format.", choices=(*DataSetKind, *_SPELLINGS)),
    option("source", str, "", "An archive or a folder.", takes_bucket=True),
    option(
        "image_size",
        int | None,
        None,
        "folder, parquet: the side that images are resized and cropped to.",
        least=8,
        most=1024,
    ),
    option("keep_size", bool, False, "folder, parquet: store each image whole, so that crops can see all of it."),
    option("labels", str, "", "folder: a CSV or TSV file of images and labels. It may be repeated.", repeatable=True),
    option("image_column", str, "", "Of a table or of Parquet files, if it is not clear: its header or its number."),
    option("label_column", str, "", "The same for the labels."),
    option("shard_mb", float, 128, "Image megabytes in one file.", above=0),
]
_ONLY_FOR = {"labels": [DataSetKind.FOLDER]} | dict.fromkeys(
    ("image_size", "keep_size", "image_column", "label_column"), [DataSetKind.FOLDER, DataSetKind.PARQUET]
)


def run(words: list[str]) -> None:
    parsed = parse(words, _USAGE, _OPTIONS, ["data_dir", "bucket_cache_gb"])
    options, settings = parsed.options, DataSettings(**parse_settings(parsed.settings))
    dataset, given = _SPELLINGS.get(options["dataset"], options["dataset"]), checked_path("--source", options["source"])
    source = Path(given).expanduser() if given and not is_bucket(given) else None
    if source and not source.exists():
        raise UserError(f"--source={source} does not exist; give an archive or a folder.")
    for name, kinds in _ONLY_FOR.items():
        if options[name] and dataset not in kinds:
            raise UserError(f"--dataset={dataset} takes no {flag_name(name)}; drop it, or give --dataset={kinds[0]}.")
    if options["keep_size"] and options["image_size"]:
        raise UserError("--keep-size contradicts --image-size; drop one of them.")
    tables = [Path(each).expanduser() for each in options["labels"]]
    for table in (table for table in tables if not table.is_file()):
        raise UserError(f"--labels={table} does not exist; give a CSV or TSV file.")
    from cifar10_estimator.data.sources.convert import convert
    from cifar10_estimator.data.sources.source import ReadOptions

    reading = ReadOptions(
        options["image_size"], tables, options["image_column"], options["label_column"], options["keep_size"]
    )
    if is_bucket(given):
        source = local_copy(given, settings.bucket_cache_gb)
    convert(dataset, source, os.path.expanduser(settings.data_dir), reading, options["shard_mb"])
