import csv
import json
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from cifar10_estimator.data.batching.batches import Batches
from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.photos.images import load
from cifar10_estimator.jobs import checkpoints
from tests.helpers import PYTHON, ROOT, TINY, cifar_batches, command, encoded, events, result_of, serve, write_records

LABELS, PLANES = cifar_batches()["test_batch"]
IMAGES = PLANES.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_job_learns_and_reports(trained):
    result = result_of(trained)
    assert (result["global_step"], result["eval_examples"]) == (60, 37)
    assert min(result["accuracy"], result["validation_accuracy"]) > 0.5
    assert result["examples_per_sec"] > 0
    assert checkpoints.saved_steps(trained) == [40, 50, 60]
    validations = events(trained / "eval_validation").Scalars("accuracy")
    assert [point.step for point in validations] == [30, 60]
    assert result["best_step"] == max(validations, key=lambda point: point.value).step


def test_the_log_is_plain_and_warns_once(trained):
    log = (trained / "stderr.txt").read_text()
    assert log.count("no GPU was found") == 1
    assert "examples/s" in log and "s/batch" in log and "left" in log
    assert "Milliseconds a step" in log
    for noise in ("\r", "\x1b", "WARNING", "oneDNN", "cuda", "keras", "Traceback"):
        assert noise not in log


def test_tensorboard_has_everything(trained):
    board = events(trained)
    tags = board.Tags()
    assert [point.step for point in board.Scalars("loss")] == [1, 20, 40, 60]
    wanted = {"cross_entropy", "train_error_moving", "learning_rate", "throughput/examples_per_sec"}
    assert wanted | {"time/gradient_secs", "gradient_noise/tower_agreement"} <= set(tags["scalars"])
    assert tags["graph"] and tags["images"] == ["inputs"] and board.PluginTagToContent("hparams")
    original, modified = (board.Histograms(f"logits/kernel_{end}")[0].histogram_value for end in ("ORG", "MODIFIED"))
    assert modified.max == pytest.approx(0.5 * original.max)
    assert events(trained / "eval_validation").Tags()["images"] == ["confusion_matrix"]


def test_the_export_loads_without_this_package_and_agrees(trained, tmp_path):
    result = result_of(trained)
    np.save(tmp_path / "images.npy", IMAGES)
    script = (
        "import sys, numpy, tensorflow as tf; sys.modules['cifar10_estimator'] = None;"
        f"model = tf.saved_model.load({result['export_dir']!r});"
        "print(model.signatures['serving_default'](image=tf.constant(numpy.load('images.npy')))['classes'].numpy().tolist())"
    )
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True).stdout
    assert np.mean(np.array(json.loads(output)) == LABELS) == pytest.approx(result["accuracy"])


def test_the_bytes_signature_takes_png_and_jpeg_of_any_size(trained):
    export = result_of(trained)["best_export_dir"]
    large = np.ascontiguousarray(IMAGES[1].repeat(3, 0).repeat(4, 1))
    served = serve(export, "serving_bytes", image_bytes=[encoded(IMAGES[0]), encoded(large, "JPEG")])
    expected = serve(export, image=np.stack([IMAGES[0], load(encoded(large, "JPEG"), DataSpec((32, 32, 3), ()))]))[
        "probabilities"
    ]
    np.testing.assert_allclose(served["probabilities"][0], expected[0], atol=1e-6)
    np.testing.assert_allclose(served["probabilities"][1], expected[1], atol=0.02)


@pytest.mark.parametrize(
    "flags", [["--num-gpus=0"], ["--num-gpus=3", "--eval-batch-size=4", "--data-format=channels_first"]]
)
def test_evaluate_counts_each_example_once_on_any_towers(trained, flags, capsys):
    command("evaluate", f"--job-dir={trained}", *flags)
    printed, result = json.loads(capsys.readouterr().out), result_of(trained)
    assert (printed["eval_examples"], printed["accuracy"]) == (37, result["accuracy"])
    assert printed["loss"] == pytest.approx(result["loss"], rel=1e-4)


def test_evaluate_chooses_checkpoints(trained, capsys, refused):
    command("evaluate", f"--job-dir={trained}", "--checkpoint=best", "--subset=validation")
    assert json.loads(capsys.readouterr().out)["accuracy"] == result_of(trained)["best_validation_accuracy"]
    assert "40, 50, 60" in refused("evaluate", f"--job-dir={trained}", "--checkpoint=7")


