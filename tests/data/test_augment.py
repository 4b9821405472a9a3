"""Each --preprocessing against the same change made in NumPy, one image at a time."""

import numpy as np
import pytest

from cifar10_estimator.data.batching import augment, on_host

TOP, LEFT, MIRROR, BRIGHTNESS, CONTRAST, SATURATION = 0, 1, 2, 5, 6, 7


def flipped(image, draws):
    return image[:, ::-1] if draws[MIRROR] < 0.5 else image


def shifted(image, draws):
    rows, columns, _ = image.shape
    most = max(1, min(rows, columns) // 8)
    top, left = (int(draws[column] * (2 * most + 1)) for column in (TOP, LEFT))
    return np.pad(image, [(most, most), (most, most), (0, 0)])[top : top + rows, left : left + columns]


def shifted_and_flipped(image, draws):
    return flipped(shifted(image, draws), draws)


def with_contrast(image, draws):
    image = shifted_and_flipped(image, draws)
    mean = image[4:-4, 4:-4].mean((0, 1))
    return mean + (image - mean) * (0.2 + 1.6 * draws[CONTRAST]) + 126 * draws[BRIGHTNESS] - 63


def with_saturation(image, draws):
    image = flipped(image, draws)
    grey = image.mean(2, keepdims=True)
    return grey + (image - grey) * (0.5 + draws[SATURATION]) + 64 * draws[BRIGHTNESS] - 32


@pytest.mark.parametrize(
    ("name", "reference", "shape"),
    [
        ("crop", shifted, (9, 20, 1)),
        ("crop_flip", shifted_and_flipped, (32, 32, 3)),
        ("crop_flip", shifted_and_flipped, (1, 2, 3)),
        ("photo", flipped, (21, 17, 3)),
        ("cifarnet", with_contrast, (32, 32, 3)),
        ("inception", with_saturation, (21, 17, 3)),
    ],
)
def test_a_batch_is_changed_as_its_images_are_one_by_one(name, reference, shape):
    rng = np.random.default_rng(0)
    images, draws = rng.integers(0, 256, (100, *shape), np.uint8), rng.random((100, augment.DRAWS))
    changed = on_host.run(getattr(augment, name).apply, images, draws)
    expected = np.clip([reference(image, row) for image, row in zip(images, draws)], 0, 255)
    assert changed.dtype == np.uint8
    np.testing.assert_allclose(changed, expected, atol=0.5001)  # rounded to the nearest level
