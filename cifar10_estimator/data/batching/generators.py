"""What `np.random.default_rng(seed)` gives, for many seeds at once, on the host or on a device.

Erasing and mixing have a generator for each example, and making one takes longer than a GPU needs to train on a small
image. The generator is O'Neill's PCG64 behind NumPy's SeedSequence; NumPy promises to keep both as they are.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

STATE_WORDS = 8
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_MOST_BETA_TRIES = 12
_LOW_HALF, _HALF = np.uint64(2**32 - 1), np.uint64(32)


def _hasher(constant: int, multiplier: int) -> Callable[[np.ndarray], np.ndarray]:
    """Each call hashes by the next constant."""
    constants = itertools.pairwise(np.uint32(constant * multiplier**n % 2**32) for n in itertools.count())

    def hashed(words: np.ndarray) -> np.ndarray:
        before, after = next(constants)
        words = (words ^ before) * after
        return words ^ (words >> 16)

    return hashed


def seeds_of(draws: np.ndarray) -> np.ndarray:
    return (draws * 2**53).astype(np.uint64)


def states(seeds: np.ndarray) -> np.ndarray:
    """[seeds, STATE_WORDS] of 32 bits."""
    hashed = _hasher(0x43B0D7E5, 0x931E8875)
    pool = [hashed(words.astype(np.uint32)) for words in (seeds, seeds >> _HALF, 0 * seeds, 0 * seeds)]
    for source, target in itertools.permutations(range(4), 2):
        mixed = pool[target] * np.uint32(0xCA01F9DD) - hashed(pool[source]) * np.uint32(0x4973F715)
        pool[target] = mixed ^ (mixed >> 16)
    return np.stack(list(map(_hasher(0x8B51F9DD, 0x58F38DED), pool * 2)), 1)


@functools.lru_cache(4)
def _leaps(count: int) -> np.ndarray:
    """An output's state is the first state and the stream, each times a factor, plus a constant.

    This has the three by output, as [3, high and low 64 bits, count].
    """
    power, total, leaps = _MULTIPLIER, _MULTIPLIER + 1, []
    for _ in range(count):
        power = power * _MULTIPLIER % 2**128
        total += power
        leaps.append([divmod(each % 2**128, 2**64) for each in (power, 2 * total, total)])
    return np.array(leaps, np.uint64).transpose(1, 2, 0)


def outputs(words: Any, wanted: range, bitwise: Any = np) -> Any:
    """These of each generator's 64-bit outputs. `words` are `states` as uint64; a device passes `tf.bitwise`."""
    left, right = bitwise.left_shift, bitwise.right_shift
    *factors, (high, low) = _leaps(wanted.stop)[..., wanted.start :]
    carry, low = right(low, _HALF), low & _LOW_HALF  # the low 64 bits are summed in halves, so no carry is lost
    for first, (factor_high, factor_low) in zip((0, 4), factors):
        own = [words[:, first + n, None] for n in range(4)]  # the high 64 bits come first, and their low half first
        lower, upper = factor_low & _LOW_HALF, factor_low >> _HALF
        least, crossed = own[2] * lower, (own[2] * upper, own[3] * lower)
        high = (own[0] + left(own[1], _HALF)) * factor_low + (own[2] + left(own[3], _HALF)) * factor_high + high
        high += own[3] * upper + right(crossed[0], _HALF) + right(crossed[1], _HALF)
        carry = right(least, _HALF) + (crossed[0] & _LOW_HALF) + (crossed[1] & _LOW_HALF) + carry
        low = (least & _LOW_HALF) + low
    carry += right(low, _HALF)
    high += right(carry, _HALF)
    folded, turn = high ^ (left(carry, _HALF) + (low & _LOW_HALF)), right(high, np.uint64(58))
    return right(folded, turn) | left(folded, (np.uint64(64) - turn) & np.uint64(63))


def beta(seeds: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    """Each generator's first draw from Beta(alpha, alpha). Up to 1, NumPy draws it by Jöhnk's method."""
    drawn, words = np.full(len(seeds), np.nan), states(seeds).astype(np.uint64)
    left = np.flatnonzero((alphas >= 0.06) & (alphas <= 1))  # below that, a power may underflow
    for attempt in range(_MOST_BETA_TRIES):
        uniform = (outputs(words[left], range(2 * attempt, 2 * attempt + 2)) >> np.uint64(11)) * 2.0**-53
        one, other = (uniform ** (1 / alphas[left, None])).T
        is_taken = one + other <= 1
        drawn[left[is_taken]], left = (one / (one + other))[is_taken], left[~is_taken]
        if not len(left):
            break
    for row in np.flatnonzero(np.isnan(drawn)):
        drawn[row] = np.random.default_rng(int(seeds[row])).beta(alphas[row], alphas[row])
    return drawn
