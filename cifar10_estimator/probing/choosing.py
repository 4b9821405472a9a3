"""Chooses a head's method and its penalty, by the loss of held-out examples."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from cifar10_estimator.probing import discriminant, regression
from cifar10_estimator.probing.head import Fitter, Head, Labelled, Method, on_one_thread

_AS_GOOD_ON_VALIDATION = 1.05  # times the least loss
# A regression's cost goes by its logits. With so few examples of a class, it would lose anyway.
_MOST_REGRESSED_LOGITS, _FEW_OF_A_CLASS = 2 * 10**6, 100
_USUAL_SPREAD = 3  # of calibrated logits; the search for a temperature starts there

HeldOut = Callable[[Method], np.ndarray]  # logits, from heads that were fitted without their examples


class Tried(NamedTuple):
    method: Method
    loss: float


def _until_past_least(path: Iterable[Tried]) -> list[Tried]:
    tried: list[Tried] = []
    for each in path:
        tried.append(each)
        if len(tried) - np.argmin([own.loss for own in tried]) > 2:
            break
    return tried


def _safest(tried: list[Tried], as_good: float) -> Tried:
    """The first whose loss is at most so many times the least."""
    least = min(own.loss for own in tried)
    return next(own for own in tried if own.loss <= as_good * least)


def best_method(fitter: Fitter, held_out: HeldOut, labels: np.ndarray, as_good: float) -> Method:
    """Each method goes from strong penalties to weak ones, and takes the strongest that is `as_good`."""
    task, count = fitter.task, len(fitter.examples.labels)

    def regressed(penalty: float) -> Tried:
        return Tried(Method(penalty), task.deciding_loss(held_out(Method(penalty)), labels))

    def discriminated(penalty: float) -> Tried:
        logits = held_out(Method(penalty, is_discriminant=True))
        temperature = float(logits.std(1).mean()) / _USUAL_SPREAD + 1e-6
        temperature *= task.temperature(logits / temperature, labels)
        loss = task.deciding_loss(logits / temperature, labels)
        return Tried(Method(penalty, True, temperature), loss)

    can_discriminate = task.has_plain_loss and fitter.has_bias
    is_costly = count * task.outputs > _MOST_REGRESSED_LOGITS and count < _FEW_OF_A_CLASS * task.outputs
    finalists = []
    with on_one_thread():
        if not (can_discriminate and is_costly):
            finalists.append(_safest(_until_past_least(map(regressed, regression.PENALTIES)), as_good))
        if can_discriminate:
            finalists.append(_safest(list(map(discriminated, discriminant.PENALTIES)), as_good))
    return min(finalists, key=lambda tried: tried.loss).method


def validated(fitter: Fitter, validation: Labelled) -> Head:
    """The head of all the fitter's examples."""

    def held_out(method: Method) -> np.ndarray:
        return fitter.fit(None, method).logits(validation.features)

    return fitter.fit(None, best_method(fitter, held_out, validation.labels, _AS_GOOD_ON_VALIDATION))
