"""The ways to read the evidence as labels. One is taken only if nothing contradicts it."""

import functools
import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.data import labels
from cifar10_estimator.data.labels import Cells, spelling
from cifar10_estimator.data.layouts.columns import Part, cells_in
from cifar10_estimator.data.layouts.evidence import FOLDERS, Evidence, level_in
from cifar10_estimator.data.layouts.folders import holds_the_images
from cifar10_estimator.data.layouts.table import FEW_CLASSES, Columns, Table
from cifar10_estimator.data.other_tasks import other_task
from cifar10_estimator.errors import UserError, counted, listed

logger = logging.getLogger(__name__)

_MOST_COLUMNS_TRIED, _MOST_SHOWN = 20, 8
_DATE = re.compile(r"(19|20)\d\d[-_.]?(0\d|1[0-2])([-_.]?[0-3]\d)?(\D.*)?|[0-3]\d[-_.][0-3]\d[-_.](19|20)\d\d")
_KINDS_OF_FILE = {"masks", "labels", "annotations", "segmentations", "thumbnails", "gt", "ground_truth"}


@dataclass(eq=False)
class Reading:
    flag: str  # that chooses it
    cells: dict[str, Cells]  # by image
    subsets: dict[str, str]  # by image; any other is for training
    parts: list[Part] = field(default_factory=list)  # none if it is by folders
    is_likely: bool = False  # its table offers it as the labels
    doubt: str = ""  # what speaks against it
    is_overruled: bool = False  # it is by folders, and a table says otherwise

    @functools.cached_property
    def trained(self) -> list[Cells]:
        return [own for image, own in self.cells.items() if self.subsets.get(image, "train") == "train"]

    @property
    def covered(self) -> int:
        """How many training images it accounts for. A table that offers it may list some as not yet labelled."""
        if not self.is_likely:
            return len(self.trained)
        named = {row.image for part in self.parts for row in part.table.rows}
        return sum(self.subsets.get(image, "train") == "train" for image in named)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """Of the training images, if it has any."""
        return labels.sorted_classes(name for own in self.trained or self.cells.values() for name in own)

    @property
    def is_numbered(self) -> bool:
        return all(map(labels.is_number, self.names))

    def __str__(self) -> str:
        if self.is_numbered and not all(map(str.isdecimal, self.names)):
            what = f"numbers such as {listed(self.names[:2])}"
        else:
            what = f"{counted(len(self.names), 'label')} ({listed([name[:30] for name in self.names], 3)})"
        return f"{self.flag} gives {what}{f', but {self.doubt}' if self.doubt else ''}"

    def shares_names(self, other: "Reading") -> bool:
        return not set(map(spelling, self.names)).isdisjoint(map(spelling, other.names))

    def agrees_with(self, other: "Reading") -> bool:
        """On the images of both: by the same names, or by other names for the same classes."""
        pairs = {(own, other.cells[image]) for image, own in self.cells.items() if image in other.cells}
        pairs = {(tuple(map(spelling, own)), tuple(map(spelling, theirs))) for own, theirs in pairs}
        mine, others = ({pair[side] for pair in pairs} for side in (0, 1))
        is_renamed = not (other.parts and self.shares_names(other)) or (
            other.is_numbered and len(mine) == len(self.names)
        )
        return all(own == theirs for own, theirs in pairs) or (is_renamed and len(mine) == len(others) == len(pairs))


def _doubt_of_folders(reading: Reading, has_rivals: bool) -> str:
    names = reading.names
    if any(map(holds_the_images, names)) or (len(names) == 2 and _KINDS_OF_FILE & set(map(str.lower, names))):
        return "those are kinds of file"
    if all(map(_DATE.fullmatch, names)):
        return "those are dates"
    held_out = len(reading.cells) - len(reading.trained)
    known = set(names)
    if has_rivals and held_out and 2 * sum(name not in known for (name,) in reading.cells.values()) > held_out:
        return "the held-out images have others"
    return ""


def by_folders(evidence: Evidence, subsets: dict[str, str], least: int, with_aside: bool = False) -> list[Reading]:
    """One for each depth. An image that lies less deep is labelled by its innermost folder."""
    paths = evidence.class_folders(subsets, with_aside)
    readings = [
        Reading(f"--labels={FOLDERS}{level}", {image: own[:level][-1:] for image, own in paths.items()}, subsets)
        for level in range(1, max(map(len, paths.values()), default=0) + 1)
    ]
    for reading in readings:
        reading.doubt = _doubt_of_folders(reading, len(readings) > 1)
    has_any = any(len(each.names) >= least and not holds_the_images(each.names[0]) for each in readings)
    return readings if has_any or with_aside else by_folders(evidence, subsets, least, with_aside=True)


