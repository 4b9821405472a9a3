"""What `evaluate` reports: accuracies, figures by class, and the worst mistakes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cifar10_estimator.data.examples import Examples
from cifar10_estimator.reporting import pictures

_WORST = 25


class Outcomes(NamedTuple):
    """Each is by example."""

    predicted: np.ndarray
    probability: np.ndarray  # of that class
    loss: np.ndarray
    rank: np.ndarray  # how many classes came before the true one


def outcomes_of(batches: Iterable[np.ndarray], labels: np.ndarray) -> Outcomes:
    """From the examples' logits, which are not kept: with many classes they would fill the memory."""
    parts, start = [], 0
    for logits in batches:
        own, start = labels[start : start + len(logits), None], start + len(logits)
        shifted = logits - logits.max(1, keepdims=True)
        totals, true = np.exp(shifted).sum(1, np.float64), np.take_along_axis(logits, own, 1)
        before = (logits > true) | ((logits == true) & (np.arange(logits.shape[1]) < own))
        parts.append(
            (logits.argmax(1), 1 / totals, np.log(totals) - np.take_along_axis(shifted, own, 1)[:, 0], before.sum(1))
        )
    return Outcomes(*map(np.concatenate, zip(*parts)))


def _by_class(labels: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> list[dict[str, Any]]:
    """Those that occur or are predicted. A share of nothing counts as zero."""
    present, chosen, right = (
        np.bincount(each, minlength=len(names)).tolist() for each in (labels, predicted, labels[labels == predicted])
    )
    return [
        {
            "label": name,
            "precision": hits / max(said, 1),
            "recall": hits / max(there, 1),
            "f1": 2 * hits / (said + there),
            "examples": there,
        }
        for name, there, said, hits in zip(names, present, chosen, right)
        if there or said
    ]


def worst_mistakes(outcomes: Outcomes) -> np.ndarray:
    """The positions of the wrong examples with the highest loss."""
    wrong = np.flatnonzero(outcomes.rank)
    return wrong[np.argsort(-outcomes.loss[wrong], kind="stable")[:_WORST]]


def summary(outcomes: Outcomes, examples: Examples, names: Sequence[str]) -> dict[str, Any]:
    classes = _by_class(examples.labels, outcomes.predicted, names)
    mistakes = [
        {
            "id": examples.id_of(i),
            "true_label": names[examples.labels[i]],
            "label": names[outcomes.predicted[i]],
            "probability": float(outcomes.probability[i]),
        }
        for i in worst_mistakes(outcomes)
    ]
    return {
        "accuracy": float(np.mean(outcomes.rank == 0)),
        "loss": float(outcomes.loss.mean()),
        "eval_examples": len(examples),
        "top_5_accuracy": float(np.mean(outcomes.rank < 5)),
        "macro_f1": float(np.mean([each["f1"] for each in classes])),
        "classes": classes,
        "worst_mistakes": mistakes,
    }


def mistakes_sheet(outcomes: Outcomes, examples: Examples, names: Sequence[str]) -> Image.Image:
    worst = worst_mistakes(outcomes)
    captions = [
        f"true {pictures.class_caption(names, examples.labels[i])}\n"
        f"{outcomes.probability[i]:.0%} {pictures.class_caption(names, outcomes.predicted[i])}"
        for i in worst
    ]
    return pictures.sheet(examples.read(worst), captions)
