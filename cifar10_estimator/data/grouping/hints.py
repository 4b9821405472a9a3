"""What files' names and times say of their subjects. A hint counts only where the images' looks bear it out."""

import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cifar10_estimator.data.grouping.likeness import Likeness, classmates

Holds = Callable[[np.ndarray, np.ndarray], np.ndarray]  # for which pairs of rows

_PARTS = 4  # of a name, that are tried
_MOST_OF_A_WORD = 12  # files. More that share a part without a digit are of a kind, such as "husky", and not a subject
_NEXT_IN_ORDER, _BURST_SECS = 2, 10
# A hint must hold for so many images' nearest neighbours, and so many times as often as for their classmates.
_LEAST_BORNE_OUT, _TIMES_CHANCE = 8, 4
_LEAST_SHARE_OF_A_NAME, _CLEARLY_MORE = 0.15, 0.02


class Subjects(NamedTuple):
    """By a part of the files' names."""

    sure: np.ndarray  # for each image, the first row that has the same part, in the same folder or class
    anywhere: np.ndarray  # and in any. Each folder may number its subjects from 1, so this is only a hint


def parts_of(path: str) -> list[str]:
    """Of its last name, without the ending."""
    return re.findall(r"[^\W_]+", os.path.splitext(os.path.basename(path))[0])


def _firsts(keys: list) -> np.ndarray:
    """For each, the first row that has the same."""
    firsts: dict[object, int] = {}
    return np.array([firsts.setdefault(key, row) for row, key in enumerate(keys)])


def _candidates(ids: np.ndarray) -> Iterator[list[str]]:
    """Each image's innermost folder, the starts of its name, and the single parts of its name."""
    yield [os.path.basename(os.path.dirname(name)) for name in ids]
    parts = [parts_of(name) for name in ids]
    for count in range(1, min(_PARTS, max(map(len, parts))) + 1):
        yield [" ".join(own[:count]) for own in parts]
        if count > 1:
            yield [" ".join(own[count - 1 : count]) for own in parts]


def _subjects_by(keys: list[str], scopes: list) -> Subjects:
    rows, anywhere = np.arange(len(keys)), _firsts(keys)
    is_small = np.bincount(anywhere)[anywhere] <= _MOST_OF_A_WORD
    has_digit = np.array([bool(re.search(r"\d", key)) for key in keys])
    is_subject = has_digit | (is_small & np.array(list(map(bool, keys))))
    return Subjects(np.where(is_subject, _firsts(list(zip(scopes, keys))), rows), np.where(is_subject, anywhere, rows))


def agreeing(numbers: np.ndarray) -> Holds:
    return lambda one, other: numbers[one] == numbers[other]


def _within(places: np.ndarray, most: float) -> Holds:
    return lambda one, other: np.abs(places[one] - places[other]) <= most


def _places_in_order(ids: np.ndarray) -> np.ndarray:
    """By folder, and then by the last number in the name. NaN where there is none."""
    numbers = [re.findall(r"\d{1,15}", " ".join(parts_of(name))) for name in ids]
    last = np.array([float(own[-1]) if own else np.nan for own in numbers])
    folders = _firsts([os.path.dirname(name) for name in ids])
    places = np.argsort(np.lexsort((last, folders))) + folders * (_NEXT_IN_ORDER + 1)
    return np.where(np.isnan(last), np.nan, places)


class Hints:
    def __init__(self, likeness: Likeness, classes: np.ndarray) -> None:
        self._rows, self._nearest = np.arange(len(classes)), likeness.rows[:, 0]
        self._classes, self._classmates = classes, classmates(classes, 8)

    def _beyond_chance(self, holds: Holds) -> float:
        """The share of images whose nearest neighbour it fits, less what chance gives. 0 if that may be luck."""
        fits = holds(self._rows, self._nearest)
        chance = (holds(self._rows[:, None], self._classmates) & (self._classmates != self._rows[:, None])).mean()
        if fits.sum() < _LEAST_BORNE_OUT or fits.mean() < _TIMES_CHANCE * chance:
            return 0.0
        return float(fits.mean() - chance)

    def subjects(self, ids: np.ndarray) -> Subjects | None:
        """By the part of the names that look-alikes share most, as copies share `shot4` in shot4_flipped.jpg."""
        folders = [os.path.dirname(name) for name in ids]
        best, best_share = None, _LEAST_SHARE_OF_A_NAME
        for keys in _candidates(ids):
            for scopes in (folders, self._classes.tolist()):
                subjects = _subjects_by(keys, scopes)
                if (share := self._beyond_chance(agreeing(subjects.sure))) > best_share + _CLEARLY_MORE:
                    best, best_share = subjects, share
        return best

    def of_sequences(self, ids: np.ndarray, times: np.ndarray) -> dict[str, Holds]:
        """That two images were taken one after the other, by what shows it."""
        hints = {"numbers": _within(_places_in_order(ids), _NEXT_IN_ORDER), "times": _within(times, _BURST_SECS)}
        return {name: holds for name, holds in hints.items() if self._beyond_chance(holds)}
