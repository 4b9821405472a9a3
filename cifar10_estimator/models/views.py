"""Test-time augmentation: a classifier's outputs, averaged over several views of each image."""

from collections.abc import Callable

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import Views
from cifar10_estimator.models.classification import inference_outputs
from cifar10_estimator.models.contract import Context

Classify = Callable[[Tensor], tuple[Tensor, Tensor | None]]  # images → logits, and embeddings if it has any


def _views(images: Tensor, kind: Views) -> list[Tensor]:
    views = [images]
    if kind in (Views.SHIFT, Views.FLIP_SHIFT):
        rows, columns = images.shape[1:3]
        padded = tf.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "SYMMETRIC")
        views += [padded[:, :rows, :columns], padded[:, 2:, 2:]]
    if kind in (Views.FLIP, Views.FLIP_SHIFT):
        views += [tf.reverse(view, [2]) for view in views]
    return views


def outputs_over_views(classify: Classify, images: Tensor, kind: str, context: Context) -> dict[str, Tensor]:
    """Per-example gradients are always of the image as it is."""
    if kind == Views.NONE or context.unfused:
        return inference_outputs(*classify(images))
    views = _views(tf.cast(images, tf.float32), Views(kind))
    logits, embeddings = classify(tf.concat(views, 0))

    def averaged(values: Tensor) -> Tensor:
        return tf.reduce_mean(tf.reshape(values, [len(views), -1, values.shape[1]]), 0)

    return inference_outputs(averaged(logits), None if embeddings is None else averaged(embeddings))