def _counterpart(first: Table, columns: Columns, other: Table) -> Columns:
    """The columns of another table of the set that say the same."""
    is_alike = bool(first.header) == bool(other.header)
    if is_alike and (same := other.columns_named(first.flag_value(columns))):
        if other.header or same in other.possible:
            return same
        if other.likely:
            return other.likely[0]
        return same if set(same) <= set(other.others) else ()
    return other.likely[0] if columns in first.likely and len(other.likely) == 1 else ()


def _is_of_other_things(first: Part, other: Part) -> bool:
    """A table that says something else of the same images is a rival and no part, unless its header is the same."""
    if first.table.header and first.titles == other.titles:
        return False
    own, theirs = (part.table.values(part.columns[0]) for part in (first, other))
    if len(first.columns) == len(other.columns) and not own.isdisjoint(theirs):
        return False
    return not {row.image for row in first.table.rows}.isdisjoint(row.image for row in other.table.rows)


def _by_columns(evidence: Evidence, task: str, first: Table, columns: Columns) -> Reading:
    parts = [Part(table, _counterpart(first, columns, table)) for table in evidence.tables if table is not first]
    own = Part(first, columns)
    parts = [own, *(part for part in parts if part.columns and not _is_of_other_things(own, part))]
    flag = shlex.quote(f"--label-column={first.flag_value(columns)}")
    return Reading(flag, cells_in(parts, task), evidence.subsets, parts, columns in first.likely)


def _by_tables(evidence: Evidence, task: str) -> Iterator[Reading]:
    read = set[Part]()
    for table in evidence.tables:
        for columns in table.possible[:_MOST_COLUMNS_TRIED]:
            if Part(table, columns) not in read and (reading := _by_columns(evidence, task, table, columns)).cells:
                read.update(reading.parts)
                yield reading


def _chosen_by_flags(evidence: Evidence, task: str, least: int) -> Reading | None:
    settings = evidence.settings
    if level := max((level_in("--labels", each) for each in settings.labels), default=0):
        if not (readings := by_folders(evidence, evidence.subsets, least)):
            raise UserError(
                f"The images of {evidence.root} are in no folders of classes; drop --labels={FOLDERS}{level}."
            )
        return readings[:level][-1]
    if not settings.label_column:
        return None
    for table in evidence.tables:
        if columns := table.columns_named(settings.label_column):
            reading = _by_columns(evidence, task, table, columns)
            return reading if reading.trained or least == 1 else None  # it may be for the held-out images alone
    if evidence.tables or least > 1:
        fix = f"give it {evidence.tables[0].choices}" if evidence.tables else "drop it, or give --labels a table"
        raise UserError(f"No table of {evidence.root} has --label-column={settings.label_column}; {fix}.")
    return None


def _distinct(readings: Sequence[Reading]) -> list[Reading]:
    """Of those that agree, the one that names the classes best. It is likely if any of them is."""
    kept: list[Reading] = []
    for reading in readings:
        same = next((each for each in kept if not each.doubt and each.agrees_with(reading)), None)
        if not same or not same.cells.keys() & reading.cells.keys():
            kept.append(reading)
            continue
        is_whole = 2 * len(reading.trained) > len(same.trained)
        same.is_likely |= reading.is_likely and is_whole
        says_more = len(reading.trained) > len(same.trained) or not (same.shares_names(reading) or reading.is_numbered)
        if reading.is_likely and is_whole and says_more and (not same.parts or same.is_numbered):
            kept[kept.index(same)] = reading
    return kept


