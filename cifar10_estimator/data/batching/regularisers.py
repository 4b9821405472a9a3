"""What may follow any --preprocessing: a policy, random erasing, and the mixing of two examples."""

import functools
from collections.abc import Callable

import numpy as np

from cifar10_estimator.config.choices import AutoAugment
from cifar10_estimator.config.schema import RegulariserSettings
from cifar10_estimator.data.batching import policies
from cifar10_estimator.data.batching.augment import Draws
from cifar10_estimator.data.contract import IMAGE, LABEL, OTHER_LABEL, OTHER_SHARE, Batch

_ERASED_AREA, _ERASED_ASPECT = (0.02, 1 / 3), 3.3


def erase(batch: Batch, draws: Draws, probability: float) -> Batch:
    """Zhong et al. 2017 (arXiv 1708.04896): a rectangle of the image becomes noise."""
    pixels, drawn = batch[IMAGE], draws.uniform("erasing", 6)
    sides = np.array(pixels.shape[1:3])
    for row in np.flatnonzero(drawn[:, 0] < probability):
        _, area, aspect, *corner, seed = drawn[row]
        stretch = _ERASED_ASPECT ** ((aspect - 0.5) * np.array([1, -1]))
        size = np.clip(np.rint(np.sqrt(np.interp(area, (0, 1), _ERASED_AREA) * sides.prod()) * stretch), 1, sides)
        top, left = ((sides - size + 1) * corner).astype(int)
        part = pixels[row, top : top + int(size[0]), left : left + int(size[1])]
        part[...] = np.random.default_rng(int(seed * 2**53)).integers(0, 256, part.shape, np.uint8)
    return batch


def for_each_example(settings: RegulariserSettings) -> list[Callable[[Batch, Draws], Batch]]:
    """In the order in which they apply."""
    by_policy: dict[str, list[Callable[[Batch, Draws], Batch]]] = {
        AutoAugment.NONE: [],
        AutoAugment.RANDAUGMENT: [functools.partial(policies.randaugment, magnitude=settings.randaugment_magnitude)],
        AutoAugment.TRIVIALAUGMENT: [policies.trivialaugment],
    }
    erasing = [functools.partial(erase, probability=settings.random_erasing)] if settings.random_erasing else []
    return [*by_policy[settings.auto_augment], *erasing]


def mix(batch: Batch, others: Batch, draws: Draws, mixup: float, cutmix: float) -> Batch:
    """Blends each example with another (Zhang et al., arXiv 1710.09412), or pastes in a part of it (Yun et al.,
    arXiv 1905.04899). `mixup` and `cutmix` are their alphas. With both, each example gets one of the two.
    """
    pixels, shares = batch[IMAGE].copy(), np.zeros(len(batch[LABEL]), np.float32)
    sides = np.array(pixels.shape[1:3])
    for row, (choice, *centre, seed) in enumerate(draws.uniform("mixing", 4)):
        blends, other = bool(mixup) and (not cutmix or choice < 0.5), others[IMAGE][row]
        alpha = mixup if blends else cutmix
        shares[row] = np.random.default_rng(int(seed * 2**53)).beta(alpha, alpha)
        if blends:
            pixels[row] = np.rint(pixels[row] + shares[row] * (other.astype(np.float32) - pixels[row]))
        else:
            edges = (np.array(centre) + np.sqrt(shares[row]) * np.array([[-0.5], [0.5]])).clip(0, 1)
            (top, left), (bottom, right) = np.rint(edges * sides).astype(int)
            pixels[row, top:bottom, left:right] = other[top:bottom, left:right]
            shares[row] = (bottom - top) * (right - left) / sides.prod()
    return batch | {IMAGE: pixels, OTHER_LABEL: others[LABEL], OTHER_SHARE: shares}
