"""metrics.csv: a job's losses and scores, for a spreadsheet. The chief and an evaluator may both add rows."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from cifar10_estimator.files import read_text, replacing
from cifar10_estimator.tasks.contract import Metric

logger = logging.getLogger(__name__)


class MetricsFile:
    """A file of that name with another header is the user's own, and is left alone."""

    def __init__(self, job_dir: Path, metric: Metric | None, name: str = "metrics.csv") -> None:
        self._path = job_dir / name
        self._header = f"step,subset,loss,{metric.name if metric else 'accuracy'},learning_rate"

    def _rows(self) -> list[str] | None:
        text = read_text(self._path) if self._path.exists() else ""
        header, *rows = text.splitlines() or [self._header]
        return rows if header == self._header else None

    def _write(self, rows: list[str]) -> None:
        """Only if that changes the file, as another process may be appending to it."""
        content = "\n".join([self._header, *rows, ""]).encode()
        if not self._path.exists() or self._path.read_bytes() != content:
            with replacing(self._path) as scratch:
                scratch.write_bytes(content)

    def start(self, step: int) -> bool:
        """Drops what a killed run wrote after its last checkpoint. Returns whether the file is ours."""
        if (rows := self._rows()) is None:
            logger.warning(f"{self._path} has other columns than ours, so it is left as it is; move it to get ours.")
            return False
        firsts = [row.partition(",")[0] for row in rows]
        self._write([row for row, first in zip(rows, firsts) if not first.isdecimal() or int(first) <= step])
        return True

    def append(self, step: int, subset: str, *values: float | None) -> None:
        """`values` are the loss, the task's metric and the learning rate."""
        cells = ["" if value is None else f"{value:.6g}" for value in values]
        with self._path.open("a", encoding="utf-8") as file:
            file.write(",".join([str(step), subset, *cells]) + "\n")

    def has(self, step: int, subset: str) -> bool:
        return any(row.startswith(f"{step},{subset},") for row in self._rows() or ())

    def read(self) -> list[dict[str, Any]]:
        """By column, with None for an empty cell. A row that the user has changed is passed over."""
        found = []
        for row in self._rows() or ():
            with contextlib.suppress(ValueError):
                step, subset, *cells = row.split(",")
                values = [int(step), subset, *(float(cell) if cell else None for cell in cells)]
                found.append(dict(zip(self._header.split(","), values, strict=True)))
        return sorted(found, key=lambda row: row["step"])

    def add_evaluation(self, step: int, subset: str, loss: float, score: float) -> None:
        """It replaces any earlier one of that step."""
        if (rows := self._rows()) is not None:
            self._write([row for row in rows if not row.startswith(f"{step},{subset},")])
            self.append(step, subset, loss, score, None)
