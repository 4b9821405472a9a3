"""evaluate --report: gathers all that the page shows."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator import console
from cifar10_estimator.config.choices import Subset
from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.labels import texts
from cifar10_estimator.errors import UserError
from cifar10_estimator.probing.neighbours import has_embeddings, near_duplicates
from cifar10_estimator.reporting import page
from cifar10_estimator.reporting.charts import Chart, Series
from cifar10_estimator.reporting.figures import title_of
from cifar10_estimator.reporting.metrics_file import MetricsFile
from cifar10_estimator.tasks.contract import LOGITS, Mistake
from cifar10_estimator.tasks.regression_scores import NumberScores
from cifar10_estimator.tasks.single_label_scores import Scores, confusion_pairs
from cifar10_estimator.tools.evaluation import Evaluation

logger = logging.getLogger(__name__)

_MAPPED, _CELLS = 12, 6  # mistakes, and the cells along each side of their maps
_MOST_POINTS, _MOST_SCATTERS, _MOST_COPIES, _MOST_PICTURED = 1000, 6, 100, 24
_COMPARED, _COMPARED_FOR_EACH = 5000, 5  # training images: the larger of these


def _charts(evaluation: Evaluation) -> Iterator[Chart]:
    trained, evaluator = evaluation.trained, evaluation.evaluator
    file = MetricsFile(trained.job_dir.path, evaluation.metric)
    for column, title in enumerate(("loss", title_of(evaluation.metric.name))):
        series = [Series(name, np.array(own)) for name in ("train", "validation") if (own := file.curve(name, column))]
        if sum(len(each.points) for each in series) > 1:
            yield Chart(f"The {title} during training", "step", title, series)
    if isinstance(evaluator, Scores):
        perfect = Series("perfect", np.array([[0, 0], [1, 1]]), is_guide=True)
        found = Series("this model", evaluator.reliability()[:, 1:])
        yield Chart("Is its confidence deserved?", "confidence", "accuracy", [found, perfect])
        rows = evaluator.coverage([*np.linspace(0, 0.95, 20), 0.98, 0.99, 0.999])
        kept = Series("by --min-confidence", np.array([[row["coverage"], row["accuracy"]] for row in rows]))
        yield Chart("Leaving doubtful images out", "share of images labelled", "accuracy", [kept])
    if isinstance(evaluator, NumberScores):
        pairs = evaluator.pairs[evaluation.examples.spread(_MOST_POINTS)]
        for column, name in enumerate(trained.data.class_names[:_MOST_SCATTERS]):
            points = pairs[..., column]
            perfect = Series("perfect", np.array([[points.min()] * 2, [points.max()] * 2]), is_guide=True)
            yield Chart(name, "true", "predicted", [Series("an image", points, is_line=False), perfect])


def _heat(evaluation: Evaluation, image: np.ndarray, mistake: Mistake) -> np.ndarray:
    """By cell, how far the logit moves when that part is covered (Zeiler and Fergus 2014). It fits any model."""
    trained, corners = evaluation.trained, list(itertools.product(range(_CELLS - 1), repeat=2))
    rows, columns = (np.linspace(0, side, _CELLS + 1).round().astype(int) for side in image.shape[:2])
    images = np.repeat(image[None], len(corners) + 1, 0)
    for covered, (top, left) in zip(images[1:], corners):
        covered[rows[top] : rows[top + 2], columns[left] : columns[left + 2]] = image.mean((0, 1))
    batches = np.array_split(images, -(-len(images) // trained.config.eval_batch_size))
    logits = np.concatenate([trained.quick(trained.weights, batch)[LOGITS] for batch in batches])
    if mistake.probability is not None:  # only a class's lead over the others counts
        logits = logits - logits.mean(1, keepdims=True)
    sums, counts = np.zeros((2, _CELLS, _CELLS))
    for (top, left), logit in zip(corners, logits[1:, mistake.output]):
        sums[top : top + 2, left : left + 2] += abs(logit - logits[0, mistake.output])
        counts[top : top + 2, left : left + 2] += 1
    return sums / counts


def _mistakes(evaluation: Evaluation) -> Iterator[dict[str, Any]]:
    status = console.StatusLine(quiet_at_first=True)
    for number, (mistake, said) in enumerate(zip(evaluation.mistakes[:_MAPPED], evaluation.summary["worst_mistakes"])):
        status.show(f"Heat maps: {number} of {min(_MAPPED, len(evaluation.mistakes))}")
        (image,) = evaluation.examples.read(np.array([mistake.position]))
        yield said | {"image": page.embedded(image), "map": page.embedded(image, _heat(evaluation, image, mistake))}


def _copies(data: DataSet) -> dict[str, Any]:
    """Identical files in two subsets, or with two labels."""
    if not (listing := data.listing({name: data.readable(own) for name, own in data.given.items()})):
        return {}
    firsts = listing.originals()
    found = np.flatnonzero((listing.subsets != listing.subsets[firsts]) | (listing.labels != listing.labels[firsts]))
    pairs = [
        [(listing.name_of(at), listing.labels[at]) for at in (copy, firsts[copy])] for copy in found[:_MOST_COPIES]
    ]
    return {"copies": pairs, "copy_count": len(found)}


def _near_duplicates(evaluation: Evaluation, data: DataSet) -> dict[str, Any]:
    trained, examples = evaluation.trained, evaluation.examples
    if evaluation.subset == Subset.TRAIN or not has_embeddings(trained.model):
        return {}
    whole = data.subsets[trained.config.train_subset]
    train = whole.select(whole.spread(max(_COMPARED, _COMPARED_FOR_EACH * len(examples))))
    pairs = near_duplicates(examples, train, trained.features)
    pictured = [
        [
            (
                own.id_of(at),
                texts(own.labels[[at]], trained.data.class_names)[0],
                page.embedded(own.read(np.array([at]))[0]),
            )
            for own, at in zip((examples, train), pair)
        ]
        for pair in pairs[:_MOST_PICTURED]
    ]
    named = [(examples.id_of(own), train.id_of(other)) for own, other in pairs[_MOST_PICTURED:]]
    return {"near": pictured, "more_near": named, "compared": len(train), "trained": len(whole)}


def write_report(evaluation: Evaluation, path: Path) -> None:
    trained, pairs = evaluation.trained, confusion_pairs(evaluation.metrics)
    try:
        duplicates = _copies(trained.own_data) | _near_duplicates(evaluation, trained.own_data)
    except UserError as error:
        logger.warning(f"the report does not look for duplicates. {error}")
        duplicates = {}
    page.write(
        path,
        model=trained.config.model,
        job=trained.job_dir,
        data=console.shown(trained.config.data_dir),
        summary=evaluation.summary,
        metric=evaluation.metric,
        interval=evaluation.evaluator.interval(),
        notes=list(filter(None, (evaluation.unseen.note, evaluation.unseen.caveat))),
        charts=list(_charts(evaluation)),
        confusion=None if pairs is None else page.confusion(pairs, trained.data.class_names),
        mistakes=list(_mistakes(evaluation)),
        duplicates=duplicates,
    )
