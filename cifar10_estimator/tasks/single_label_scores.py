"""A classifier's accuracy, its figures by class, and its worst mistakes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cifar10_estimator.tasks.contract import Evaluator

_WORST = 25
_MOST_CLASSES_IN_A_MATRIX = 2000
# `probability` is of the predicted class, and `rank` is how many classes came before the true one.
_OUTCOME = np.dtype([("label", int), ("predicted", int), ("probability", float), ("loss", float), ("rank", int)])


class Scores(Evaluator):
    """The logits are not kept: with many classes they would fill the memory."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._batches = names, [np.zeros(0, _OUTCOME)]

    def update(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        shifted, own = logits - logits.max(1, keepdims=True), labels[:, None]
        totals, true = np.exp(shifted).sum(1, np.float64), np.take_along_axis(logits, own, 1)
        before = (logits > true) | ((logits == true) & (np.arange(logits.shape[1]) < own))
        losses = np.log(totals) - np.take_along_axis(shifted, own, 1)[:, 0]
        self._batches.append(np.rec.fromarrays([labels, logits.argmax(1), 1 / totals, losses, before.sum(1)], _OUTCOME))
        return losses

    @property
    def _outcomes(self) -> np.ndarray:
        return np.concatenate(self._batches)

    def metrics(self) -> dict[str, Any]:
        """`confusion` is a matrix. Where that would be too large, `confusion_pairs` has its entries that are not 0."""
        outcomes, classes = self._outcomes, len(self._names)
        codes, count = outcomes["label"] * classes + outcomes["predicted"], max(1, len(outcomes))
        if classes <= _MOST_CLASSES_IN_A_MATRIX:
            confusion = {"confusion": np.bincount(codes, minlength=classes**2).reshape(classes, classes)}
        else:
            codes, times = np.unique(codes, return_counts=True)
            confusion = {"confusion_pairs": np.column_stack([*np.divmod(codes, classes), times])}
        accuracy, loss = np.sum(outcomes["label"] == outcomes["predicted"]) / count, outcomes["loss"].sum() / count
        return {"accuracy": accuracy, "loss": loss, "examples": np.int64(len(outcomes)), **confusion}

    def mistakes(self) -> list[tuple[int, dict[str, Any]]]:
        outcomes, names = self._outcomes, self._names
        wrong = np.flatnonzero(outcomes["rank"])
        worst = wrong[np.argsort(-outcomes["loss"][wrong], kind="stable")[:_WORST]]
        return [
            (position, {"true_label": names[label], "label": names[predicted], "probability": probability})
            for position, (label, predicted, probability, _, _) in zip(worst.tolist(), outcomes[worst].tolist())
        ]

    def details(self) -> dict[str, Any]:
        """It lists the classes that occur or are predicted. A share of nothing counts as zero."""
        labels, predicted, ranks = (self._outcomes[name] for name in ("label", "predicted", "rank"))
        counts = (
            np.bincount(each, minlength=len(self._names)).tolist()
            for each in (labels, predicted, labels[labels == predicted])
        )
        classes: list[dict[str, Any]] = [
            {
                "label": name,
                "precision": hits / max(said, 1),
                "recall": hits / max(there, 1),
                "f1": 2 * hits / (said + there),
                "examples": there,
            }
            for name, there, said, hits in zip(self._names, *counts)
            if there or said
        ]
        macro_f1 = float(np.mean([each["f1"] for each in classes]))
        return {"top_5_accuracy": float(np.mean(ranks < 5)), "macro_f1": macro_f1, "classes": classes}


def confusion_pairs(metrics: Mapping[str, Any]) -> np.ndarray:
    """From an evaluation's metrics: rows of a true class, a predicted one, and how often that happened."""
    if "confusion" not in metrics:
        return metrics["confusion_pairs"]
    return np.column_stack([np.argwhere(metrics["confusion"]), metrics["confusion"][metrics["confusion"] > 0]])
