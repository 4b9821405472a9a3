import json

import numpy as np
import pytest

from cifar10_estimator.exports import litert
from cifar10_estimator.exports.saved_model import exported_weights
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.pruning.channels import find_links
from tests.helpers import (
    TINY,
    TINY_PLAIN,
    Steps,
    assert_same,
    command,
    events,
    infer,
    model_named,
    result_of,
    serve,
    with_slow,
)

QUICK = "sparsity_function_end_step=4,pruning_frequency=2"


def test_masks_follow_the_schedule_after_the_step_on_every_tower():
    hparams = f"{QUICK},target_sparsity=0.8,begin_pruning_step=2,end_pruning_step=4"
    one = Steps(6, model=TINY_PLAIN, pruning_hparams=hparams)
    sparsities = [output.scalars["model_pruning/sparsity"] for output in one.outputs]
    assert sparsities == pytest.approx([0, 0.7, 0.7, 0.8, 0.8, 0.8], abs=0.002)
    for replica in Steps(
        6, model=TINY_PLAIN, pruning_hparams=hparams, num_gpus=3, variable_strategy="replicated"
    ).replicas:
        assert_same(one.after, replica)


def test_masked_weights_take_no_part_and_get_no_gradient():
    mask = (np.random.default_rng(0).random((3, 3, 8, 8)) < 0.5).astype(np.float32)
    pruned = Steps(1, {"conv2/kernel/mask": mask}, model=TINY_PLAIN, pruning_hparams="name=p", weight_decay=0)
    zeroed = Steps(1, {"conv2/kernel": pruned.before["conv2/kernel"] * mask}, model=TINY_PLAIN, weight_decay=0)
    expected = {"conv2/kernel/momentum": zeroed.after["conv2/kernel/momentum"] * mask}
    assert_same(pruned.after, expected | {"conv1/kernel": zeroed.after["conv1/kernel"]})


@pytest.mark.parametrize(
    ("model", "producers"),
    [
        ("resnet", [f"stage{stage}/block1/conv1" for stage in (1, 2, 3)]),
        ("lenet", ["conv1", "conv2", "fc3"]),
        ("cifarnet", ["local3", "local4"]),  # local response norm mixes the convolutions' channels
    ],
)
def test_channels_that_can_be_cut(model, producers):
    links = find_links(model_named(model, num_layers=8))
    assert [link.producer for link in links] == [f"{name}/kernel" for name in producers]


@pytest.mark.parametrize(
    "model", with_slow([TINY, "resnet", "mnist_convnet"], ["resnet_v2", "resnet_scalenorm", "resnet_theta"])
)
def test_cut_layers_compute_what_masked_ones_do(model):
    steps = Steps(5, model=model, theta_init=0.5, center=True, pruning_hparams=f"{QUICK},sparsity_structure=channel")
    network, images = steps.plan.model, steps.batches(0)["image"]
    masked, cut = inference_weights(network, steps.after), exported_weights(network, steps.after)
    for link in find_links(network):
        assert cut[link.producer].shape[-1] == masked[link.producer].shape[-1] // 2
    logits = [infer(network, weights, images).outputs["logits"] for weights in (masked, cut)]
    np.testing.assert_allclose(*logits, atol=1e-4)


