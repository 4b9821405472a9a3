"""metrics.csv: a job's losses and scores, for a spreadsheet. The chief and an evaluator may both add rows."""

import logging
import re
from pathlib import Path

from cifar10_estimator.files import read_text, replacing
from cifar10_estimator.tasks.contract import Metric

logger = logging.getLogger(__name__)


class MetricsFile:
    """A file of that name with another header is the user's own, and is left alone."""

    def __init__(self, job_dir: Path, metric: Metric | None, name: str = "metrics.csv") -> None:
        self._path, self._header = (
            job_dir / name,
            f"step,subset,loss,{metric.name if metric else 'accuracy'},learning_rate",
        )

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
        self._write([row for row in rows if not (first := row.partition(",")[0]).isdecimal() or int(first) <= step])
        return True

    def append(self, step: int, subset: str, *values: float | None) -> None:
        """`values` are the loss, the task's metric and the learning rate."""
        cells = ["" if value is None else f"{value:.6g}" for value in values]
        with self._path.open("a", encoding="utf-8") as file:
            file.write(",".join([str(step), subset, *cells]) + "\n")

    def has(self, step: int, subset: str) -> bool:
        return any(row.startswith(f"{step},{subset},") for row in self._rows() or ())

    def curve(self, subset: str, column: int) -> list[tuple[int, float]]:
        """Steps, and the loss (0) or the metric (1) at each. A row that the user has changed is passed over."""
        pattern = rf"(\d+),{subset},{'[^,]*,' * column}(-?\d+(?:\.\d+)?(?:e[-+]\d+)?),.*"
        return sorted(
            (int(found[1]), float(found[2])) for row in self._rows() or () if (found := re.fullmatch(pattern, row))
        )

    def add_evaluation(self, step: int, subset: str, loss: float, score: float) -> None:
        """It replaces any earlier one of that step."""
        if (rows := self._rows()) is not None:
            self._write([row for row in rows if not row.startswith(f"{step},{subset},")])
            self.append(step, subset, loss, score, None)
