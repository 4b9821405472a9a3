"""Tables that know their images only by the ids that another table gives them."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from cifar10_estimator.data.labels import plain, spelling
from cifar10_estimator.data.layouts.grid import is_bare_number, is_header
from cifar10_estimator.data.layouts.lines import Origin, Sheet, sample_of
from cifar10_estimator.data.layouts.table import ID_HEADERS, Table
from cifar10_estimator.data.subsets.names import words_of

_MOST_KEYS = 3  # of a table's columns
_MOST_TITLES = 10  # lines above a header
_IMAGE_WORDS = {"image", "img", "photo", "file"}


def goes_by_numbers(table: Table) -> bool:
    return all(is_bare_number(row.line.cell(table.image_column)) for row in sample_of(table.rows))


class IdFinder:
    """A Finder, from one column of the tables that have both an id and a file's name for each image."""

    def __init__(self, title: str, columns: Sequence[tuple[Table, int]]) -> None:
        """`title` heads those columns. It is empty if they are headed as ids are, or not at all."""
        self._title = title
        self._by_id: dict[str, list[tuple[str, Origin]]] = defaultdict(list)
        for table, column in columns:
            for row in table.rows:
                self._by_id[spelling(plain(row.line.cell(column)))].append((row.image, table.origin))
        # Things that have ids too, as patients do under `patient_id`. Without its y, category begins its plural.
        titles = [words_of(each) for table, _ in columns for each in table.header]
        self._other_things = {words[0].removesuffix("y") for words in titles if words[1:] == ["id"]} - _IMAGE_WORDS

    def candidates(self, cell: str, subset: str | None = None, home: str = "", row: Collection[str] = ()) -> list[str]:
        found = self._by_id.get(spelling(plain(cell)), [])
        found = [(image, origin) for image, origin in found if origin.subset == subset] or found
        found = [(image, origin) for image, origin in found if origin.home == home] or found
        return list(dict.fromkeys(image for image, _ in found))[:2]

    def key_of(self, origin: Origin, sheet: Sheet) -> str | None:
        """The column in which a sheet has these ids, as --image-column takes it."""
        cells = [cell for line in sheet.lines[:_MOST_TITLES] for cell in line.cells]
        if self._title:
            return next((cell for cell in cells if plain(cell).casefold() == self._title), None)
        keys = [cell for cell in cells if is_header(cell, ID_HEADERS) or cell.lower() in _IMAGE_WORDS]
        if of_images := [cell for cell in keys if _IMAGE_WORDS.intersection(words_of(cell))]:
            return of_images[0]
        if keys:
            names = words_of(origin.sheet or origin.path.stem)
            is_of_other_things = len(names) == 1 and names[0].startswith(tuple(self._other_things))
            return None if is_of_other_things else keys[0]
        first = sheet.lines[0].cell(0) if sheet.lines else ""
        has_no_header = is_bare_number(first) or self.candidates(first)
        return "1" if has_no_header else None


def id_finders(tables: Sequence[Table]) -> list[IdFinder]:
    by_title = defaultdict(list)
    for table in tables:
        if not goes_by_numbers(table):
            for column in table.unique_columns[:_MOST_KEYS]:
                title = "" if column == table.id_column else plain(table.title(column)).casefold()
                by_title[title].append((table, column))
    return [IdFinder(title, columns) for title, columns in by_title.items()]
