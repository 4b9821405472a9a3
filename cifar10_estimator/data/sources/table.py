"""A CSV or TSV file that gives images their labels, as a spreadsheet or a competition saves it."""

import csv
import io
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cifar10_estimator.data.photos.images import EXTENSIONS
from cifar10_estimator.data.sources.source import ReadOptions
from cifar10_estimator.data.subsets.splits import subset_named, words_of
from cifar10_estimator.errors import UserError, listed
from cifar10_estimator.files import read_text

logger = logging.getLogger(__name__)

MOST_BYTES = 2**28
MOST_COLUMNS = 1000
_SAMPLED_ROWS = 500
# Headers, in lower case and without spaces or underscores.
_IMAGE_HEADERS = re.compile(r"(image|img|photo|file)?(id|name|file|filename|path|filepath)?s?")
_LABEL_HEADERS = re.compile(r"(label|class|category|target|breed|species)(e?s|name|id)?")
_SPLIT_HEADERS = re.compile(r"split|subset|set|dataset|partition|usage")
_NO_LABEL = ("", "na", "n/a", "#n/a", "nan", "null", "?")


class Row(NamedTuple):
    image: Path
    label: str
    subset: str | None  # by a split column
    place: str  # for messages


class _Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def _clean(text: str) -> str:
    """Spreadsheets pad cells, and write whole numbers as 3.0. macOS stores accents decomposed."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFC", text).strip())


class ImageFinder:
    """Finds an image by its path, its file's name, or that name without its extension."""

    def __init__(self, images: Iterable[Path], roots: dict[str, Path]) -> None:
        """`roots` are the subsets' folders, which decide between images of one name."""
        self._roots = roots
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self._by_stem[self._key(image.stem)].append(image)

    @staticmethod
    def _key(stem: str) -> str:
        stem = _clean(stem).casefold()
        return stem.lstrip("0") or "0" if stem.isdecimal() else stem  # spreadsheets drop leading zeros

    def candidates(self, cell: str, subset: str | None = None) -> list[Path]:
        *folders, name = cell.replace("\\", "/").split("/")
        stem, dot, extension = name.rpartition(".")
        stem = stem if dot + extension.lower() in EXTENSIONS else name
        found, folders = self._by_stem.get(self._key(stem), []), [each for each in folders if each not in ("", ".")]
        for depth, folder in enumerate(reversed(folders)):
            inside = [
                p
                for p in found
                if depth < len(p.parents) and _clean(p.parents[depth].name).casefold() == folder.casefold()
            ]
            found = inside if inside or not depth else found  # the outer folders may be another machine's
        root = self._roots.get(subset or "train")
        for fits in (lambda p: root in p.parents, lambda p: _clean(p.stem) == stem, lambda p: _clean(p.name) == name):
            found = list(filter(fits, found)) or found if len(found) > 1 else found
        return found


