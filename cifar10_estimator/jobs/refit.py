"""refit.npz: a probe's head as fitted to the held-out images too, and the logits that it is judged by.

The checkpoint of step 0 keeps the head of the training images alone. So a run that goes on from it can be validated.
"""

from typing import NamedTuple

import numpy as np

from cifar10_estimator.arrays import npz
from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.subsets.unseen import Seen, Unseen, unseen_subsets
from cifar10_estimator.jobs.arrays_file import read_arrays
from cifar10_estimator.jobs.directory import REFIT_FILE, JobDirectory
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.contract import Model, Values
from cifar10_estimator.towers.variables import GLOBAL_STEP


class OutOfFold(NamedTuple):
    """A row for each image that has logits from a head that was fitted without its fold."""

    digests: np.ndarray
    labels: np.ndarray
    logits: np.ndarray
    folds: np.ndarray
    calibrates: np.ndarray  # whether the calibration is fitted to it
    judges: np.ndarray  # whether it counts in the job's score. None does, if there is a test set

    def select(self, rows: np.ndarray) -> "OutOfFold":
        return OutOfFold(*(column[rows] for column in self))

    def has(self, examples: Examples) -> bool:
        return bool(np.isin(examples.index.digests, self.digests).all())

    def of(self, examples: Examples) -> "OutOfFold":
        """It must have them all."""
        order = np.argsort(self.digests)
        return self.select(order[np.searchsorted(self.digests[order], examples.index.digests)])


class Refit(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray
    seen: Seen  # all that it was fitted to
    out_of_fold: OutOfFold

    def applied(self, model: Model, stored: Values) -> Values:
        """To the checkpoint of step 0."""
        head = dict(zip(model.head, (self.kernel, self.bias)))
        return inference_weights(model, stored) | head | {GLOBAL_STEP: stored[GLOBAL_STEP]}

    def _looked_up(self, unseen: Unseen) -> Unseen:
        """In the order of their folds."""
        order = np.argsort(self.out_of_fold.of(unseen.examples).folds, kind="stable")
        return unseen._replace(examples=unseen.examples.select(order), rest=None, is_out_of_fold=True)

    def to_score(self, dataset: DataSet, subset: str, seen: Seen) -> Unseen:
        """`seen` is what went into the checkpoint."""
        known, index = self.out_of_fold, dataset.index
        if subset == "eval" and known.judges.any() and not dataset.has_own_test:
            judging = np.isin(index.digests, known.digests[known.judges])
            return self._looked_up(Unseen(Examples(index.select(judging), dataset.pixels)))
        if known.has((unseen := unseen_subsets(dataset, seen)[subset]).examples):
            return self._looked_up(unseen)
        return unseen_subsets(dataset, seen | self.seen)[subset]


def write_refit(job_dir: JobDirectory, refit: Refit) -> None:
    seen = {"trained": refit.seen.trained, "trained_groups": refit.seen.trained_groups}
    npz.write(job_dir / REFIT_FILE, {"kernel": refit.kernel, "bias": refit.bias, **seen, **refit.out_of_fold._asdict()})


def read_refit(job_dir: JobDirectory) -> Refit | None:
    stored = read_arrays(
        job_dir / REFIT_FILE,
        ["kernel", "bias", "trained", "trained_groups", *OutOfFold._fields],
        "restore it, or delete it",
    )
    if stored is None:
        return None
    seen = Seen(stored["trained"], trained_groups=stored["trained_groups"])
    return Refit(stored["kernel"], stored["bias"], seen, OutOfFold(*(stored[name] for name in OutOfFold._fields)))
