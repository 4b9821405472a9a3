"""Hub models get all that the other networks do."""

import json
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator.auto.plans import int8_megabytes
from cifar10_estimator.compat import tf
from cifar10_estimator.exports import litert
from cifar10_estimator.kernels import loading
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.contract import Context, RandomContext
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.recorder import Recorder
from cifar10_estimator.tools.tower_check import replicas_after
from cifar10_estimator.towers import devices
from cifar10_estimator.training.plan import make_plan
from tests import rounding
from tests.helpers import MAIN, PYTHON, ROOT, Steps, assert_same, command, latest, result_of, serve, with_slow
from tests.pretrained.published import write_photos

MOBILE = "mobilenetv3_small_050"
PLAIN_STEPS = {"optimizer": "sgd", "lr_schedule": "constant", "learning_rate": 0.05, "precision": "float32"}


@pytest.mark.parametrize("name", with_slow(["registers"], ["convnext"]))
def test_towers_and_the_gpu_step_make_one_towers_update_under_stochastic_depth(name, published):
    settings = {"model": published(name), "stochastic_depth": 0.5, **PLAIN_STEPS}
    one = Steps(**settings, num_gpus=1, cpu_kernels=False)
    rounding.assert_same_update(Steps(**settings, num_gpus=3).after, one.after, one.before, rounding.SMOOTH)
    like_gpus = {"variable_strategy": "replicated", "xla": True, "data_format": "channels_first", "num_gpus": 2}
    for replica in replicas_after(Steps(0, **settings, **like_gpus).plan, 1):
        rounding.assert_same_update(replica, one.after, one.before, rounding.SMOOTH, one.plan.model.weights)
    assert one.outputs[0].scalars["loss"] != Steps(**settings | {"stochastic_depth": 0}).outputs[0].scalars["loss"]


@pytest.mark.parametrize(
    ("features", "faster"),
    [([], []), (["avx512_bf16"], ["vit", MOBILE]), (["avx512_bf16", "amx_bf16"], ["vit"])],
    ids=str,
)
def test_a_hub_model_takes_bfloat16_where_that_is_faster_and_a_built_in_one_never(
    features, faster, published, monkeypatch
):
    if not loading.takes(tf.bfloat16):
        pytest.skip("the kernels need Linux, on Arm or with AVX2")
    for module in (loading, devices):
        monkeypatch.setattr(module, "processor_features", lambda: set(features))
    models = {"vit": published("vit"), MOBILE: published(MOBILE), "resnet18": "resnet18"}
    plans = {name: make_plan(ce.make_config(synthetic=True, model=model)) for name, model in models.items()}
    assert [name for name, plan in plans.items() if plan.devices.backend.dtype == tf.bfloat16] == faster


@pytest.mark.parametrize("name", with_slow(["registers"], ["convnext"]))
def test_a_step_in_bfloat16_follows_one_in_float32_without_the_kernels(name, published):
    settings = {"model": published(name), "stochastic_depth": 0.5, **PLAIN_STEPS}
    exact, low = Steps(**settings, cpu_kernels=False), Steps(**settings | {"precision": "bfloat16"})
    names = [each for each in exact.after if "key/bias" not in each]  # the softmax cancels that one's gradient
    rounding.assert_same_update(low.after, exact.after, exact.before, 2**-5, names)
    with pytest.raises(AssertionError):
        rounding.assert_same_update(low.after, exact.after, exact.before, rounding.SMOOTH, names)


@pytest.mark.parametrize("name", with_slow(["convnext"], ["registers"]))
def test_with_amx_onednns_products_between_our_other_kernels_make_the_same_step(name, published, monkeypatch):
    """On another processor oneDNN uses other instructions, but the graph is the same."""
    if not loading.takes(tf.bfloat16):
        pytest.skip("the kernels need Linux, on Arm or with AVX2")
    features = loading.processor_features() | {"amx_bf16"}
    monkeypatch.setattr(loading, "processor_features", lambda: features)
    settings = {"model": published(name), "stochastic_depth": 0.5, **PLAIN_STEPS}
    exact, mixed = Steps(**settings, cpu_kernels=False), Steps(**settings | {"precision": "bfloat16"})
    assert {"TokenNorm", "BiasAdd"} <= set(mixed.op_types) and "TokenAttention" not in mixed.op_types
    names = [each for each in exact.after if "key/bias" not in each]
    rounding.assert_same_update(mixed.after, exact.after, exact.before, 2**-5, names)