class Table:
    """Its separator and its column of images are those under which it names the most images."""

    def __init__(self, path: Path, finder: ImageFinder, options: ReadOptions) -> None:
        if path.stat().st_size > MOST_BYTES:
            raise UserError(
                f"{path} is larger than {MOST_BYTES // 2**20} MiB; keep only the columns of image and label."
            )
        self.path, self._finder, self._options = path, finder, options
        text, self._lines, self._named = read_text(path), list[_Line](), list[int]()
        best = (0, 0)
        for separator in "\t,; ":
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            try:
                lines = [_Line(reader.line_num, list(map(_clean, cells))) for cells in reader]
            except csv.Error:  # a cell too long to be one
                continue
            lines = [line for line in lines if any(line.cells)]
            sample = lines[:: len(lines) // _SAMPLED_ROWS + 1]
            width = min(MOST_COLUMNS, max((len(line.cells) for line in sample), default=0))
            named = [len({tuple(finder.candidates(line.cell(n))) for line in sample} - {()}) for n in range(width)]
            # A whole line that ends in a path names its image too, so the rows must also fall into columns.
            widths = Counter(len(line.cells) for line in sample if len(line.cells) > 1)
            score = max(named, default=0), max(widths.values(), default=0)
            if score[0] and score > best:
                best, self._lines, self._named = score, lines, named

    @property
    def names_images(self) -> bool:
        return bool(self._named)

    def _split_off_header(self) -> tuple[list[str], list[_Line]]:
        """Titles may stand above the header, and there may be no header."""
        column = self._named.index(max(self._named))
        first = next(n for n, line in enumerate(self._lines) if self._finder.candidates(line.cell(column)))
        for number, line in enumerate(self._lines[:first]):
            if line.cell(column) or number == first - 1:
                is_wide = sum(map(bool, line.cells)) >= min(2, sum(map(bool, self._lines[first].cells)))
                if is_wide and not re.search(r"\.\w{3,4}$|^\d+$", line.cell(column)) and "=" not in line.cells[0]:
                    usual = (
                        n for n in range(number, first) if _LABEL_HEADERS.search(" ".join(self._lines[n].cells).lower())
                    )
                    number = next(usual, number)
                    return self._lines[number].cells, self._lines[number + 1 :]
        return [], self._lines[first:]

    def _given(self, header: Sequence[str], name: str) -> int | None:
        folded = [cell.casefold() for cell in header]
        if name.casefold() in folded:
            return folded.index(name.casefold())
        return int(name) - 1 if name.isdecimal() and 0 < int(name) <= len(self._named) else None

    def _unclear(self, header: Sequence[str], what: str, flag: str) -> UserError:
        columns = f"one of {listed([cell for cell in header if cell], 12)}" if header else "its number, counted from 1"
        return UserError(f"It is not clear which column of {self.path} holds the {what}; give {flag} {columns}.")

    def _image_column(self, header: list[str], lines: list[_Line]) -> int:
        if self._options.image_column:
            columns = [column for column in [self._given(header, self._options.image_column)] if column is not None]
        else:
            # A column of row numbers names images too, if the files are numbered.
            columns = [n for n, count in enumerate(self._named) if 2 * count > max(self._named)]
            columns = [n for n in columns if not header or any(header[n : n + 1])] or columns
            columns = [n for n in columns if n in _matching(header, _IMAGE_HEADERS)] or columns
            columns = [n for n in columns if not all(line.cell(n).isdecimal() for line in lines)] or columns
            found = {
                tuple(tuple(self._finder.candidates(line.cell(n))) for line in lines[:_SAMPLED_ROWS]) for n in columns
            }
            columns = columns[:1] if len(found) == 1 else columns
        if len(columns) != 1:
            raise self._unclear(header, "images", "--image-column")
        return columns[0]

    def _label_column(
        self, header: list[str], lines: list[_Line], taken: set[int | None], known: str, may_lack: bool
    ) -> int | None:
        if name := self._options.label_column or known:
            column = self._given(header, name)
            if column is not None or self._options.label_column:
                return column
        if self.path.name.endswith("_annotations.txt") and not header:  # Tiny ImageNet's, with a box after the label
            return 1
        others = [n for n in range(len(self._named)) if n not in taken and any(line.cell(n) for line in lines)]
        others = [n for n in others if not header or any(header[n : n + 1])]
        usual = [n for n in others if n in _matching(header, _LABEL_HEADERS)]
        if len(usual) == 1:
            return usual[0]
        repeats = len(others) == 1 and len({line.cell(others[0]) for line in lines}) <= max(10, len(lines) // 2)
        return others[0] if repeats and not (header and (known or may_lack)) else None

    def rows(self, known_header: str = "", may_be_unlabelled: bool = False) -> tuple[list[Row], str]:
        """Also returns the label column's header. `known_header` is that of another table of the set."""
        header, lines = self._split_off_header()
        lines = [line for line in lines if line.cells != header]
        images = self._image_column(header, lines)
        splits = next(
            (n for n in _matching(header, _SPLIT_HEADERS) if any(subset_named(li.cell(n)) for li in lines)), None
        )
        labels = self._label_column(header, lines, {images, splits}, known_header, may_be_unlabelled)
        if labels is None:
            if may_be_unlabelled:
                return [], ""
            raise self._unclear(header, "labels", "--label-column")
        rows, absent, unlabelled = [], [], []
        for line in lines:
            place, label = f"Line {line.number} of {self.path}", line.cell(labels)
            subset = None if splits is None else subset_named(line.cell(splits))
            found = self._finder.candidates(line.cell(images), subset)
            if "\n" in label or (header and any(line.cells[len(header) :])):
                raise UserError(f"{place} has a stray quote or separator; put quotes around the whole cell.")
            if re.search(r"[\x00-\x1f]", label):
                raise UserError(f"{place} has a control character in its label, {label[:40]!r}; remove it.")
            if len(found) > 1:
                raise UserError(
                    f"{place} names {line.cell(images)!r}, which may be {found[0]} or {found[1]}; write its path."
                )
            if found and splits is not None and not subset:
                raise UserError(f"{place} has the split {line.cell(splits)!r}; write train, validation or test.")
            if not found:
                absent.append(line.number)
            elif label.casefold() in _NO_LABEL:
                unlabelled.append(line.number)
            else:
                rows.append(Row(found[0], label, subset, place))
        for numbers, fault in ((absent, "name no image that is there"), (unlabelled, "have no label")):
            if numbers:
                logger.warning(f"passing over the lines of {self.path} that {fault}: {listed(numbers)}.")
        return rows, "".join(header[labels : labels + 1])


def _matching(header: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    return [n for n, cell in enumerate(header) if words_of(cell) and pattern.fullmatch("".join(words_of(cell)))]
