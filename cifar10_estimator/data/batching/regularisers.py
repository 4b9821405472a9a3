"""What may follow any --preprocessing: a policy, random erasing, and the mixing of two examples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cifar10_estimator.data import threads
from cifar10_estimator.data.batching import generators
from cifar10_estimator.data.batching.augment import Draws
from cifar10_estimator.data.contract import IMAGE, LABEL, OTHER_LABEL, OTHER_SHARE, Batch

_ERASED_AREA, _ERASED_ASPECT = (0.02, 1 / 3), 3.3


def erased_boxes(draws: Draws, sides: Sequence[int], probability: float) -> tuple[np.ndarray, np.ndarray]:
    """Each example's top, left, bottom and right, which may enclose nothing, and the seed of its noise."""
    drawn, lengths = draws.uniform("erasing", 6), np.array(sides)
    stretch = _ERASED_ASPECT ** ((drawn[:, 2:3] - 0.5) * [1, -1])
    side = np.sqrt(np.interp(drawn[:, 1:2], (0, 1), _ERASED_AREA) * lengths.prod())
    sizes = np.clip(np.rint(side * stretch), 1, lengths).astype(int)
    corners = ((lengths - sizes + 1) * drawn[:, 3:5]).astype(int)
    return np.c_[corners, corners + sizes * (drawn[:, :1] < probability)], generators.seeds_of(drawn[:, 5])


def most_erased(sides: Sequence[int]) -> int:
    """Pixels, allowing for the rounding of both sides."""
    return int(_ERASED_AREA[1] * sides[0] * sides[1]) + sides[0] + sides[1] + 1


def erase(batch: Batch, draws: Draws, probability: float) -> Batch:
    """Zhong et al. 2017 (arXiv 1708.04896): a rectangle of the image becomes noise."""
    pixels = batch[IMAGE]
    boxes, seeds = erased_boxes(draws, pixels.shape[1:3], probability)
    for image, (top, left, bottom, right), seed in zip(pixels, boxes.tolist(), seeds.tolist()):
        if (part := image[top:bottom, left:right]).size:
            part[...] = np.random.default_rng(seed).integers(0, 256, part.shape, np.uint8)
    return batch


class Mixture(NamedTuple):
    """How much each example takes of its partner: all over, or within a box."""

    blended: np.ndarray  # 0 where a box is pasted in
    boxes: np.ndarray  # top, left, bottom and right; all 0 where the two are blended
    shares: np.ndarray


def mixture(draws: Draws, sides: Sequence[int], mixup: float, cutmix: float) -> Mixture:
    """`mixup` and `cutmix` are their alphas. With both, each example gets one of the two."""
    drawn = draws.uniform("mixing", 4)
    blends = drawn[:, 0] < (0.5 if mixup and cutmix else bool(mixup))
    shares = generators.beta(generators.seeds_of(drawn[:, 3]), np.where(blends, mixup, cutmix)).astype(np.float32)
    edges = (drawn[:, [1, 2, 1, 2]] + np.sqrt(shares)[:, None] * np.array([-0.5, -0.5, 0.5, 0.5])).clip(0, 1)
    boxes = np.rint(edges * [*sides, *sides]).astype(int) * ~blends[:, None]
    pasted = (boxes[:, 2:] - boxes[:, :2]).prod(1) / np.prod(sides)
    return Mixture(shares * blends, boxes, np.where(blends, shares, pasted.astype(np.float32)))


def mix(batch: Batch, others: Batch, chosen: Mixture) -> Batch:
    """Blends each example with another (Zhang et al., arXiv 1710.09412), or pastes in a part of it (Yun et al.,
    arXiv 1905.04899).
    """
    pixels, boxes = np.empty_like(batch[IMAGE]), chosen.boxes.tolist()

    def change(row: int) -> None:
        (top, left, bottom, right), own, other = boxes[row], batch[IMAGE][row], others[IMAGE][row]
        share = chosen.blended[row]
        pixels[row] = np.rint(own + share * (other.astype(np.float32) - own)) if share else own
        pixels[row, top:bottom, left:right] = other[top:bottom, left:right]

    threads.for_each_image(pixels, change)
    return batch | {IMAGE: pixels, OTHER_LABEL: others[LABEL].copy(), OTHER_SHARE: chosen.shares}
