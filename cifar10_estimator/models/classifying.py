"""What every model with a head shares, whatever its layers: its outputs, over views of each image, and its export."""

from collections.abc import Callable, Mapping

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import Views
from cifar10_estimator.data.contract import IMAGE
from cifar10_estimator.models.contract import DEFAULT_SIGNATURE, ENCODED_IMAGE, Context, Model, Signature, WeightSpec

EMBEDDINGS = "embeddings"
Classify = Callable[[Tensor], tuple[Tensor, Tensor | None]]  # images → logits, and embeddings if it has any


def embeddings_of(last_dense: tuple[Tensor, Tensor] | None, scores: Tensor) -> Tensor | None:
    """What the last dense layer took, given its input and output, if that layer is the one that makes the scores."""
    return last_dense[0] if last_dense and last_dense[1].shape[1:] == scores.shape[1:] else None


def last_layer(weights: Mapping[str, WeightSpec]) -> list[str]:
    """For a model that declares no head: the weights of the last layer that has a matrix."""
    layers = [name.rpartition("/")[0] or name for name, spec in weights.items() if len(spec.shape) > 1][-1:]
    return [name for name in weights if name in layers or name.rpartition("/")[0] in layers]


def signatures_of(model: Model, has_embeddings: bool) -> dict[str, Signature]:
    with tf.Graph().as_default():
        outputs = tuple(model.task.predictions(tf.zeros([1, model.task.outputs])))
    if has_embeddings:
        outputs += (EMBEDDINGS,)
    return {
        DEFAULT_SIGNATURE: Signature({IMAGE: tf.TensorSpec((None, *model.shape), tf.uint8)}, outputs),
        "serving_bytes": Signature({ENCODED_IMAGE: tf.TensorSpec([None], tf.string)}, outputs),
    }


def _views(images: Tensor, kind: Views) -> list[Tensor]:
    views = [images]
    if kind in (Views.SHIFT, Views.FLIP_SHIFT):
        rows, columns = images.shape[1:3]
        padded = tf.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "SYMMETRIC")
        views += [padded[:, :rows, :columns], padded[:, 2:, 2:]]
    if kind in (Views.FLIP, Views.FLIP_SHIFT):
        views += [tf.reverse(view, [2]) for view in views]
    return views


def outputs_over_views(
    model: Model, classify: Classify, images: Tensor, kind: str, context: Context
) -> dict[str, Tensor]:
    """Test-time augmentation. Per-example gradients are always of the image as it is."""
    if kind == Views.NONE or context.unfused:
        logits, embeddings = classify(images)
    else:
        views = _views(tf.cast(images, tf.float32), Views(kind))
        logits, embeddings = (
            None if each is None else tf.reduce_mean(tf.reshape(each, [len(views), -1, each.shape[1]]), 0)
            for each in classify(tf.concat(views, 0))
        )
    return model.task.predictions(logits) | (
        {} if embeddings is None else {EMBEDDINGS: tf.cast(embeddings, tf.float32)}
    )
