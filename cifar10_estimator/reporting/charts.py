"""Where a small chart's points and ticks go. The page draws it as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_TICKS, _MOST_POINTS = 5, 1000


class Series(NamedTuple):
    name: str
    points: np.ndarray  # [points, x and y]
    is_line: bool = True
    is_guide: bool = False


def _round_ticks(values: np.ndarray) -> np.ndarray:
    low, high = values.min(), values.max()
    rough = (high - low or abs(high) or 1) / _TICKS
    step = next(each for each in np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(rough)) if each >= rough * 0.999)
    first = np.floor(low / step + 1e-9)
    return np.arange(first, max(np.ceil(high / step - 1e-9), first + 1) + 1) * step


@dataclass
class Chart:
    """Places count from 0 to 1, rightwards and downwards."""

    title: str
    x_title: str
    y_title: str
    series: Sequence[Series]

    def __post_init__(self) -> None:
        self._ticks = list(map(_round_ticks, np.concatenate([each.points for each in self.series]).T))

    def _places(self, values: np.ndarray, axis: int) -> list[float]:
        shares = (values - self._ticks[axis][0]) / np.ptp(self._ticks[axis])
        return np.abs(axis - shares).round(4).tolist()

    def ticks(self, axis: int) -> list[tuple[float, str]]:
        return list(zip(self._places(self._ticks[axis], axis), (f"{tick + 0:,.6g}" for tick in self._ticks[axis])))

    def places(self, series: Series) -> list[tuple[float, float]]:
        x, y = series.points[:: -(-len(series.points) // _MOST_POINTS)].T
        return list(zip(self._places(x, 0), self._places(y, 1)))
