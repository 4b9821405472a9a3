"""JPEG records with `inception` preprocessing, beside plain tf.data: python -m benchmarks.photos [--records=FOLDER]

Without records, it makes 1,024 files of 500×375 pixels, ImageNet's usual size. `taskset` tries it on fewer cores.
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from cifar10_estimator import make_config, make_input_fn
from cifar10_estimator.compat import tf

BATCH, SIDE, ROUNDS, BATCHES = 64, 224, 9, 10
IMAGE, LABEL = "image/encoded", "image/class/label"


def write_photos(folder: Path, quality: int) -> None:
    """Noise at every scale, which compresses as a very detailed photo does."""
    rng = np.random.default_rng(0)

    def noise(cell: int, size: tuple[int, int]) -> np.ndarray:
        coarse = rng.integers(0, 256, (size[1] // cell + 1, size[0] // cell + 1, 3), np.uint8)
        return np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC), np.float32)

    for subset, count in (("train", 1024), ("validation", 8)):
        with tf.io.TFRecordWriter(str(folder / f"{subset}.tfrecord")) as writer:
            for number in range(count):
                size = (500, 375) if number % 4 else (375, 500)
                pixels = np.mean([noise(cell, size) for cell in (1, 3, 9, 27)], 0).astype(np.uint8)
                Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
                feature = {
                    IMAGE: {"bytes_list": {"value": [file.getvalue()]}},
                    LABEL: {"int64_list": {"value": [number % 2]}},
                }
                writer.write(tf.train.Example(features={"feature": feature}).SerializeToString())


def tensorflows_window(shape: tf.Tensor) -> tf.Tensor:
    """On average a third of the image."""
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        shape, tf.zeros([1, 0, 4]), min_object_covered=0, use_image_if_no_bounding_boxes=True
    )
    return tf.concat([corner[:2], size[:2]], 0)


def our_window(shape: tf.Tensor) -> tf.Tensor:
    """On average half of it."""
    sides, draws = tf.cast(shape[:2], tf.float32), tf.random.uniform([4])
    area = tf.reduce_prod(sides) * (0.05 + 0.95 * draws[0])
    size = tf.minimum(sides, tf.sqrt(area * (4 / 3) ** ((2 * draws[1] - 1) * [-1, 1])))
    return tf.cast(tf.concat([(sides - size) * draws[2:], size], 0), tf.int32)


def plain(folder: Path, window: Callable[[tf.Tensor], tf.Tensor]) -> tf.data.Dataset:
    """It does less than ours: no anti-aliasing, and no change of colour."""

    def load(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        schema = {IMAGE: tf.io.FixedLenFeature([], tf.string), LABEL: tf.io.FixedLenFeature([], tf.int64)}
        example = tf.io.parse_single_example(record, schema)
        file = example[IMAGE]
        image = tf.io.decode_and_crop_jpeg(file, window(tf.io.extract_jpeg_shape(file)), channels=3)
        return tf.image.random_flip_left_right(tf.image.resize(image, (SIDE, SIDE))), example[LABEL]

    records = tf.data.TFRecordDataset(sorted(map(str, folder.glob("*train*")))).shuffle(1024).repeat()
    return records.map(load, tf.data.AUTOTUNE).batch(BATCH).prefetch(2)


def compare(folder: Path) -> None:
    config = make_config(
        data_dir=folder, num_gpus=0, preprocessing="inception", train_batch_size=BATCH, num_layers=8, photo_cache_gb=0
    )
    pipelines = {
        "ours": iter(make_input_fn(config)()),
        "plain tf.data, crops of the same sizes": iter(plain(folder, our_window)),
        "plain tf.data, sample_distorted_bounding_box": iter(plain(folder, tensorflows_window)),
    }
    speeds: dict[str, list[float]] = {name: [] for name in pipelines}
    for _ in range(1 + ROUNDS):
        for name, batches in pipelines.items():
            time.sleep(1)  # the last pipeline is still prefetching
            for number in range(10 + BATCHES):
                if number == 10:  # by now, what was prefetched is used up
                    began = time.perf_counter()
                next(batches)
            speeds[name].append(BATCH * BATCHES / (time.perf_counter() - began))
    for name, (_, *each) in speeds.items():
        spread = f"{statistics.median(each):,.0f} images/s ({min(each):,.0f} to {max(each):,.0f})"
        print(f"{name}: {spread}; ours is {statistics.median(np.divide(speeds['ours'][1:], each)):.2f} times that")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path)
    parser.add_argument("--quality", type=int, default=95, help="of the files that it makes")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not flags.records:
            write_photos(Path(scratch), flags.quality)
            print(f"{Path(scratch, 'train.tfrecord').stat().st_size / 1024 / 1000:.0f} KB a file")
        compare(flags.records or Path(scratch))
