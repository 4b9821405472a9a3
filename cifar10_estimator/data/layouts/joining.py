"""Tables that know their images only by the ids that another table gives them."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from cifar10_estimator.data.labels import plain, spelling
from cifar10_estimator.data.layouts.grid import is_bare_number
from cifar10_estimator.data.layouts.lines import sample_of
from cifar10_estimator.data.layouts.table import ID_HEADERS, Table
from cifar10_estimator.data.subsets.names import words_of


def goes_by_numbers(table: Table) -> bool:
    return all(is_bare_number(row.line.cell(table.image_column)) for row in sample_of(table.rows))


class IdFinder:
    """A Finder, from the tables that have both an id and a file's name for each image."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._by_id: dict[str, list[tuple[str, Table]]] = defaultdict(list)
        self._other_things: set[str] = set()  # that have ids too, as patients do under `patient_id`
        for table in tables:
            if (column := table.id_column) is None or goes_by_numbers(table):
                continue
            for row in table.rows:
                self._by_id[spelling(plain(row.line.cell(column)))].append((row.image, table))
            titles = map(words_of, table.header)
            self._other_things |= {words[0].removesuffix("y") for words in titles if words[1:] == ["id"]}
        self._other_things -= {"image", "img", "photo", "file"}

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def candidates(self, cell: str, subset: str | None = None, home: str = "", row: Collection[str] = ()) -> list[str]:
        found = self._by_id.get(spelling(plain(cell)), [])
        found = [(image, table) for image, table in found if table.origin.subset == subset] or found
        found = [(image, table) for image, table in found if table.origin.home == home] or found
        return list(dict.fromkeys(image for image, _ in found))[:2]

    def is_key_of(self, table: Table) -> bool:
        """Whether the numbers that it found images by are meant as those images' ids."""
        column, origin = table.image_column, table.origin
        if not table.header:
            return column == 0
        if words_of(table.title(column)) == ["id"]:
            names = words_of(origin.sheet or origin.path.stem)
            return not (len(names) == 1 and names[0].startswith(tuple(self._other_things)))
        return table.has_header(column, ID_HEADERS) or words_of(table.title(column)) in (["image"], ["img"], ["photo"])
