"""How well tags are ranked and chosen."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cifar10_estimator.tasks.contract import TEMPERATURE, THRESHOLDS, Evaluator, Mistake, worst_of
from cifar10_estimator.tasks.temperature import TEMPERATURES, best_temperature, doubt

_LEAST_FOR_OWN_THRESHOLD = 5  # images with the tag; a rarer one gets the threshold that is best for all together
_RESAMPLES = 200


def _cuts(logits: np.ndarray, truths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct logit from the highest down, how many examples reach it, and how many of those have the tag."""
    order = np.argsort(-logits)
    ends = np.flatnonzero(np.diff(logits[order], append=-np.inf))
    return logits[order][ends], ends + 1, np.cumsum(truths[order], dtype=np.int64)[ends]


def _average_precision(logits: np.ndarray, truths: np.ndarray) -> float:
    _, said, hits = _cuts(logits, truths)
    return float(np.sum(np.diff(hits, prepend=0) * hits / said) / max(1, truths.sum()))


def _mean_average_precision(logits: np.ndarray, truths: np.ndarray) -> np.float64:
    """Over the tags that occur."""
    each = [_average_precision(logits[:, tag], truths[:, tag]) for tag in np.flatnonzero(truths.any(0))]
    return np.float64(sum(each) / max(1, len(each)))


def _best_threshold(logits: np.ndarray, truths: np.ndarray) -> float:
    """For F1. It lies halfway to the next lower logit."""
    if not truths.any():
        return 0.0
    levels, said, hits = _cuts(logits, truths)
    best = np.argmax(hits / (said + hits[-1]))
    return float(np.mean(np.r_[levels, levels[-1] - 1][best : best + 2]))


def _entropies(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, logits) - targets * logits


class TagScores(Evaluator):
    def __init__(self, names: Sequence[str], thresholds: np.ndarray | None, fits_temperature: bool) -> None:
        """Without `thresholds`, it chooses them on these examples."""
        self._names, self._given, self._fits_temperature = names, thresholds, fits_temperature and thresholds is None
        self._batches = [(np.zeros((0, len(names)), np.float32), np.zeros((0, len(names)), bool))]

    def update(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        self._batches.append((logits.copy(), labels > 0))
        return _entropies(logits, labels > 0).sum(1, np.float64)

    @property
    def _all(self) -> tuple[np.ndarray, np.ndarray]:
        logits, truths = map(np.concatenate, zip(*self._batches))
        return logits, truths

    def _thresholds(self) -> np.ndarray:
        if self._given is not None:
            return self._given
        logits, truths = self._all
        thresholds = np.full(len(self._names), _best_threshold(logits.ravel(), truths.ravel()), np.float32)
        for tag in np.flatnonzero(truths.sum(0) >= _LEAST_FOR_OWN_THRESHOLD):
            thresholds[tag] = _best_threshold(logits[:, tag], truths[:, tag])
        return thresholds

    def _counts(self, thresholds: np.ndarray) -> list[np.ndarray]:
        """By tag: how many images have it, are said to, and both."""
        logits, truths = self._all
        return [each.sum(0) for each in (truths, logits > thresholds, truths & (logits > thresholds))]

    def metrics(self) -> dict[str, Any]:
        (logits, truths), thresholds = self._all, self._thresholds()
        there, said, hits = self._counts(thresholds)
        metrics = {
            "mean_average_precision": _mean_average_precision(logits, truths),
            "micro_f1": 2 * hits.sum() / max(1, (there + said).sum()),
            "macro_f1": np.sum(2 * hits / np.maximum(1, there + said)) / max(1, np.count_nonzero(there + said)),
            "loss": _entropies(logits, truths).sum(dtype=np.float64) / max(1, len(logits)),
            "examples": np.int64(len(logits)),
        }
        if self._fits_temperature:
            targets = np.abs(truths - np.float32(doubt(truths.size)))
            losses = [_entropies(logits / float(each), targets).sum(dtype=np.float64) for each in TEMPERATURES]
            metrics[TEMPERATURE] = best_temperature(np.array(losses))
        return metrics | ({THRESHOLDS: thresholds} if self._given is None else {})

    def error(self) -> float:
        return 1 - float(_mean_average_precision(*self._all))

    def interval(self) -> tuple[float, float]:
        """By the bootstrap."""
        (logits, truths), rng = self._all, np.random.default_rng(0)
        draws = (rng.integers(len(logits), size=len(logits)) for _ in range(_RESAMPLES))
        low, high = np.percentile([_mean_average_precision(logits[rows], truths[rows]) for rows in draws], [2.5, 97.5])
        return low, high

    def mistakes(self) -> list[Mistake]:
        (logits, truths), thresholds = self._all, self._thresholds()
        said, entropies = logits > thresholds, _entropies(logits, truths)
        is_wrong = said != truths
        return [
            Mistake(at, said[at].astype(np.uint8), int(np.argmax(np.where(is_wrong[at], entropies[at], 0))))
            for at in worst_of(entropies.sum(1), is_wrong.any(1))
        ]

    def details(self) -> dict[str, Any]:
        (logits, truths), thresholds = self._all, self._thresholds()
        counts = np.column_stack(self._counts(thresholds)).tolist()
        classes = [
            {
                "label": self._names[tag],
                "average_precision": _average_precision(logits[:, tag], truths[:, tag]),
                "threshold": float(np.exp(-np.logaddexp(0, -thresholds[tag]))),  # as a probability
                "precision": hits / max(said, 1),
                "recall": hits / max(there, 1),
                "f1": 2 * hits / (said + there),
                "examples": there,
            }
            for tag, (there, said, hits) in enumerate(counts)
            if there or said
        ]
        return {"classes": classes}
