"""The training images that networks are tried on, before one is chosen. They do not count in the job's score."""

import math

import numpy as np

from cifar10_estimator.config.choices import Subset
from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.subsets.by_groups import folds_by_group

PARTS = 6
_LEAST, _OF_A_CLASS, _SHARE, _MOST = 600, 10, 0.1, 5000  # images
_MOST_SHARE_WITHOUT_TEST = 0.6  # the rest is left for the score


def parts_of_sample(dataset: DataSet) -> np.ndarray:
    """For each training image, a number that is below PARTS if it is in the sample.

    Each part has whole groups, and its share of every class. Nothing here depends on the seed.
    """
    index = dataset.subsets[Subset.TRAIN].index
    wanted = min(max(_LEAST, _OF_A_CLASS * len(index.names), _SHARE * len(index)), _MOST)
    share = min(wanted / len(index), 1 if dataset.has_own_test else _MOST_SHARE_WITHOUT_TEST)
    return folds_by_group(index.kind.strata(index.labels), index.group_keys(), math.floor(PARTS / share))
