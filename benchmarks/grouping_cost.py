"""The time and memory of a search for look-alikes: python -m benchmarks.grouping_cost IMAGES

The embeddings have 768 numbers. They and the thumbnails are drawn in 100 classes, as five shots of each subject.
"""

import resource
import sys
import time

import numpy as np

from cifar10_estimator.data.grouping.finding import with_found_groups
from cifar10_estimator.data.grouping.looks import Looks
from cifar10_estimator.data.index import Index
from cifar10_estimator.data.label_kinds import CLASSES

SHOTS, CLASS_COUNT = 5, 100


def drawn(rng: np.random.Generator, classes: np.ndarray, width: int) -> np.ndarray:
    """Subjects differ along 48 directions, and their shots by a third as much."""
    subjects = rng.normal(size=(CLASS_COUNT, 48))[classes[::SHOTS]] + rng.normal(size=(len(classes) // SHOTS, 48))
    shots = np.repeat(subjects, SHOTS, 0) + rng.normal(0, 1 / 3, (len(classes), 48))
    return np.float32(shots) @ rng.standard_normal((48, width), np.float32)


def main(count: int) -> None:
    rng, subjects = np.random.default_rng(0), np.arange(count) // SHOTS
    classes, digests = np.int32(subjects % CLASS_COUNT), rng.integers(1, 2**63, count, np.uint64)
    ids = [f"{own}/IMG_{digest}.jpg" for own, digest in zip(classes, digests)]
    index = Index.of(CLASSES, list(map(str, range(CLASS_COUNT))), ids, classes, digests=digests)
    thumbnails = np.uint8((128 + 3 * drawn(rng, classes, 432)).clip(0, 255)).reshape(count, 12, 12, 3)
    looks = Looks(thumbnails, np.full(count, np.nan), drawn(rng, classes, 768))
    began = time.perf_counter()
    keys = with_found_groups(index, looks, index.subsets, np.zeros(count, bool)).group_keys().reshape(-1, SHOTS)
    print(
        f"{count:,} images took {time.perf_counter() - began:.0f} s, with a peak of "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB. {len(np.unique(keys)):,} groups were "
        f"found for {len(keys):,} subjects, and {(keys == keys[:, :1]).all(1).mean():.1%} of those are whole."
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
