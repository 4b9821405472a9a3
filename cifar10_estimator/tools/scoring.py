"""Ranks examples by gradient norm (Paul et al. 2021, arXiv 2107.07075). Wrong labels come out on top."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator import console
from cifar10_estimator.compat import tf
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import replacing, write_csv
from cifar10_estimator.models.adapters import ClassifierModel
from cifar10_estimator.per_example.methods import per_example_gradient_norms
from cifar10_estimator.reporting import pictures
from cifar10_estimator.tasks.contract import LOGITS
from cifar10_estimator.tasks.single_label import CLASSES
from cifar10_estimator.tools.job import TrainedJob
from cifar10_estimator.towers.devices import prepare_eager

logger = logging.getLogger(__name__)


def score(job: TrainedJob, subset: str, output: Path, shown: int, method: str, memory_mb: float) -> None:
    trained, devices = job.trained, job.trained.runtime.devices
    model, names, batch = trained.model, job.class_names, job.config.eval_batch_size
    if not isinstance(model, ClassifierModel):
        held = (
            "a Keras model, which `gradients` cannot follow"
            if model.task.best
            else "a GAN, which has no labels to score"
        )
        raise UserError(f"This job holds {held}; give the --job-dir of a classifier in our layers.")
    if not model.task.has_classes:
        raise UserError("`gradients` is for one class for each image; give the --job-dir of such a classifier.")
    examples = job.data.drawn.subsets[subset]
    prepare_eager(devices)
    weights = {name: tf.constant(value) for name, value in trained.weights_with_masks().items()}

    settings: dict[str, Any] = {"method": method, "memory_mb": memory_mb, "devices": devices.towers}
    norms_of = tf.function(
        lambda *given: per_example_gradient_norms(model.architecture, *given, **settings), autograph=False
    )
    results, evaluator = [], model.task.evaluator()
    with console.ProgressBar("Scoring", len(examples)) as progress:
        for start, images in zip(range(0, len(examples), batch), examples.batches(batch)):
            labels = examples.labels[start : start + batch]
            found = trained.runtime.predictor()(trained.weights, images)
            results.append([found[CLASSES], evaluator.update(found[LOGITS], labels), norms_of(weights, images, labels)])
            progress.update(len(labels))
    predicted, losses, norms = map(np.concatenate, zip(*results))
    order = np.argsort(-norms, kind="stable")
    truths, said = (np.array(names, object)[numbers] for numbers in (examples.labels, predicted))
    rows = ((examples.ids[i], truths[i], said[i], f"{losses[i]:.6g}", f"{norms[i]:.6g}") for i in order)
    write_csv(output, ("id", "label", "predicted", "loss", "gradient_norm"), rows)
    top = order[:shown]
    sheet = output.with_suffix(".top.png" if output.suffix == ".png" else ".png")
    captions = [
        f"{examples.ids[i][-16:] if examples.ids[i][-16:].isascii() else f'rank {rank}'}\n"
        f"label {pictures.class_caption(names, examples.labels[i])}\n"
        f"model {pictures.class_caption(names, predicted[i])}"
        for rank, i in enumerate(top, 1)
    ]
    with replacing(sheet) as scratch:
        pictures.sheet(examples.read(top), captions).save(scratch)
    logger.info(f"Ranked {len(examples):,} examples in {output}; the top {len(top)} are pictured in {sheet}.")
    if key := pictures.class_key(names, [*examples.labels[top], *predicted[top]]):
        logger.info(f"In that picture, {', '.join(f'{caption} is {name}' for caption, name in key)}.")
