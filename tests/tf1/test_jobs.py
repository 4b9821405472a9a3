"""Job directories that a TensorFlow 1 script wrote, against what that script computes."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import tf, v1
from cifar10_estimator.jobs import checkpoints
from tests.helpers import cifar_batches, command, latest, result_of, serve, with_slow

IMAGES = cifar_batches()["test_batch"][1].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
LIKE_THE_SCRIPT = ["--train-batch-size=160", "--nouse-distortion-for-training", "--batch-norm-decay=0.5"]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def stored(job, step):
    reader = tf.train.load_checkpoint(f"{job}/model.ckpt-{step}")
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def at_step_2(job, target):
    return shutil.copytree(job, target, ignore=shutil.ignore_patterns("model.ckpt-4.*"))


def edited(job, target, change):
    target.mkdir()
    checkpoints.write_tensors(target / "model.ckpt-4", change(stored(job, 4)))
    return target


@pytest.mark.parametrize("kind", with_slow(["old_job"], ["masked_job"]))
def test_evaluate_predict_and_export_give_the_scripts_results_and_write_nothing(
    kind, request, data_dir, tmp_path, capsys
):
    job = request.getfixturevalue(kind)
    before, logits = contents(job), np.load(f"{job}.npy")
    capsys.readouterr()
    command("evaluate", f"--job-dir={job}", f"--data-dir={data_dir}")
    result, (step, accuracy, loss) = json.loads(capsys.readouterr().out), Path(f"{job}.txt").read_text().split()
    assert result["global_step"] == int(step) == 4
    assert (result["accuracy"], result["loss"]) == pytest.approx((float(accuracy), float(loss)), rel=1e-4)

    command("predict", f"--job-dir={job}", f"--input={data_dir}/eval.tfrecords", f"--output={tmp_path}/classes.csv")
    rows = list(csv.DictReader((tmp_path / "classes.csv").read_text().splitlines()))
    assert [int(row["class"]) for row in rows] == logits.argmax(1).tolist()

    command("export", f"--job-dir={job}", f"--output={tmp_path}/export", f"--data-dir={data_dir}", "--report")
    np.testing.assert_allclose(serve(tmp_path / "export", image=IMAGES)["logits"], logits, atol=2e-4)
    assert contents(job) == before


def test_an_export_needs_another_place_and_training_names_the_way_on(old_job, data_dir, refused):
    before = contents(old_job)
    assert "give --output" in refused("export", f"--job-dir={old_job}")
    assert f"--resume-from={old_job}" in refused(f"--job-dir={old_job}", f"--data-dir={data_dir}", "--num-layers=8")
    assert contents(old_job) == before


def test_the_real_originals_checkpoint_gives_its_logits(real_data):
    case = real_data.parent / "cases" / "tf1_job"
    if not case.is_dir():
        pytest.skip("needs a job that the original trained")
    rows = np.fromfile(real_data / "cifar-10-batches-bin/test_batch.bin", np.uint8).reshape(-1, 3073)[:200, 1:]
    found = ce.predict(case, rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    np.testing.assert_allclose(found["logits"], np.load(f"{case}_logits.npy"), atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "layer"), with_slow([("old_job", "conv2d_3/kernel")], [("masked_job", "Conv_3/weights")])
)
def test_resuming_takes_the_steps_that_the_script_took(kind, layer, request, data_dir, tmp_path):
    job = request.getfixturevalue(kind)
    source, new = at_step_2(job, tmp_path / "old"), tmp_path / "new"
    before, flags = contents(source), [f"--job-dir={new}", f"--data-dir={data_dir}", f"--resume-from={source}"]
    command(*flags, *LIKE_THE_SCRIPT, "--train-steps=3")
    assert contents(source) == before
    shutil.rmtree(source)  # the same command goes on without it
    command(*flags, *LIKE_THE_SCRIPT, "--train-steps=4")

    ours, start, end = latest(new), stored(job, 2), stored(job, 4)
    assert result_of(new)["global_step"] == 4
    for name, theirs in {
        "stage2/block1/conv1/kernel": layer,
        "stage2/block1/conv1/kernel/momentum": f"{layer}/Momentum",
        "stem/norm/moving_mean": "BatchNorm/moving_mean",
        "stage3/block1/norm2/moving_variance": "BatchNorm_6/moving_variance",
        "logits/kernel": "dense/kernel",
    }.items():
        was, reached = (each[f"resnet/{theirs}"][..., : ours[name].shape[-1]] for each in (start, end))
        assert np.linalg.norm(ours[name] - reached) < 0.02 * np.linalg.norm(reached - was), name


def test_masks_stay_through_training_into_the_export(masked_job, data_dir, tmp_path, capsys):
    flags = [f"--job-dir={tmp_path}", f"--data-dir={data_dir}", f"--resume-from={masked_job}", "--train-batch-size=8"]
    command(*flags, "--train-steps=25")
    assert "mask update" not in capsys.readouterr().err
    kernel = tf.train.load_variable(f"{result_of(tmp_path)['export_dir']}/variables/variables", "stem/conv/kernel")
    np.testing.assert_array_equal(kernel != 0, stored(masked_job, 4)["resnet/Conv/mask"] == 1)
    assert latest(tmp_path)["stem/conv/kernel/threshold"] == 0.25


def test_a_warm_start_does_not_revive_masked_weights(masked_job):
    weights = ce.create_network(ce.make_config(synthetic=True, num_layers=8, warm_start_from=masked_job))[1]
    old = stored(masked_job, 4)
    np.testing.assert_array_equal(weights["stem/conv/kernel"], old["resnet/Conv/weights"] * old["resnet/Conv/mask"])


def test_a_finished_job_is_taken_over_as_it_is(old_job, data_dir, tmp_path):
    command(f"--job-dir={tmp_path}", f"--data-dir={data_dir}", f"--resume-from={old_job}", "--train-steps=4")
    np.testing.assert_allclose(ce.predict(tmp_path, IMAGES)["logits"], np.load(f"{old_job}.npy")[:, :10], atol=2e-4)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--num-layers=14", "has 8 layers"),
        ("--optimizer=adam", "Momentum slots, which this run would lose"),
        ("--model=resnet_v2", "another network"),
        ("--warm-start-from=other", "drop one"),
        ("--resume-from=absent", "holds no checkpoint"),
    ],
)
def test_a_run_that_does_not_fit_the_old_job_is_refused(flag, message, old_job, data_dir, tmp_path, refused):
    assert message in refused(f"--job-dir={tmp_path}/new", f"--data-dir={data_dir}", f"--resume-from={old_job}", flag)
    assert not (tmp_path / "new").exists()


def test_our_own_jobs_are_not_mistaken_for_old_ones(old_job, trained, small, tmp_path, refused):
    assert "not a TensorFlow 1 job" in refused(*small, f"--job-dir={tmp_path}", f"--resume-from={trained}")
    assert "a run of its own" in refused(*small, f"--job-dir={trained}", f"--resume-from={old_job}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: old | {"resnet/conv2d/bias": np.ones(16, np.float32)}, "it also has resnet/conv2d/bias"),
        (lambda old: old | {"resnet/conv2d/kernel": np.ones((5, 5, 3, 16), np.float32)}, "is (5, 5, 3, 16), not"),
        (lambda old: {n: v for n, v in old.items() if "gamma" not in n}, "it has no resnet/BatchNorm/gamma"),
        (lambda old: {f"vgg/{n}": v for n, v in old.items()}, "not of the TensorFlow 1 example's ResNet"),
        (lambda old: old | {"resnet/Conv/weights": old["resnet/conv2d/kernel"]}, "two kinds of layer"),
    ],
)
def test_an_edited_network_is_not_read_as_the_original(change, message, old_job, data_dir, tmp_path, refused):
    job = edited(old_job, tmp_path / "job", change)
    assert message in refused("evaluate", f"--job-dir={job}", f"--data-dir={data_dir}")


def test_another_activation_is_seen_in_the_saved_graph(old_job, data_dir, tmp_path, refused):
    meta = shutil.copytree(old_job, tmp_path / "job") / "model.ckpt-4.meta"
    graph = v1.MetaGraphDef.FromString(meta.read_bytes())
    for node in graph.graph_def.node:
        node.op = node.op.replace("Relu", "Elu")
    meta.write_bytes(graph.SerializeToString())
    assert "0 ReLUs" in refused("evaluate", f"--job-dir={meta.parent}", f"--data-dir={data_dir}")
