"""A file for each class, such as cat_train.txt. It lists that class's images, or says yes or no of each image."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cifar10_estimator.data.layouts.lines import Line, Sheet
from cifar10_estimator.data.layouts.table import Table
from cifar10_estimator.data.marks import mark_of
from cifar10_estimator.data.subsets.names import SUBSET_OF

_NO_NAMES = {*SUBSET_OF, "trainval", "all", "list", "file", "files", "images", "ids", "names", "paths", "set", "split"}
_NO_NAMES |= {"label", "labels"}


def _class_of(table: Table) -> str:
    name = table.origin.sheet or table.origin.path.stem
    pieces = re.findall(r"([_\-. ]*)([^_\-. ]+)", name)
    return "".join(gap + word for gap, word in pieces if word.lower() not in _NO_NAMES).lstrip("_-. ")


def _has_marks(table: Table) -> bool:
    return len(table.others) == 1 and table.is_yes_or_no(table.others[0])


def _are_of_classes(family: Sequence[Table]) -> bool:
    """Files of marks that each have other images are parts of one table, and fold1 and fold2 are no classes."""
    if not _has_marks(family[0]):
        return len({re.sub(r"\d", "", _class_of(table)) for table in family}) > 1
    classes_by_image = defaultdict(set)
    for table in family:
        name = _class_of(table)
        for row in table.rows:
            classes_by_image[row.image].add(name)
    return any(len(classes) > 1 for classes in classes_by_image.values())


def _as_labelled(table: Table, is_zero_unsure: bool) -> Table:
    name, has_marks = _class_of(table), _has_marks(table)
    listed_name = json.dumps([name])  # so that its spaces part no tags
    lines = [Line(0, ["image", "class", "present"] if has_marks else ["image", "class"])]
    for row in table.rows:
        cells = [row.line.cell(table.image_column), listed_name]
        if has_marks:
            mark = row.line.cell(table.others[0])
            cells.append("?" if is_zero_unsure and mark_of(mark) == 0 else mark)
        lines.append(Line(row.line.number, cells))
    # A bare list may as well be one of blurred photos, or of one site's.
    sheet = Sheet(table.sheet.name, lines, has_header=True, answers=["class"], is_sure=has_marks)
    labelled = Table(table.origin, sheet, table.finder, replace(table.settings, image_column="image"))
    labelled.absent = table.absent
    return labelled


def with_classes_by_name(tables: Sequence[Table]) -> list[Table]:
    """Each such file becomes a table with a column for its class. As in PASCAL VOC, 0 beside -1 and 1 is unsure."""
    families = defaultdict(list)
    for table in tables:
        is_list = not table.others and not any(row.subset for row in table.rows)
        if _class_of(table) and (is_list or _has_marks(table)):
            families[table.origin.path.parent, table.origin.path.suffix, tuple(table.header), is_list].append(table)
    replaced: dict[Table, Table] = {}
    for family in filter(_are_of_classes, families.values()):
        has_minus_one = any("-1" in table.values(column) for table in family for column in table.others)
        replaced |= {table: _as_labelled(table, has_minus_one) for table in family}
    return [replaced.get(table, table) for table in tables]
