"""What all peers share: the recipe, the flags, and the TensorFlow peers' input."""

import argparse
from typing import Any

BATCH, RATE, MOMENTUM, WEIGHT_DECAY, NORM_DECAY, EPSILON = 128, 0.1, 0.9, 2e-4, 0.997, 1e-5
IMAGENET_BATCH = 32


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data-dir", required=True)
    parser.add_argument("--num-layers", type=int, default=20)
    parser.add_argument("--towers", type=int, default=1)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--one-batch", action="store_true", help="repeat one batch, and so do no input work")
    parser.add_argument("--steps-per-execution", type=int, default=1)
    parser.add_argument("--predict", action="store_true", help="Keras: infer, and do not train")
    return parser.parse_args()


def blocks(num_layers: int) -> list[tuple[int, int]]:
    """Each block's channels and stride."""
    count = (num_layers - 2) // 6
    return [(width, 2 if width > 16 and not i else 1) for width in (16, 32, 64) for i in range(count)]


def per_example_input(data_dir: str, cache: bool) -> Any:
    """Parses and augments one example at a time. `cache` keeps the parsed ones, as tf.data's guide advises."""
    import tensorflow as tf

    def parse(record: Any) -> Any:
        schema = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
        example = tf.io.parse_single_example(record, schema)
        planes = tf.reshape(tf.io.decode_raw(example["image"], tf.uint8), [3, 32, 32])
        return tf.transpose(planes, [1, 2, 0]), tf.cast(example["label"], tf.int32)

    def augment(image: Any, label: Any) -> Any:
        padded = tf.image.resize_with_crop_or_pad(tf.cast(image, tf.float32), 40, 40)
        return tf.image.random_flip_left_right(tf.image.random_crop(padded, [32, 32, 3])) / 128 - 1, label

    data = tf.data.TFRecordDataset(f"{data_dir}/train.tfrecords").map(parse, tf.data.AUTOTUNE)
    # One pass that fits the shuffle buffer fills the cache before the timed steps.
    data = data.cache().shuffle(40_000) if cache else data.shuffle(16_000)
    return data.repeat().map(augment, tf.data.AUTOTUNE).batch(BATCH, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