def test_from_a_dense_job_to_sparse_exports_and_a_report(trained, small, tmp_path, capsys):
    hparams = (
        f"{QUICK},target_sparsity=0.8,weight_sparsity_map=[stage3:0.9,stem/conv/weights:0.25],do_not_prune=[logits]"
    )
    job = f"--job-dir={tmp_path}"
    command(
        *small,
        job,
        f"--warm-start-from={trained}",
        "--train-steps=6",
        "--learning-rate=0.01",
        f"--pruning_hparams={hparams}",
    )
    result = result_of(tmp_path)
    exported = checkpoints.read(f"{result['export_dir']}/variables/variables")
    assert not [name for name in exported if "mask" in name]
    kernels = {name: value for name, value in exported.items() if name.endswith("kernel")}
    for name, value in kernels.items():
        target = {"stem": 0.25, "stage3": 0.9, "logits": 0}.get(name.split("/")[0], 0.8)
        assert np.mean(value == 0) == pytest.approx(target, abs=0.005)
    pruned = np.concatenate([value.ravel() for name, value in kernels.items() if name != "logits/kernel"])
    assert result["sparsity"] == pytest.approx(np.mean(pruned == 0))
    wanted = {
        "model_pruning/target",
        "model_pruning_sparsity/stem/conv/kernel",
        "model_pruning_threshold/stem/conv/kernel",
    }
    assert wanted <= set(events(tmp_path).Tags()["scalars"])

    command("export", job, "--format=tflite", "--report")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["pruned"]["accuracy"], report["dense"]["accuracy"]) == (
        result["accuracy"],
        result_of(trained)["accuracy"],
    )
    assert report["pruned"]["bytes"] < 0.5 * report["dense"]["bytes"]
    assert set(report["layers"]) == set(kernels) - {"logits/kernel"}
    for name, layer in report["layers"].items():
        assert layer["sparsity"] == pytest.approx(np.mean(kernels[name] == 0))
        assert layer["sparsity"] == pytest.approx(layer["target"], abs=0.005)
    command("export", job, "--format=tflite", "--quantize=int8")
    images = np.random.default_rng(0).integers(90, 140, (3, 32, 32, 3), np.uint8)
    expected = serve(result["export_dir"], image=images)["probabilities"]
    files = [(tmp_path / f"export/tflite/model-6{suffix}.tflite").read_bytes() for suffix in ("", "-int8")]
    assert len(files[1]) < len(files[0])
    for content, tolerance in zip(files, (1e-4, 0.1)):
        np.testing.assert_allclose(litert.runner(content)(image=images)["probabilities"], expected, atol=tolerance)


def test_an_export_keeps_two_of_every_four_inputs(small, tmp_path):
    flags = [f"--model={TINY}", "--train-steps=5", "--moving-average-decay=0.9", f"--job-dir={tmp_path}"]
    command(*small, *flags, f"--pruning_hparams={QUICK},sparsity_structure=2:4")
    exported = checkpoints.read(f"{result_of(tmp_path)['export_dir']}/variables/variables")
    for kernel in (exported["conv2/kernel"], exported["logits/kernel"]):
        assert np.all(np.count_nonzero(kernel.reshape(-1, 4, kernel.shape[-1]), axis=1) == 2)
    assert exported["conv1/kernel"].all()  # it has three inputs


def test_a_schedule_that_a_dense_job_is_past_is_reported(small, tmp_path, capsys):
    flags = [*small, f"--model={TINY}", f"--job-dir={tmp_path}"]
    command(*flags, "--train-steps=5")
    command(*flags, "--train-steps=8", f"--pruning_hparams={QUICK},end_pruning_step=4")
    assert "nothing will be pruned" in capsys.readouterr().err
    assert result_of(tmp_path)["sparsity"] == 0


def test_the_best_checkpoint_is_never_one_from_before_the_masks(small, tmp_path):
    hparams = "target_sparsity=0.99,sparsity_function_end_step=1,pruning_frequency=30"
    flags = [f"--model={TINY}", "--recipe=fast", "--train-steps=30", "--eval-every-steps=20"]
    command(*small, *flags, f"--job-dir={tmp_path}", f"--pruning_hparams={hparams}")
    assert result_of(tmp_path)["best_step"] == 30


def test_a_dense_job_can_go_on_pruned_but_not_back(small, tmp_path, capsys, refused):
    flags = [*small, f"--model={TINY}", f"--job-dir={tmp_path}"]
    command(*flags, "--train-steps=2")
    command(*flags, "--train-steps=10", "--pruning_hparams=target_sparsity=0.5")
    said = capsys.readouterr().err
    assert "cannot finish" in said and "sparsity will jump" in said
    assert result_of(tmp_path)["sparsity"] == pytest.approx(0.5 * (1 - 0.9**3), abs=0.005)
    assert "it is pruned" in refused(*flags, "--train-steps=20")
