"""The rows that `predict` writes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from cifar10_estimator.config.choices import TaskKind
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.errors import UserError
from cifar10_estimator.tasks.contract import PROBABILITIES, UNFAMILIARITY
from cifar10_estimator.tasks.multi_label import TAGS
from cifar10_estimator.tasks.regression import VALUES

_OF_A_CLASS = "class", "label", "probability"
Outputs = Mapping[str, np.ndarray]


class PredictionRows:
    def __init__(self, data: DataSpec, truths: Sequence[str], top_k: int, min_confidence: float) -> None:
        """`truths` are each example's class, or empty text."""
        if data.task != TaskKind.SINGLE_LABEL and (top_k > 1 or min_confidence):
            raise UserError("--top-k and --min-confidence are for one class for each image; drop them.")
        self._task, self._names, self._truths = data.task, data.class_names, truths if any(truths) else ()
        self._ranks, self._min_confidence = min(top_k, len(data.class_names)), min_confidence
        self.doubtful = 0

    def _header(self) -> list[str]:
        if self._task == TaskKind.REGRESSION:
            return list(self._names)
        if self._task == TaskKind.MULTI_LABEL:
            return [TAGS, *(f"probability_{name}" for name in self._names)]
        others = (f"{name}_{rank}" for rank in range(2, self._ranks + 1) for name in _OF_A_CLASS)
        return [*_OF_A_CLASS, *["true_label"] * bool(self._truths), *others]

    def _classes(self, position: int, probabilities: np.ndarray) -> list[object]:
        order = (
            np.argsort(-probabilities, kind="stable")[: self._ranks] if self._ranks > 1 else [probabilities.argmax()]
        )
        cells: list[object] = [cell for n in order for cell in (n, self._names[n], f"{probabilities[n]:.6f}")]
        if probabilities[order[0]] < self._min_confidence:
            cells[:2], self.doubtful = ("", ""), self.doubtful + 1
        return [*cells[:3], *self._truths[position : position + 1], *cells[3:]]

    def _cells(self, position: int, found: Outputs) -> list[object]:
        if self._task == TaskKind.REGRESSION:
            return list(found[VALUES])  # as numbers, so that a minus sign is not taken for a formula
        if self._task == TaskKind.MULTI_LABEL:
            tags = "|".join(itertools.compress(self._names, found[TAGS]))
            return [tags, *(f"{each:.6f}" for each in found[PROBABILITIES])]
        return self._classes(position, found[PROBABILITIES])

    def table(self, examples: Examples, batches: Iterable[Outputs]) -> tuple[list[str], Iterator[list[object]]]:
        """The header, and the rows as they are computed."""
        each = (dict(zip(batch, rows)) for batch in batches for rows in zip(*batch.values()))
        first = next(each)
        scores = [UNFAMILIARITY] * (UNFAMILIARITY in first)
        rows = (
            [examples.id_of(position), *self._cells(position, found), *(f"{found[name]:.4f}" for name in scores)]
            for position, found in enumerate(itertools.chain([first], each))
        )
        return ["id", *self._header(), *scores], rows
