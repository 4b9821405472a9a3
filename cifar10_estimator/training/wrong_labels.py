"""likely-wrong-labels.csv: the labels that a model which never saw them disagrees with most."""

import logging

import numpy as np

from cifar10_estimator.data.examples import Examples
from cifar10_estimator.errors import counted
from cifar10_estimator.jobs import wrong_labels_file
from cifar10_estimator.jobs.directory import WRONG_LABELS_FILE
from cifar10_estimator.jobs.refit import OutOfFold
from cifar10_estimator.jobs.wrong_labels_file import Doubted
from cifar10_estimator.tasks.contract import Calibration, Task, scored
from cifar10_estimator.training.plan import Plan

logger = logging.getLogger(__name__)


def _doubted(task: Task, examples: Examples, logits: np.ndarray) -> list[Doubted]:
    index, doubts = examples.index, task.doubts(logits, examples.labels)
    rows = np.flatnonzero(doubts.is_doubted)
    given, suggested = (index.kind.texts(labels[rows], index.names) for labels in (index.labels, doubts.suggested))
    return list(map(Doubted, index.ids[rows], index.subsets[rows], given, suggested, doubts.strength[rows].tolist()))


def write_wrong_labels(plan: Plan, known: OutOfFold, test: Examples, test_logits: np.ndarray | None) -> None:
    """`test_logits` are the job's calibrated ones, unless the test images have out-of-fold logits too."""
    task, index = plan.model.task, plan.dataset.index
    folded = Examples(index.select(np.isin(index.digests, known.digests)), plan.dataset.pixels)
    temperature = Calibration.of(scored(task, [known.logits], known.labels).metrics()).temperature or 1
    rows = _doubted(task, folded, known.of(folded).logits / temperature)
    if test_logits is not None and (is_other := ~np.isin(test.index.digests, known.digests)).any():
        rows += _doubted(task, test.select(is_other), test_logits[is_other])
    wrong_labels_file.write(plan.job_dir, sorted(rows, key=lambda row: -row.doubt))
    logger.info(
        f"Listed {counted(len(rows), 'doubtful label')} in {plan.job_dir / WRONG_LABELS_FILE}, the most doubtful first."
    )
