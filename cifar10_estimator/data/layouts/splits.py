"""Columns that say which subset each row is of."""

import logging
from collections import Counter
from collections.abc import Mapping

from cifar10_estimator.data.contract import SUBSETS
from cifar10_estimator.data.labels import plain
from cifar10_estimator.data.layouts.grid import SPLIT_HEADERS, Grid, is_bare_number, is_header
from cifar10_estimator.data.layouts.lines import Origin
from cifar10_estimator.data.marks import mark_of
from cifar10_estimator.data.subsets.names import subset_named, subsets_in_name, words_of
from cifar10_estimator.errors import UserError

logger = logging.getLogger(__name__)

ByCell = dict[str, str | None]
SPLIT_WORDS = {"split", "splits", "partition", "partitions"}
_FIX = "write train, validation or test"


def _by_yes_or_no(cells: Counter[str], flagged: str, origin: Origin, title: str) -> ByCell:
    """Of a column such as is_valid. Nobody validates on most of the images, so there it says which are sound."""
    marked = sum(count for cell, count in cells.items() if mark_of(cell) == 1)
    if words_of(title) == ["is", "valid"] and origin.subset != "validation" and 2 * marked > cells.total():
        if marked == cells.total():
            return dict.fromkeys(cells)
        raise UserError(
            f"The column {title} of {origin} marks most rows, so it is no split; delete it, with any rows that are not "
            "to be used, or head it is_validation."
        )
    otherwise = "eval" if flagged == "train" else None
    return {cell: flagged if mark_of(cell) == 1 else otherwise for cell in cells}


def _by_number(cells: Counter[str], origin: Origin, title: str) -> ByCell:
    """As CUB numbers two subsets in train_test_split.txt, and as CelebA numbers three."""
    numbers = sorted({plain(cell) for cell in cells})
    commonest = plain(cells.most_common(1)[0][0])
    if numbers == ["0", "1"] and not title and subsets_in_name(origin.path.stem) == {"train", "eval"}:
        subsets = {"1": "train", "0": "eval"}
    elif numbers in (["0", "1", "2"], ["1", "2", "3"]) and commonest == numbers[0]:
        subsets = dict(zip(numbers, SUBSETS))
    else:
        raise UserError(
            f"{origin} splits its images by the numbers {', '.join(numbers)}, and does not say which is which; "
            f"{_FIX} for them, or head the column `fold` if it is no split."
        )
    return {cell: subsets[plain(cell)] for cell in cells}


def _is_named_as_split(grid: Grid, title: str, origin: Origin) -> bool:
    """Without a header, the file's name says what its second column is. That of train_split.txt holds classes."""
    if grid.header:
        return not SPLIT_WORDS.isdisjoint(words_of(title))
    words, subsets = words_of(origin.path.stem), subsets_in_name(origin.path.stem)
    return grid.width == 2 and not SPLIT_WORDS.isdisjoint(words) and ("partition" in words or len(subsets) != 1)


def describe(grid: Grid, origin: Origin, splits: Mapping[int, ByCell]) -> None:
    """`splits` are what `subsets_in` found, by column."""
    for column, title in enumerate(grid.header):
        if is_header(title, SPLIT_HEADERS) and not splits.get(column, True):
            logger.warning(f"the column {title} of {origin} is not taken as a split; for that, {_FIX} in it.")
    for by_cell in splits.values():
        if by_cell and all(map(is_bare_number, by_cell)) and all(by_cell.values()):
            logger.info(f"In {origin}, {', '.join(f'{cell} is {by_cell[cell]}' for cell in sorted(by_cell))}.")


def subsets_in(grid: Grid, column: int, origin: Origin) -> ByCell:
    """What each cell of a column says of the subset. Empty unless that is what the column is for."""
    cells = Counter(line.cell(column) for line in grid.lines)
    title = "".join(grid.header[column : column + 1])
    words = words_of(title)
    flagged = subset_named(" ".join(words[1:])) if words[:1] == ["is"] else None
    if flagged and all(mark_of(cell) is not None for cell in cells):
        return _by_yes_or_no(cells, flagged, origin, title)

    is_numbered = 1 < len(cells) <= len(SUBSETS) and all(map(is_bare_number, cells))
    if is_numbered and _is_named_as_split(grid, title, origin):
        return _by_number(cells, origin, title)

    is_headed = is_header(title, SPLIT_HEADERS)
    if not is_headed and not all(map(subset_named, cells)):
        return {}
    subsets = {cell: subset_named(cell) for cell in cells}
    named = set(subsets.values())
    if not any(named) or not (is_headed or len(named) > 1):
        return {}
    for line in grid.lines:
        if not subsets[line.cell(column)]:
            raise UserError(f"Line {line.number} of {origin} has the split {line.cell(column)!r}; {_FIX}.")
    return subsets
