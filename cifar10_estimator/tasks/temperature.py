"""Temperature scaling (Guo et al. 2017, arXiv 1706.04599): the divisor of the logits that gives the least loss."""

import numpy as np

TEMPERATURES = np.geomspace(1 / 8, 8, 37)


def doubt(count: int) -> float:
    """The share of so many labels that is taken to be wrong (Platt 1999). Without it, a model that makes no mistake on
    them would be made certain of everything.
    """
    return 1 / (count + 2)


def best_temperature(losses: np.ndarray) -> np.float64:
    """From the loss at each of TEMPERATURES, by a parabola through the least and its neighbours."""
    place = int(np.clip(np.argmin(losses), 1, len(losses) - 2))
    before, least, after = losses[place - 1 : place + 2]
    if not (curvature := before - 2 * least + after) > 0:
        return np.float64(1)
    shift = np.clip((before - after) / (2 * curvature), -1, 1)
    return TEMPERATURES[place] * (TEMPERATURES[1] / TEMPERATURES[0]) ** shift
