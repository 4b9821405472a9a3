"""95 % intervals of a score. A group's images succeed or fail together, so it is the groups that count as draws."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_Z = 1.959964  # deviations of a normal distribution
_RESAMPLES = 200


class Interval(NamedTuple):
    low: float
    high: float


def _students_t(count: int) -> float:
    """The deviations for a mean of so many draws (Abramowitz and Stegun, 26.7.5). It is a little short below five."""
    freedom = max(1, count - 1)
    first, second = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    third = (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384
    return _Z + first / freedom + second / freedom**2 + third / freedom**3


def _variance_of_mean(values: np.ndarray, groups: np.ndarray) -> float:
    """`groups` count from 0."""
    deviations = np.bincount(groups, values - values.mean())
    return float(np.square(deviations).sum() / (len(values) ** 2 * max(1, len(deviations) - 1)) * len(deviations))


def _numbered(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each example's group from 0 on, and the groups' sizes."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return numbers, sizes


def of_share(are_right: np.ndarray, groups: np.ndarray) -> Interval:
    """Wilson's, for as many lone examples as would say as much (Korn and Graubard 1998)."""
    numbers, sizes = _numbered(groups)
    values, count = are_right.astype(float), len(are_right)
    share, variance = values.mean(), _variance_of_mean(values, numbers)
    if variance > 1e-12:
        worth = count * min(1, _variance_of_mean(values, np.arange(count)) / variance)
    else:  # nothing shows how alike a group's images fare
        worth = count**2 / np.square(sizes).sum()
    worth *= (_students_t(count) / _students_t(len(sizes))) ** 2
    spread = _Z**2 / worth
    middle, margin = share + spread / 2, np.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return Interval(
        max(0.0, float((middle - margin) / (1 + spread))), min(1.0, float((middle + margin) / (1 + spread)))
    )


def of_mean(errors: np.ndarray, groups: np.ndarray) -> Interval:
    numbers, sizes = _numbered(groups)
    margin = _students_t(len(sizes)) * np.sqrt(_variance_of_mean(errors, numbers))
    return Interval(max(0.0, float(errors.mean() - margin)), float(errors.mean() + margin))


def by_bootstrap(score: Callable[[np.ndarray], float], groups: np.ndarray) -> Interval:
    """`score` takes the positions of some examples, which may repeat."""
    numbers, sizes = _numbered(groups)
    rng, scores = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        times_drawn = np.bincount(rng.integers(len(sizes), size=len(sizes)), minlength=len(sizes))
        scores.append(score(np.repeat(np.arange(len(numbers)), times_drawn[numbers])))
    return Interval(*np.percentile(scores, [2.5, 97.5]).tolist())
