"""manifest.json: what a folder of records holds."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from cifar10_estimator import migrations
from cifar10_estimator.config.choices import Resize, TaskKind
from cifar10_estimator.data.contract import SUBSETS, DataSpec
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import write_json

FILE_NAME = "manifest.json"
CIFAR10_SHAPE = (32, 32, 3)
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
AS_THEY_ARE = 0, 0, 0  # the shape of records that hold whole files


@dataclass(frozen=True)
class Manifest:
    dataset: str
    spec: DataSpec
    counts: dict[str, int]
    files: dict[str, list[str]]
    unreadable: list[str]
    source: str | None  # an absolute path, empty for a download, and None if it is not known
    ids: dict[str, list[int]] = field(default_factory=dict)  # by subset, for records that carry none
    drawn: tuple[str, ...] = ()  # as in Index
    groups_found_by: tuple[str, ...] = ()

    @property
    def file_names(self) -> set[str]:
        return {name for names in self.files.values() for name in names}

    def write(self, data_dir: Path) -> None:
        fields = asdict(self)
        spec = fields.pop("spec")
        write_json(data_dir / FILE_NAME, {"format_version": migrations.VERSION, **spec, **fields})


def read_manifest(data_dir: Path) -> Manifest | None:
    path, fix = data_dir / FILE_NAME, "delete it and convert the data again"
    if not path.exists():
        return None
    try:
        stored = migrations.read(path, migrations.MANIFEST, fix)
        rows, columns, channels = map(int, stored["shape"])
        spec = replace(
            DataSpec.from_json(stored),
            shape=(rows, columns, channels),
            class_names=tuple(map(str, stored["class_names"])),
            task=TaskKind(stored["task"]).value,
            resize=Resize(stored["resize"]).value,
        )
        counts = {subset: int(stored["counts"][subset]) for subset in SUBSETS}
        files = {subset: list(map(str, stored["files"][subset])) for subset in SUBSETS}
        drawn, found_by = (tuple(map(str, stored[name])) for name in ("drawn", "groups_found_by"))
        unreadable, source, ids = stored["unreadable"], stored["source"], stored["ids"]
        return Manifest(stored["dataset"], spec, counts, files, unreadable, source, ids, drawn, found_by)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is incomplete ({error}); {fix}.") from None
