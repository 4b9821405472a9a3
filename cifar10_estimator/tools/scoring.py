"""Ranks examples by gradient norm (Paul et al. 2021, arXiv 2107.07075). Wrong labels come out on top."""

import logging
from pathlib import Path

import numpy as np

from cifar10_estimator import console
from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import replacing, write_csv
from cifar10_estimator.models.adapters import ClassifierModel
from cifar10_estimator.models.classification import cross_entropy
from cifar10_estimator.per_example.methods import per_example_gradient_norms
from cifar10_estimator.reporting import pictures
from cifar10_estimator.tools.trained import TrainedModel
from cifar10_estimator.towers.devices import prepare_eager

logger = logging.getLogger(__name__)


def score(trained: TrainedModel, subset: str, output: Path, shown: int, method: str, memory_mb: float) -> None:
    model, names, batch = trained.model, trained.data.class_names, trained.config.eval_batch_size
    if not isinstance(model, ClassifierModel):
        held = (
            "a GAN, which has no labels to score" if model.is_gan else "a Keras model, which `gradients` cannot follow"
        )
        raise UserError(f"This job holds {held}; give the --job-dir of a classifier in our layers.")
    examples = trained.subset(subset)
    prepare_eager(trained.devices)
    weights = {name: tf.constant(value) for name, value in trained.weights_with_masks().items()}

    @tf.function(autograph=False)
    def measure(weights: dict[str, Tensor], images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = trained.classifier.logits(weights, images)
        norms = per_example_gradient_norms(
            model.architecture,
            weights,
            images,
            labels,
            method=method,
            memory_mb=memory_mb,
            devices=trained.devices.towers,
        )
        return tf.argmax(logits, 1), cross_entropy(logits, labels), norms

    results, status = [], console.StatusLine(quiet_at_first=True)
    for start in range(0, len(examples), batch):
        positions = np.arange(start, min(start + batch, len(examples)))
        results.append([t.numpy() for t in measure(weights, examples.read(positions), examples.labels[positions])])
        status.show(f"Scoring: {positions[-1] + 1:,} of {len(examples):,}")
    predicted, losses, norms = map(np.concatenate, zip(*results))
    order = np.argsort(-norms, kind="stable")
    rows = ((examples.id_of(i), examples.labels[i], predicted[i], f"{losses[i]:.6g}", f"{norms[i]:.6g}") for i in order)
    write_csv(output, ("id", "label", "predicted", "loss", "gradient_norm"), rows)
    top, sheet = order[:shown], output.with_suffix(".top.png" if output.suffix == ".png" else ".png")
    captions = [
        f"{examples.id_of(i)[-16:] if examples.id_of(i)[-16:].isascii() else f'rank {rank}'}\n"
        f"label {pictures.class_caption(names, examples.labels[i])}\n"
        f"model {pictures.class_caption(names, predicted[i])}"
        for rank, i in enumerate(top, 1)
    ]
    with replacing(sheet) as scratch:
        pictures.sheet(examples.read(top), captions).save(scratch)
    logger.info(f"Ranked {len(examples):,} examples in {output}; the top {len(top)} are pictured in {sheet}.")
    if key := pictures.class_key(names, [*examples.labels[top], *predicted[top]]):
        logger.info(f"In that picture, {', '.join(f'{caption} is {name}' for caption, name in key)}.")
