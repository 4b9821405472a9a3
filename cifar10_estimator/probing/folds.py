"""Cross-validation of a head: each example's logits come from one that was fitted without the example's fold."""

import itertools
from collections import defaultdict

import numpy as np

from cifar10_estimator.probing.head import PENALTIES, Fitter, Head, is_past_least, safest_of

FOLDS, FIFTHS = 10, 5  # a fifth is two folds
_AS_GOOD = 1.02  # times the least loss, which is less noisy here than on a validation set

Pair = tuple[int, int]  # of fifths


def out_of_fold(fitter: Fitter, folds: np.ndarray, starts: dict[int, Head] | None, penalty: float = 0) -> np.ndarray:
    """By fold, `starts` has a head that never saw it, whose penalty it takes. Without those, all take `penalty`."""
    features = fitter.examples.features
    logits = np.zeros((len(folds), fitter.task.outputs), np.float32)
    for fold in np.unique(folds).tolist():
        start = starts[fold] if starts else None
        head = fitter.fit(folds != fold, start.penalty if start else penalty, start)
        logits[folds == fold] = head.logits(features[folds == fold])
    return logits


def _inner_losses(fitter: Fitter, fifths: np.ndarray, heads: dict[Pair, Head]) -> dict[int, float]:
    """For each fifth, the loss of the other four in a cross-validation without it."""
    features, labels = fitter.examples
    logits = {pair: head.logits(features) for pair, head in heads.items()}
    losses = {}
    for fifth in np.unique(fifths).tolist():
        inner = np.zeros((len(labels), fitter.task.outputs), np.float32)
        for pair in heads:
            if fifth in pair:
                is_held_out = np.isin(fifths, pair)
                inner[is_held_out] = logits[pair][is_held_out]
        losses[fifth] = fitter.task.deciding_loss(inner[fifths != fifth], labels[fifths != fifth])
    return losses


def nested(fitter: Fitter, folds: np.ndarray) -> tuple[Head, np.ndarray]:
    """The head of all examples, and their out-of-fold logits. No label has a say in the penalty behind its own logits.

    A fifth's penalty is chosen by cross-validation among the other four. A head without two fifths serves both.
    """
    fifths = folds % FIFTHS
    pairs = list(itertools.combinations(np.unique(fifths).tolist(), 2))
    tried: list[dict[Pair, Head]] = []  # by penalty
    losses: dict[int, list[float]] = defaultdict(list)  # by fifth, and then by penalty
    for penalty in PENALTIES:
        last = tried[-1] if tried else {}
        tried.append({pair: fitter.fit(~np.isin(fifths, pair), penalty, last.get(pair)) for pair in pairs})
        for fifth, loss in _inner_losses(fitter, fifths, tried[-1]).items():
            losses[fifth].append(loss)
        if all(map(is_past_least, losses.values())):
            break

    starts = {}
    for fold in np.unique(folds).tolist():
        without_it = next(pair for pair in pairs if fold % FIFTHS in pair)
        starts[fold] = tried[safest_of(losses[fold % FIFTHS], _AS_GOOD)][without_it]
    start = tried[safest_of(np.sum(list(losses.values()), 0).tolist(), _AS_GOOD)][pairs[0]]
    return fitter.fit(None, start.penalty, start), out_of_fold(fitter, folds, starts)