def test_predict_gives_records_and_images_the_same_rows(trained, data_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command("predict", f"--job-dir={trained}", f"--input={data_dir}/eval.tfrecords", "--output=records.csv")
    by_record = rows("records.csv")
    assert [row["id"] for row in by_record] == [str(number) for number in range(37)]
    assert np.mean([int(row["class"]) for row in by_record] == LABELS) == pytest.approx(result_of(trained)["accuracy"])

    (tmp_path / "=1+1.PNG").write_bytes(encoded(IMAGES[0]))
    (tmp_path / "bad.jpg").write_bytes(b"no image")
    command("predict", f"--job-dir={trained}", "--input=.", "--output=images.csv")
    (row,) = rows("images.csv")
    assert (row["id"], row["label"]) == ("'=1+1.PNG", by_record[0]["label"])
    assert float(row["probability"]) == pytest.approx(float(by_record[0]["probability"]), abs=1e-5)
    assert "bad.jpg" in capsys.readouterr().err


def test_predict_keeps_ids_and_needs_no_labels(trained, tmp_path):
    write_records(tmp_path / "new", [{"image": PLANES[0].tobytes(), "id": name} for name in ("é,1".encode(), 0)])
    command("predict", f"--job-dir={trained}", f"--input={tmp_path}/new", f"--output={tmp_path}/out.csv")
    assert [row["id"] for row in rows(tmp_path / "out.csv")] == ["é,1", "0"]


def test_a_job_of_another_model_is_refused_and_left_alone(trained, small, refused, tmp_path):
    job = shutil.copytree(trained, tmp_path / "job")
    before = (job / "config.json").read_text()
    assert "--num-layers was 8, not 14" in refused(*small, f"--job-dir={job}", "--num-layers=14", "--recipe=fast")
    assert (job / "config.json").read_text() == before


def test_a_newer_format_is_refused(tmp_path, refused):
    (tmp_path / "config.json").write_text('{"format_version": 99}')
    assert "upgrade" in refused("evaluate", f"--job-dir={tmp_path}")


def test_a_gan_trains_resumes_and_exports(data_dir, tmp_path, refused):
    flags = ["gan", f"--data-dir={data_dir}", f"--job-dir={tmp_path}", "--train-batch-size=8", "--num-gpus=2"]
    command(*flags, "--train-steps=2")
    command(*flags, "--train-steps=3")
    result, board = result_of(tmp_path), events(tmp_path)
    images = serve(result["export_dir"], z=np.random.default_rng(0).standard_normal((5, 64), np.float32))["image"]
    assert (result["global_step"], images.shape, images.dtype) == (3, (5, 32, 32, 3), np.uint8)
    assert {"generator/loss_moving", "discriminator/loss_moving"} <= set(board.Tags()["scalars"])
    assert "samples" in board.Tags()["images"]
    assert "GAN" in refused("evaluate", f"--job-dir={tmp_path}")
    for flag in ("--mixup=0.2", "--class-weights=balanced", "--test-time-augmentation=flip"):
        assert f"{flag.partition('=')[0]} is for classifiers" in refused(*flags, "--train-steps=4", flag)


def test_the_benchmark_saves_its_figures(tmp_path):
    command("benchmark", "--synthetic", f"--model={TINY}", "--steps=3", "--warmup=1", f"--json={tmp_path}/b.json")
    figures = json.loads((tmp_path / "b.json").read_text())
    assert min(figures[name] for name in ("images_per_sec", "first_step_s", "peak_memory_mb")) > 0


def test_the_benchmark_says_what_limits_the_job(data_dir, monkeypatch, capsys):
    flags = ["benchmark", f"--data-dir={data_dir}", f"--model={TINY}", "--steps=2", "--warmup=1"]
    command(*flags)  # all its batches are in the first chunk
    assert "The devices limit this job" in capsys.readouterr().out
    make = Batches.__call__
    monkeypatch.setattr(Batches, "__call__", lambda *given: time.sleep(0.3) or make(*given))
    command(*flags, "--eager=function")
    assert "The input limits this job" in capsys.readouterr().out


def test_a_log_that_is_no_terminal_has_plain_progress_lines(trained):
    lines = re.findall(r"^step \d+/60.*", (trained / "stderr.txt").read_text(), re.MULTILINE)
    assert re.fullmatch(r"step 1/60  loss [\d.]+", lines[0]) and lines[-1].endswith("0:00:00 left")


def test_predict_and_evaluate_compute_in_bfloat16_only_if_told(trained, data_dir, capsys):
    found = []
    for flags in ([], ["--precision=float32"], ["--precision=bfloat16"]):
        command("predict", f"--job-dir={trained}", f"--input={data_dir}/eval.tfrecords", *flags)
        rows = csv.DictReader(capsys.readouterr().out.splitlines())
        command("evaluate", f"--job-dir={trained}", *flags)
        found.append([json.loads(capsys.readouterr().out)["loss"], *(float(row["probability"]) for row in rows)])
    usual, exact, low = found
    assert usual == exact and low == pytest.approx(exact, rel=0.05) and low[0] != exact[0] and low[1:] != exact[1:]


def test_num_intra_threads_reaches_the_pool_that_estimator_makes_before_its_session(tmp_path):
    program = """import sys, cifar10_estimator.cli
cifar10_estimator.cli.main(sys.argv[1:])
print(sys.modules["tensorflow"].config.threading.get_intra_op_parallelism_threads())
"""
    flags = ["--synthetic", f"--model={TINY}", "--train-steps=1", f"--job-dir={tmp_path}", "--num-intra-threads=1"]
    assert subprocess.check_output([PYTHON, "-c", program, *flags], cwd=ROOT, text=True).split()[-1] == "1"
