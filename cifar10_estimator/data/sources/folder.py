"""Image files, labelled by their folders or by tables."""

import logging
from collections import defaultdict
from pathlib import Path

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.data.layouts import readings
from cifar10_estimator.data.layouts.columns import cells_in
from cifar10_estimator.data.layouts.evidence import Evidence, subsets_in_name
from cifar10_estimator.data.layouts.readings import Reading
from cifar10_estimator.data.sources.image_files import Entry, Found, labelled, with_pixels
from cifar10_estimator.data.sources.source import ReadOptions, Source, refuse_archives
from cifar10_estimator.errors import UserError, listed

logger = logging.getLogger(__name__)


def _name_the_unused(evidence: Evidence, reading: Reading) -> None:
    if unused := [image for image in evidence.images if image not in reading.cells]:
        logger.warning(
            f"passing over {len(unused):,} images that have no label or no subset, such as {evidence.root / unused[0]}."
        )
    if evidence.precedent.is_released:
        return
    read = {table.origin.path.absolute() for table in evidence.tables}
    others = [name for name in evidence.others if (evidence.root / name).absolute() not in read]
    made = {"train", *reading.subsets.values()}
    if splits := [name for name in others if subsets_in_name(Path(name).stem) - made]:
        logger.warning(
            f"the split in {listed(splits, 3)} is not used; if you need it, unpack it, or list the images' paths in "
            "train.txt, val.txt and test.txt."
        )
    if others:
        logger.info(f"Files that are not images: {listed(others, 3)}.")


def find_labels(source: Path, options: ReadOptions) -> Found:
    """It opens no image."""
    evidence, task = Evidence(source, options.settings, options.precedent), options.task
    if not evidence.images:
        refuse_archives([source, *(source / name for name in evidence.others)])
        raise UserError(f"{source} holds no image files; give a folder with a folder of images for each class.")
    reading = readings.completed(readings.choose(evidence, task, options.is_for_training), evidence, task)
    cells_in(reading.parts, task, checks=True)
    _name_the_unused(evidence, reading)
    groups, entries = evidence.groups(options.is_for_training), defaultdict(list)
    for image, cells in reading.cells.items():
        entries[reading.subsets.get(image, "train")].append(Entry(image, cells, groups.get(image, "")))
    columns = [part.table.title(n) for part in reading.parts[:1] for n in part.columns]
    names = (columns or ["value"]) if task == TaskKind.REGRESSION else ()
    return labelled(source, entries, options, lambda image: (source / image).read_bytes(), names)


def read_folder(source: Path, options: ReadOptions) -> Source:
    return with_pixels(find_labels(source, options), options)
