"""What may follow any --preprocessing: a policy, random erasing, and the mixing of two examples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cifar10_estimator.data import threads
from cifar10_estimator.data.batching.augment import Draws
from cifar10_estimator.data.contract import IMAGE, LABEL, OTHER_LABEL, OTHER_SHARE, Batch

_ERASED_AREA, _ERASED_ASPECT = (0.02, 1 / 3), 3.3
# A box takes a stretch of this from a drawn place on, so the host and a device fill it alike.
NOISE = np.random.default_rng(0).integers(0, 256, 2**16, np.uint8)


def erased_boxes(draws: Draws, sides: Sequence[int], probability: float) -> tuple[np.ndarray, np.ndarray]:
    """Each example's top, left, bottom and right, which may enclose nothing, and where its part of NOISE begins."""
    chance, area, aspect, down, across, start = draws.uniform("erasing", 6).T
    lengths = np.array(sides)
    side = np.sqrt(np.interp(area, (0, 1), _ERASED_AREA) * lengths.prod())
    stretch = _ERASED_ASPECT ** (aspect - 0.5)
    sizes = np.clip(np.rint(np.c_[side * stretch, side / stretch]), 1, lengths).astype(int)
    corners = ((lengths - sizes + 1) * np.c_[down, across]).astype(int)
    sizes[chance >= probability] = 0
    return np.c_[corners, corners + sizes], (start * len(NOISE)).astype(int)


def erase(batch: Batch, draws: Draws, probability: float) -> Batch:
    """Zhong et al. 2017 (arXiv 1708.04896): a rectangle of the image becomes noise."""
    pixels = batch[IMAGE]
    boxes, starts = erased_boxes(draws, pixels.shape[1:3], probability)
    for image, (top, left, bottom, right), start in zip(pixels, boxes.tolist(), starts.tolist()):
        if (part := image[top:bottom, left:right]).size:
            part[...] = NOISE.take(np.arange(start, start + part.size), mode="wrap").reshape(part.shape)
    return batch


class Mixture(NamedTuple):
    """How much each example takes of its partner: all over, or within a box."""

    blended: np.ndarray  # 0 where a box is pasted in
    boxes: np.ndarray  # top, left, bottom and right; all 0 where the two are blended
    shares: np.ndarray


def mixture(draws: Draws, sides: Sequence[int], mixup: float, cutmix: float) -> Mixture:
    """`mixup` and `cutmix` are their alphas. With both, each example gets one of the two."""
    drawn = draws.uniform("mixing", 3)
    if mixup and cutmix:
        blends = drawn[:, 0] < 0.5
        shares = np.where(blends, draws.beta("mixup", mixup), draws.beta("cutmix", cutmix))
    else:
        blends = np.full(len(drawn), bool(mixup))
        shares = draws.beta("mixing share", mixup or cutmix)
    centres, half_sides = drawn[:, 1:], np.sqrt(shares)[:, None] / 2
    edges = np.c_[centres - half_sides, centres + half_sides].clip(0, 1)
    boxes = np.rint(edges * [*sides, *sides]).astype(int)
    boxes[blends] = 0
    pasted = (boxes[:, 2:] - boxes[:, :2]).prod(1) / np.prod(sides)
    return Mixture(
        np.where(blends, shares, 0).astype(np.float32), boxes, np.where(blends, shares, pasted).astype(np.float32)
    )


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
