"""manifest.json: what a folder of records holds."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from cifar10_estimator.config.choices import Resize, TaskKind
from cifar10_estimator.data.contract import SUBSETS, DataSpec
from cifar10_estimator.data.subsets.splits import Draw
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import read_json, write_json

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"
CIFAR10_SHAPE = (32, 32, 3)
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


@dataclass(frozen=True)
class Manifest:
    dataset: str
    spec: DataSpec
    counts: dict[str, int]
    files: dict[str, list[str]]
    unreadable: list[str]
    source: str | None = None  # an absolute path; empty for a download. The first release recorded none
    draw: Draw = Draw.BY_CONTENT

    def write(self, data_dir: Path) -> None:
        fields = asdict(self)
        draw, spec = fields.pop("draw").to_json(), self.spec.to_json()
        del fields["spec"], spec["crop_fraction"]
        write_json(data_dir / FILE_NAME, {"format_version": FORMAT_VERSION, **spec, **fields, **draw})


def read_manifest(data_dir: Path) -> Manifest | None:
    path, fix = data_dir / FILE_NAME, "delete it and convert the data again"
    if not path.exists():
        return None
    stored = read_json(path, fix, FORMAT_VERSION)
    try:
        rows, columns, channels = map(int, stored["shape"])
        spec = DataSpec.from_json(stored | {"crop_fraction": 1.0})
        TaskKind(spec.task), Resize(spec.resize)
        return Manifest(
            dataset=stored["dataset"],
            spec=replace(spec, shape=(rows, columns, channels), class_names=tuple(map(str, spec.class_names))),
            counts={subset: int(stored["counts"][subset]) for subset in SUBSETS},
            files={subset: list(map(str, stored["files"][subset])) for subset in SUBSETS},
            unreadable=stored.get("unreadable", []),
            source=stored.get("source"),
            draw=Draw.from_json(stored),
        )
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is incomplete ({error}); {fix}.") from None