def _weigh(readings: Sequence[Reading], task: str) -> None:
    """Notes against each reading what the others say."""
    most = max((len(each.trained) for each in readings if not each.doubt), default=0)
    for reading in (each for each in readings if not each.doubt):
        # One image of each class is believed of the outermost folders, and of names under a header such as `label`.
        is_believed = reading.is_likely and not reading.is_numbered if reading.parts else reading is readings[0]
        if reading.parts and 2 * reading.covered < most:
            reading.doubt = f"it covers only {len(reading.trained):,} of {most:,} training images"
        elif task == TaskKind.SINGLE_LABEL and len(reading.names) > max(FEW_CLASSES, len(reading.trained) // 2):
            reading.doubt = "" if is_believed else "few images share one"
    for table in (each for each in readings if each.parts and each.is_likely):
        for folders in (each for each in readings if not (each.parts or each.doubt or each.agrees_with(table))):
            folders.doubt, folders.is_overruled = f"{table.parts[0].table.origin} says otherwise", True
            if (
                not table.doubt
                and table.shares_names(folders)
                and (not table.is_numbered or table.names == folders.names)
            ):
                table.doubt = "the folders say otherwise"


def _refusal(evidence: Evidence, readings: Sequence[Reading], may_change_task: bool) -> UserError:
    if not readings:
        fix = f"give --label-column {evidence.tables[0].choices}" if evidence.tables else "give --labels a table"
        return UserError(
            f"No labels tell the images of {evidence.root} apart; put each class in a folder of its own, or {fix}."
        )
    most = max(len(each.trained) for each in readings)
    shown = [each for each in readings if each.is_likely or not each.parts or 2 * len(each.trained) >= most]
    offers = [
        f"{each}{f' (add --task={task})' if may_change_task and (task := other_task(each.names)) else ''}"
        for each in sorted(shown, key=lambda each: bool(each.doubt))[:_MOST_SHOWN]
    ]
    return UserError(
        f"It is not clear what labels the images of {evidence.root}; add the flag of the reading that you mean: "
        f"{'; '.join(offers)}."
    )


def choose(evidence: Evidence, task: str, is_for_training: bool) -> Reading:
    least = 2 if is_for_training else 1  # labels
    if chosen := _chosen_by_flags(evidence, task, least):
        return chosen
    tables = list(_by_tables(evidence, task))
    grouping = f"--labels={evidence.settings.group_column}"
    is_by_tables = any(each.trained for each in tables) and (evidence.settings.labels or task != TaskKind.SINGLE_LABEL)
    folders = [] if is_by_tables else by_folders(evidence, evidence.subsets, least)
    readings = [each for each in folders if len(each.names) >= least and each.flag != grouping] + tables
    readings = readings if task == TaskKind.REGRESSION else _distinct(readings)  # numbers are not names
    _weigh(readings, task)
    # A job's classes decide. But a table that has been added to its own data is not ignored.
    known = set(evidence.known_names)
    if is_for_training:
        fitting = [each for each in readings if known == set(each.names)]
    else:
        fitting = [each for each in readings if known >= set(each.names)]
    if len(fitting) == 1 and not (is_for_training and any(each.is_likely for each in readings)):
        return fitting[0]
    unopposed = [each for each in fitting or readings if not each.doubt]
    taken = [each for each in unopposed if each.is_likely] or unopposed
    if len(taken) != 1 or (taken[0].parts and not taken[0].is_likely):
        raise _refusal(evidence, readings, is_for_training and task == TaskKind.SINGLE_LABEL)
    for other in readings:
        if taken[0].parts and other.is_overruled:
            logger.warning(
                f"the folders ({listed(other.names, 3)}) are not the classes; {other.flag} would make them so."
            )
    return taken[0]


def _held_out_labels(reading: Reading, evidence: Evidence, task: str) -> Iterator[tuple[dict[str, Cells], Part | None]]:
    """Other labels, each with its table's columns if that offers them as its own."""
    if reading.parts:
        if task == TaskKind.SINGLE_LABEL:
            yield from ((other.cells, None) for other in by_folders(evidence, reading.subsets, 1))
        return
    for table in evidence.tables:
        offered = table.columns_named(evidence.settings.label_column)
        if not offered and len(table.likely) == 1:
            offered = table.likely[0]
        if offered:
            yield cells_in([Part(table, offered)], task), Part(table, offered)
        else:
            for columns in table.possible[:_MOST_COLUMNS_TRIED]:
                yield cells_in([Part(table, columns)], task), None


def completed(reading: Reading, evidence: Evidence, task: str) -> Reading:
    """A whole subset may be labelled in another way than the training images are, by the same classes."""
    lacking = set(reading.subsets.values()) - {reading.subsets.get(image, "train") for image in reading.cells}
    if not lacking:
        return reading
    names, added = {spelling(name): name for name in reading.names}, dict[str, Cells]()
    for cells, part in _held_out_labels(reading, evidence, task):
        found = {image: own for image, own in cells.items() if reading.subsets.get(image) in lacking}
        are_ours = all(spelling(each) in names for own in found.values() for each in own)
        if found and part:
            cells_in([part], task, checks=True)
        if part or (are_ours and not reading.is_numbered):
            added = {
                image: tuple(names.get(spelling(each), each) for each in own) for image, own in found.items()
            } | added
    ordered = dict(sorted(added.items(), key=lambda item: (item[1], item[0].split("/"))))
    return Reading(reading.flag, reading.cells | ordered, reading.subsets, reading.parts)
