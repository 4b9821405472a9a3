"""--test-time-augmentation, against the plain export's outputs on views that NumPy makes."""

import json

import numpy as np
import pytest

from tests.helpers import cifar_batches, command, serve, with_slow

LABELS, PLANES = cifar_batches()["test_batch"]
IMAGES = PLANES.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
PADDED = np.pad(IMAGES, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
SHIFTED = [IMAGES, PADDED[:, :32, :32], PADDED[:, 2:, 2:]]
VIEWS = {
    "flip": [IMAGES, IMAGES[:, :, ::-1]],
    "shift": SHIFTED,
    "flip_shift": SHIFTED + [view[:, :, ::-1] for view in SHIFTED],
}


def averaged(job, kind, output="logits"):
    (export,) = (job / "export/final").iterdir()
    outputs = serve(export, image=np.concatenate(VIEWS[kind]))[output].reshape(len(VIEWS[kind]), len(IMAGES), -1)
    assert np.abs(outputs[0] - outputs.mean(0)).max() > 1e-3
    return outputs.mean(0)


def loss_of(logits):
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(LABELS)), LABELS])


@pytest.mark.parametrize("kind", with_slow(["flip_shift"], ["flip", "shift"]))
def test_evaluate_and_export_average_over_the_views(trained, kind, tmp_path, capsys):
    flags = f"--job-dir={trained}", f"--test-time-augmentation={kind}"
    command("evaluate", *flags, f"--mistakes={tmp_path}/mistakes.png")
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(loss_of(averaged(trained, kind)), rel=1e-4)
    command("export", *flags, f"--output={tmp_path}/export")
    served = serve(tmp_path / "export", image=IMAGES)
    for output in ("logits", "embeddings"):
        np.testing.assert_allclose(served[output], averaged(trained, kind, output), atol=2e-5)


def test_litert_and_onnx_have_the_views_too(trained, tmp_path):
    lite, runtime = pytest.importorskip("ai_edge_litert.interpreter"), pytest.importorskip("onnxruntime")
    for kind in ("tflite", "onnx"):
        flags = f"--format={kind}", f"--output={tmp_path}/model.{kind}", "--test-time-augmentation=flip_shift"
        command("export", f"--job-dir={trained}", *flags)
    from_lite = lite.Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(image=IMAGES)["logits"]
    (from_onnx,) = runtime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"image": IMAGES})
    np.testing.assert_allclose([from_lite, from_onnx], [averaged(trained, "flip_shift")] * 2, atol=1e-4)


def test_a_keras_job_that_is_given_the_flag_reports_and_exports_with_it(data_dir, tmp_path, refused):
    flags = [f"--data-dir={data_dir}", "--model=tests.keras_models.builders:steady", "--train-steps=2", "--num-gpus=0"]
    command(*flags, f"--job-dir={tmp_path}/job", "--test-time-augmentation=flip")
    command(
        "export", f"--job-dir={tmp_path}/job", "--test-time-augmentation=none", f"--output={tmp_path}/export/final/2"
    )
    expected = averaged(tmp_path, "flip")
    np.testing.assert_allclose(serve(tmp_path / "job/export/final/2", image=IMAGES)["logits"], expected, atol=2e-5)
    assert json.loads((tmp_path / "job/result.json").read_text())["loss"] == pytest.approx(loss_of(expected), rel=1e-4)
    assert "--test-time-augmentation=none" in refused("export", f"--job-dir={tmp_path}/job", "--format=keras")
