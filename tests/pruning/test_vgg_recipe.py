import numpy as np
import pytest

from cifar10_estimator.compat import tf
from tests.helpers import command, result_of, save_v1, serve, slim_example, write_records

CONVOLUTIONS = {1: (2, 64), 2: (2, 128), 3: (3, 256), 4: (3, 512), 5: (3, 512)}


def slim_variables(rng):
    shapes, inputs = {}, 3
    for stage, (depth, channels) in CONVOLUTIONS.items():
        for number in range(1, depth + 1):
            shapes[f"conv{stage}/conv{stage}_{number}"], inputs = (3, 3, inputs, channels), channels
    shapes |= {"fc6": (7, 7, 512, 4096), "fc7": (1, 1, 4096, 4096), "fc8": (1, 1, 4096, 1000)}
    values = {}
    for name, shape in shapes.items():
        deviation = np.float32(np.sqrt(1.2 / np.prod(shape[:3])))
        values[f"vgg_16/{name}/weights"] = rng.standard_normal(shape, np.float32) * deviation
        values[f"vgg_16/{name}/biases"] = rng.standard_normal(shape[3], np.float32) / 10
    return values


def slim_probabilities(values, images):
    """All convolutions, as slim has it."""
    x = images - np.float32([123.68, 116.78, 103.94])
    for name in (name.removesuffix("/weights") for name in values if name.endswith("/weights")):
        x = (
            tf.nn.conv2d(x, values[f"{name}/weights"], 1, "VALID" if "fc" in name else "SAME")
            + values[f"{name}/biases"]
        )
        x = x if "fc8" in name else tf.nn.relu(x)
        x = tf.nn.max_pool2d(x, 2, 2, "VALID") if name.endswith(("1_2", "2_2", "3_3", "4_3", "5_3")) else x
    return tf.nn.softmax(x[:, 0, 0])


@pytest.mark.slow
def test_vgg16_prunes_from_a_slim_checkpoint_on_imagenet_style_records(tmp_path, capsys):
    rng = np.random.default_rng(0)
    values = slim_variables(rng)
    for name in ("train-00000-of-00001", "validation-00000-of-00001"):
        photos = rng.integers(0, 256, (2, 260, 300, 3), np.uint8)
        write_records(tmp_path / name, [slim_example(photo, label, "JPEG") for photo, label in zip(photos, (1, 1000))])
    flags = [f"--data-dir={tmp_path}", f"--job-dir={tmp_path}/job", "--train-steps=1", "--train-batch-size=2"]
    flags += [f"--warm-start-from={save_v1(tmp_path / 'vgg_16.ckpt', values)}", "--learning-rate=0"]
    command("--recipe=prune_vgg16", *flags)
    assert "loaded 32 of 32" in capsys.readouterr().err
    result = result_of(tmp_path / "job")
    assert result["sparsity"] == pytest.approx(0.8, abs=1e-4)
    for name in (name for name in values if name.endswith("/weights")):
        magnitudes, dropped = np.abs(values[name]), values[name].size - round(0.2 * values[name].size)
        values[name] *= magnitudes >= np.partition(magnitudes, dropped, None)[dropped]
    images = rng.integers(0, 256, (2, 224, 224, 3), np.uint8)
    served = serve(result["export_dir"], image=images[:1])["probabilities"]
    np.testing.assert_allclose(served, slim_probabilities(values, images)[:1], rtol=1e-3)
