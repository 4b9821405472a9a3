"""Raw files that training finds in its data folder, and converts by itself."""

from pathlib import Path

from cifar10_estimator.config.choices import DataSetKind
from cifar10_estimator.data.converting.convert import Conversion, convert, is_unconverted, raw_dataset_in
from cifar10_estimator.data.photos.images import files_under, names_under
from cifar10_estimator.data.photos.other_formats import refuse_other_formats
from cifar10_estimator.data.records import record_folder
from cifar10_estimator.data.records.manifest import read_manifest
from cifar10_estimator.data.sources.archives import refuse_archives
from cifar10_estimator.errors import UserError


def _convert_found(data_dir: Path) -> None:
    """Converts the raw files in a folder that has no records, or downloads CIFAR-10 into an empty one."""
    if data_dir.is_file():
        if "cifar" not in data_dir.name.lower():
            refuse_archives([data_dir])
        raise UserError(f"--data-dir={data_dir} is a file; give the folder that holds it.")
    dataset = raw_dataset_in(data_dir)
    if dataset is None and (next(files_under(data_dir), None) or is_unconverted(data_dir)):
        refuse_archives(files_under(data_dir))
        refuse_other_formats(data_dir, list(names_under(data_dir)))
        raise UserError(
            f"{data_dir} holds no whole records, no images and no raw CIFAR or MNIST; run `main.py convert` or "
            "correct --data-dir."
        )
    convert(Conversion(dataset or DataSetKind.CIFAR10, keeps_existing=True), data_dir)


def root_of_records(data_dir: Path) -> Path:
    """The folder that holds the records, once any raw files have been converted."""
    if read_manifest(data_dir):
        return data_dir
    root = record_folder.find_root(data_dir)
    if root and not is_unconverted(root):
        return root
    _convert_found(root or data_dir)
    return root or data_dir