def test_a_hub_model_gets_as_few_synthetic_images_as_a_built_in_one_of_its_size(published):
    plans = [make_plan(ce.make_config(synthetic=True, model=model)) for model in (published("vit"), "resnet18")]
    assert [len(plan.dataset.subsets["train"]) for plan in plans] == [64, 64]


def test_stochastic_depth_drops_whole_examples_and_keeps_the_mean():
    random = RandomContext(1, tf.constant(0, tf.int64), 0, 4000)
    dropped = Layers(Recorder({}), Context(Backend(), random=random)).drop_path("d", tf.ones([4000, 3, 2]), 0.2).numpy()
    assert set(dropped.sum((1, 2))) == {0, 7.5} and dropped.mean() == pytest.approx(1, abs=0.03)


def test_each_block_learns_at_a_share_of_the_next_ones_rate(published):
    settings = {"model": published("vit"), **PLAIN_STEPS, "head_lr_factor": 2}
    even, decayed = (Steps(**settings, layer_decay=decay) for decay in (1, 0.5))
    shares = {"stem": 1 / 16, "block1": 1 / 8, "block2": 1 / 4, "block3": 1 / 2}
    for name, before in ((name, even.before[name]) for name in even.plan.model.weights):
        expected = (even.after[name] - before) * shares.get(name.split("/")[1], 1)
        np.testing.assert_allclose(decayed.after[name] - before, expected, atol=3e-7, err_msg=name)


@pytest.mark.parametrize("name", with_slow(["registers", "convnext"], [MOBILE]))
def test_each_examples_gradient_by_layers_is_its_own_backward_pass(name, published):
    network, weights = ce.create_network(ce.make_config(model=published(name), synthetic=True, image_size=36))
    images, labels = np.random.default_rng(0).integers(0, 256, (2, 36, 36, 3), np.uint8), [3, 7]
    found, expected = (
        ce.per_example_gradients(network, weights, images, labels, method=m) for m in ("layerwise", "copies")
    )
    largest = max(np.abs(each).max() for each in expected.values())
    assert_same(found, expected, 1e-4 * largest)
    assert np.abs(found[next(iter(weights))]).max() > 1e-4 * largest


@pytest.mark.no_exports
def test_a_job_resumes_exactly_and_exports_when_its_model_is_gone(published, photos, tmp_path, capsys):
    folder, job = shutil.copytree(published("registers"), tmp_path / "model"), tmp_path / "job"
    flags = [f"--model={folder}", f"--data-dir={photos}", "--train-steps=4", "--save-checkpoints-steps=2", "--seed=1"]
    flags += ["--stochastic-depth=0.3", "--num-gpus=2", "--eval-every-steps=4", "--resize=crop", f"--job-dir={job}"]
    command(*flags)
    assert capsys.readouterr().err.count("licence is cc-by-nc-4.0") == 1
    expected = latest(job)
    shutil.rmtree(folder)
    for path in job.glob("model.ckpt-4.*"):
        path.unlink()
    command(*flags)
    assert "licence" not in capsys.readouterr().err
    assert_same(latest(job), expected, 0)

    command("export", f"--job-dir={job}", f"--output={tmp_path / 'export'}")
    rule, origin = (
        json.loads((tmp_path / f"export/assets.extra/{name}.json").read_text())
        for name in ("preprocessing", "pretrained")
    )
    assert (rule["resample"], rule["crop_fraction"], rule["height"]) == ("bicubic", 0.8, 32)
    assert (origin["licence"], origin["mean"]) == ("cc-by-nc-4.0", [0.4, 0.5, 0.6])
    photo = photos / "red/0.jpg"  # of 66×50 pixels
    pixels = np.asarray(Image.open(photo).resize((32, 32), Image.BICUBIC, (13, 5, 53, 45)))
    logits = ce.predict(job, photo)["logits"]
    np.testing.assert_allclose(serve(tmp_path / "export", image=pixels[None])["logits"], logits, atol=1e-5)
    served = serve(tmp_path / "export", "serving_bytes", image_bytes=[photo.read_bytes()])
    np.testing.assert_allclose(served["logits"], logits, atol=0.02)


