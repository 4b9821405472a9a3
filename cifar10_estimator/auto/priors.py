"""What is known beforehand. benchmarks/suite writes it. It orders the candidates and settles ties, and no more."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cifar10_estimator.auto.candidates import Candidate, Way
from cifar10_estimator.files import read_json

FILE = Path(__file__).with_name("priors.json")
_DECISIVE_REGRET = 0.05  # a gap of so much is worth one standard error of a trial, and none is worth more

Priors = dict[str, dict[str, float]]  # by set, and then by candidate: the share of the test images that it got wrong


def read() -> Priors:
    return read_json(FILE, "install the package again")


def _with_quickest_training_first(ordered: list[Candidate]) -> list[Candidate]:
    """Those that are trained whole swap places. Their trials are long, and the first shows whether training helps."""
    by_cost = iter(sorted((each for each in ordered if each.way is Way.WHOLE), key=lambda each: each.cost))
    return [next(by_cost) if each.way is Way.WHOLE else each for each in ordered]


def in_order(candidates: Sequence[Candidate], priors: Priors) -> list[Candidate]:
    """With their regrets. Each next one adds most to those before it, so two that are good at the same sets lie apart.

    Those that the suite has not run on every set come last. A regret is the median over the sets: it settles ties,
    and the few large gaps that would rule a mean are those that a trial sees anyway.
    """
    known = [each for each in candidates if priors and all(str(each) in own for own in priors.values())]
    errors = {each: np.array([own[str(each)] for own in priors.values()]) for each in known}
    least = np.min(list(errors.values()), 0) if known else 0
    ordered, so_far = [], np.ones(len(priors))
    while errors:
        best = min(errors, key=lambda each: (np.minimum(so_far, errors[each]).sum(), errors[each].sum()))
        so_far = np.minimum(so_far, errors[best])
        ordered.append(best._replace(regret=float(np.median(errors.pop(best) - least))))
    return _with_quickest_training_first(ordered) + [each for each in candidates if each not in known]


def head_start(challenger: Candidate, leader: Candidate) -> float:
    """In standard errors of their trials. It is negative where the suite favours the leader, or knows no better."""
    if math.isinf(challenger.regret):
        return -1
    return float(np.clip((leader.regret - challenger.regret) / _DECISIVE_REGRET, -1, 1))
