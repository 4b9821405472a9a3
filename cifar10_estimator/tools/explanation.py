"""evaluate --report: gathers all that the page shows."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator import console
from cifar10_estimator.errors import UserError
from cifar10_estimator.reporting import page
from cifar10_estimator.reporting.figures import title_of
from cifar10_estimator.reporting.metrics_file import MetricsFile
from cifar10_estimator.tasks.contract import LOGITS, Chart, Mistake, Series
from cifar10_estimator.tasks.single_label_scores import confusion_pairs
from cifar10_estimator.tools.evaluation import Evaluation
from cifar10_estimator.tools.findings import findings
from cifar10_estimator.tools.job_data import JobData

logger = logging.getLogger(__name__)

_MAPPED, _CELLS = 12, 6  # mistakes, and the cells along each side of their maps


def _training_curves(evaluation: Evaluation) -> Iterator[Chart]:
    rows = MetricsFile(evaluation.trained.job_dir.path, evaluation.metric).read()
    for column in ("loss", evaluation.metric.name):
        series = []
        for subset in ("train", "validation"):
            points = [(row["step"], row[column]) for row in rows if row["subset"] == subset and row[column] is not None]
            if points:
                series.append(Series(subset, np.array(points)))
        if sum(len(each.points) for each in series) > 1:
            yield Chart(f"The {title_of(column)} during training", "step", title_of(column), series)


def _heat(evaluation: Evaluation, image: np.ndarray, mistake: Mistake) -> np.ndarray:
    """By cell, how far the logit moves when that part is covered (Zeiler and Fergus 2014). It fits any model."""
    trained, corners = evaluation.trained, list(itertools.product(range(_CELLS - 1), repeat=2))
    rows, columns = (np.linspace(0, side, _CELLS + 1).round().astype(int) for side in image.shape[:2])
    images = np.repeat(image[None], len(corners) + 1, 0)
    for covered, (top, left) in zip(images[1:], corners):
        covered[rows[top] : rows[top + 2], columns[left] : columns[left + 2]] = image.mean((0, 1))
    batches = np.array_split(images, math.ceil(len(images) / trained.runtime.config.eval_batch_size))
    logits = np.concatenate([trained.runtime.rough(trained.weights, batch)[LOGITS] for batch in batches])
    if trained.model.task.has_classes:  # only a class's lead over the others counts
        logits = logits - logits.mean(1, keepdims=True)
    sums, counts = np.zeros((2, _CELLS, _CELLS))
    for (top, left), logit in zip(corners, logits[1:, mistake.output]):
        sums[top : top + 2, left : left + 2] += abs(logit - logits[0, mistake.output])
        counts[top : top + 2, left : left + 2] += 1
    return sums / counts


def _mistakes(evaluation: Evaluation) -> Iterator[dict[str, Any]]:
    mapped = evaluation.mistakes[:_MAPPED]
    with console.ProgressBar("Making heat maps", len(mapped)) as progress:
        for mistake, said in zip(mapped, evaluation.summary["worst_mistakes"]):
            (image,) = evaluation.examples.read(np.array([mistake.position]))
            yield said | {"image": page.embedded(image), "map": page.embedded(image, _heat(evaluation, image, mistake))}
            progress.update()


def write_report(evaluation: Evaluation, own_data: Callable[[], JobData], path: Path) -> None:
    """`own_data` is the job's, which may be gone."""
    trained, pairs = evaluation.trained, confusion_pairs(evaluation.metrics)
    try:
        about_data = findings(own_data().drawn, evaluation.unseen, trained.job_dir)
    except UserError as error:
        logger.warning(f"the report says nothing of the job's own images. {error}")
        about_data = {}
    page.write(
        path,
        model=trained.runtime.config.model,
        job=trained.job_dir,
        data=console.shown(evaluation.data_name),
        summary=evaluation.summary,
        metric=evaluation.metric,
        constant=trained.model.task.constant,
        notes=list(filter(None, (evaluation.unseen.note, evaluation.unseen.caveat))),
        charts=[*_training_curves(evaluation), *evaluation.evaluator.charts()],
        confusion=None if pairs is None else page.confusion(pairs, trained.runtime.data.class_names),
        mistakes=list(_mistakes(evaluation)),
        **about_data,
    )
    logger.info(f"Wrote the report to {path}.")