@pytest.mark.no_exports
@pytest.mark.parametrize("way", [["--recipe=probe"], ["--train-steps=30", "--learning-rate=0.003"]], ids=str)
def test_a_pretrained_network_sees_the_ends_of_long_images(way, published, tmp_path):
    for path in write_photos(tmp_path / "long", spread=20).glob("*/*"):
        (long := Image.new("RGB", (200, 50), "grey")).paste(Image.open(path))
        long.save(path)
    flags = f"--model={published('vit')}", f"--data-dir={tmp_path / 'long'}", "--group-column=none", "--seed=1"
    command(*flags, *way, f"--job-dir={tmp_path / 'job'}")
    assert result_of(tmp_path / "job")["accuracy"] > 0.8


@pytest.mark.no_exports
def test_a_job_goes_on_at_another_size(published, photos, tmp_path):
    flags = {"model": published("vit"), "data_dir": photos, "freeze": "backbone"}
    ce.train(ce.make_config(**flags, job_dir=tmp_path, train_steps=1))
    (_, direct), (_, from_job) = (
        ce.create_network(ce.make_config(**flags, image_size=50, **source))
        for source in ({}, {"warm_start_from": tmp_path})
    )
    assert from_job["backbone/stem/positions"].shape == (37, 24)
    assert_same(from_job, direct | {name: latest(tmp_path)[name] for name in ("logits/kernel", "logits/bias")}, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "structure"),
    [
        ("registers", "channel"),
        ("registers", "unstructured"),
        ("convnext", "unstructured"),
        ("resnet", "channel"),
        (MOBILE, "channel"),
    ],
)
def test_a_pruned_job_exports_in_every_format(name, structure, published, photos, tmp_path, capsys):
    pytest.importorskip("tf2onnx")
    pruning = f"--pruning-hparams=target_sparsity=0.8,sparsity_structure={structure},schedule_fractions=[0,0.5]"
    flags = [f"--model={published(name)}", "--image-size=32", f"--data-dir={photos}", f"--job-dir={tmp_path}"]
    command(*flags, pruning + ",pruning_frequency=1", "--train-steps=4", "--eval-every-steps=4", "--seed=1")
    exported = tf.train.load_checkpoint(f"{result_of(tmp_path)['export_dir']}/variables/variables")
    kernels = {name: value for name, value in latest(tmp_path).items() if name.endswith("/kernel")}
    assert min(np.count_nonzero(exported.get_tensor(name)) / value.size for name, value in kernels.items()) < 0.3
    for kind in (["--format=onnx"], ["--format=tflite"], ["--format=tflite", "--quantize=int8"]):
        command("export", f"--job-dir={tmp_path}", *kind)
    file, images = tmp_path / "export/tflite/model-4-int8.tflite", np.uint8(np.indices((2, 32, 32, 3)).sum(0) * 3)
    assert "pretrained.json" in zipfile.ZipFile(file).namelist()
    assert file.stat().st_size < 1e6 * int8_megabytes(model_of(ce.load_model(tmp_path)[0]))
    expected = serve(result_of(tmp_path)["export_dir"], image=images)["embeddings"]
    found = litert.runner(file.read_bytes())(image=images)["embeddings"]
    assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.no_exports
def test_two_workers_make_the_update_of_one_with_both_batches(published, tmp_path):
    settings = {"model": published("registers"), "stochastic_depth": 0.5, **PLAIN_STEPS, "seed": 1, "synthetic": True}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    flags += ["--train-steps=2", "--train-batch-size=5", f"--job-dir={tmp_path}"]
    subprocess.run([*MAIN, "launch", "--workers=2", "--ps=0", "--", *flags], check=True)
    one = Steps(2, **settings)
    rounding.assert_same_update(latest(tmp_path), one.after, one.before, rounding.SMOOTH, one.plan.model.weights)


@pytest.mark.slow
@pytest.mark.no_exports
def test_the_sweep_example_names_the_job_that_validates_best(published, photos, tmp_path):
    pytest.importorskip("optuna")
    words = [PYTHON, ROOT / "examples/sweep.py", photos, tmp_path, "2", published("convnext")]
    said = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    best = max("01", key=lambda number: result_of(tmp_path / number)["validation_accuracy"])
    assert said.startswith(f"The best is {tmp_path}/{best}, with {{'learning_rate': ")
