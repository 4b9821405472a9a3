import json
import shutil

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from cifar10_estimator.compat.keras import building, keras
from cifar10_estimator.kernels import loading
from cifar10_estimator.models.contract import Context, RandomContext, initial_weights
from cifar10_estimator.tools.tower_check import replicas_after
from cifar10_estimator.towers.devices import choose_devices, fitted_to
from tests import rounding
from tests.helpers import Steps, assert_same, command, events, infer, latest, model_named, result_of, serve, with_slow
from tests.keras_models import builders

SHAPE = 32, 32, 3
IMAGES = np.random.default_rng(0).integers(0, 256, (4, *SHAPE), np.uint8)


def model_and_weights(model, shape=SHAPE, classes=10, **settings):
    made = model_named(model, shape, classes, seed=1, **settings)
    return made, initial_weights(made, 1, list)


@pytest.mark.parametrize("build", [builders.steady, builders.with_softmax])
def test_updates_equal_those_of_fit(build, data_dir):
    settings = {"learning_rate": 0.05, "weight_decay": 0, "lr_schedule": "constant", "sync_batch_norm": True}
    steps = Steps(3, model=build, data_dir=data_dir, num_gpus=2, **settings)
    with building(1):
        reference = build(SHAPE, 10)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=build is builders.steady)
    reference.compile(keras.optimizers.SGD(0.05, momentum=0.9), loss)
    batches = [steps.batches(step) for step in range(3)]
    images, labels = (np.concatenate([batch[name] for batch in batches]) for name in ("image", "label"))
    fitted = reference.fit(np.float32(images), labels, batch_size=10, shuffle=False, verbose=0)

    names = list(steps.plan.model.weights)
    assert_same(steps.after, dict(zip(names, reference.get_weights(), strict=True)))
    assert np.mean([out.scalars["loss"] for out in steps.outputs]) == pytest.approx(fitted.history["loss"][0], rel=1e-5)
    unmoved = [name for name in names if np.array_equal(steps.before[name], steps.after[name])]
    assert unmoved == [name for name in names if name.startswith("base/")] and len(unmoved) == 6


def test_towers_and_the_gpu_step_equal_one_tower():
    one = Steps(2, model=builders.smooth)
    one.assert_reached_by(Steps(2, model=builders.smooth, num_gpus=3, sync_batch_norm=True).after)
    plain = Steps(2, model=builders.smooth, num_gpus=2, freeze="norm/mov")
    np.testing.assert_array_equal(plain.after["norm/moving_mean"], 0)
    compiled = Steps(0, model=builders.smooth, num_gpus=2, freeze="norm/mov", variable_strategy="replicated", xla=True)
    assert compiled.plan.devices.xla and compiled.plan.devices.is_replicated
    for replica in replicas_after(compiled.plan, 2):
        rounding.assert_same_update(replica, plain.after, plain.before, rounding.SMOOTH, ["conv/kernel", "out/kernel"])


@pytest.mark.skipif(not loading.usable(), reason="the kernels need Linux, on Arm or with AVX2")
def test_plain_layers_run_on_the_cpu_kernels_and_make_kerass_own_update():
    own, plain = (Steps(model=builders.of_plain_layers, cpu_kernels=each) for each in (True, False))
    plain.assert_reached_by(own.after)
    counts = [
        [each.op_types.count(op) for op in ("Conv2D", "DepthwiseConv2dNative", "MaxPool")] for each in (own, plain)
    ]
    assert counts == [[3, 1, 0], [6, 3, 1]]


@pytest.mark.parametrize("precision", ["mixed", "bfloat16"])
def test_it_computes_in_the_towers_precision(precision):
    low, exact = (
        Steps(model=builders.smooth, precision=each).after["conv/kernel/momentum"] for each in (precision, "float32")
    )
    assert 1e-5 < np.linalg.norm(low - exact) / np.linalg.norm(exact) < 0.1


def test_random_layers_draw_anew_for_each_tower_and_step_and_alike_on_a_resume():
    def logits(step, offset):
        model, weights = model_and_weights(builders.noisy)
        context = Context(random=RandomContext(1, tf.constant(step, tf.int64), offset, 8))
        return model.apply(weights, {"image": tf.constant(IMAGES)}, context).outputs["logits"].numpy()

    first = logits(0, 0)
    np.testing.assert_array_equal(logits(0, 0), first)
    assert np.abs(logits(1, 0) - first).min() > 0 and np.abs(logits(0, 4) - first).min() > 0


def test_a_model_that_the_user_still_holds_is_left_as_it_was():
    held = builders.smooth(SHAPE, 10)
    before = held(np.float32(IMAGES)).numpy()
    steps = Steps(model=lambda shape, classes: held, precision="bfloat16")
    assert not np.array_equal(steps.after["out/kernel"], held.get_layer("out").kernel)
    np.testing.assert_array_equal(held(np.float32(IMAGES)), before)


def test_a_subclassed_model_has_the_same_names_whatever_was_built_before():
    first, second = (Steps(model=builders.subclassed) for _ in range(2))
    assert "multi_head_attention/query/kernel" in first.after
    assert_same(first.after, second.after, 0)


@pytest.mark.parametrize(
    ("build", "classes"),
    [(builders.with_reshaped_softmax, 10), (builders.ensemble, 10), (builders.in_a_dict, 10)]
    + [(builders.binary, 2), (builders.binary_ensemble, 2)],
)
def test_probabilities_are_noticed(build, classes):
    model, weights = model_and_weights(build, classes=classes)
    with building(1):
        (expected,) = map(np.array, keras.tree.flatten(build(SHAPE, classes)(np.float32(IMAGES))))
    found = infer(model, weights, IMAGES).outputs["probabilities"].numpy()
    np.testing.assert_allclose(found[:, -expected.shape[1] :], expected, atol=1e-6)
    assert "the model ends in a s" in model.warnings[0]


def test_logits_that_a_softmax_only_gates_stay_logits():
    assert not model_and_weights(builders.gated)[0].warnings


@pytest.mark.parametrize(("build", "precision"), [(builders.pinned, "bfloat16"), (builders.erased, "mixed")])
def test_a_layer_that_needs_float32_keeps_it_and_the_others_do_not(build, precision):
    low, exact = (
        Steps(model=build, precision=each, learning_rate=1e-3).outputs[0].scalars for each in (precision, "float32")
    )
    assert 0 < abs(low["loss"] - exact["loss"]) < 0.02


def test_a_saved_model_computes_in_the_towers_precision_and_learns_slowly(tmp_path):
    builders.smooth(SHAPE, 10).save(path := tmp_path / "saved.keras")
    low, exact = (Steps(model=path, precision=each).outputs[0].scalars for each in ("bfloat16", "float32"))
    assert low["loss"] != exact["loss"] and exact["learning_rate"] == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("build", "dtype", "xla", "words"),
    [
        (builders.unpinned, tf.float32, True, "fails in float16"),
        (builders.on_host, tf.float16, False, "PyFunc"),
        (builders.augmented, tf.float16, False, "RandomRotation"),
        (builders.smooth, tf.float16, True, ""),
    ],
)
def test_gpus_give_up_only_what_the_model_cannot_have(build, dtype, xla, words, capsys):
    devices = fitted_to(model_and_weights(build)[0], choose_devices(ce.make_config(), gpus_found=1))
    said = capsys.readouterr().err
    assert (devices.backend.dtype, devices.xla) == (dtype, xla) and words in said and bool(said) == bool(words)


def test_efficientnets_file_gives_what_kerass_own_download_does(tmp_path, monkeypatch):
    published = keras.applications.EfficientNetB0(include_top=False, weights=None, input_shape=SHAPE)
    published.layers[2].set_weights([np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225]), np.array(0)])
    published.save_weights(path := tmp_path / "published.weights.h5")
    monkeypatch.setattr("keras.src.utils.file_utils.get_file", lambda *_, **__: str(path))
    downloaded, given = (
        infer(*model_and_weights("keras:EfficientNetB0", keras_weights=each), IMAGES).outputs["embeddings"]
        for each in ("imagenet", path)
    )
    assert np.abs(given - downloaded).max() <= 1e-4 * np.abs(downloaded).max() != 0


@pytest.mark.parametrize(
    ("name", "module"),
    with_slow(
        [("VGG16", "vgg16"), ("MobileNet", "mobilenet")],
        [
            ("MobileNetV3Small", "mobilenet_v3"),
            ("DenseNet121", "densenet"),
            ("EfficientNetV2B0", "efficientnet_v2"),
            ("ConvNeXtTiny", "convnext"),
        ],
    ),
)
def test_an_application_gets_its_weights_its_own_preprocessing_and_a_new_head(name, module, tmp_path):
    reference = getattr(keras.applications, name)(include_top=False, weights=None, input_shape=SHAPE)
    reference.save_weights(tmp_path / "given.weights.h5")
    model, weights = model_and_weights(f"keras:{name.lower()}", keras_weights=tmp_path / "given.weights.h5")
    expected = reference(getattr(keras.applications, module).preprocess_input(np.float32(IMAGES))).numpy().mean((1, 2))
    found = infer(model, weights, IMAGES).outputs["embeddings"]
    assert np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max() != 0
    assert weights["logits/kernel"].shape == (expected.shape[1], 10)
    assert {each.partition("/")[0] for each in weights} == {"backbone", "logits"}

    model.keep_source(tmp_path / "kept.keras")
    again = model_named(f"keras:{name}", SHAPE, kept=tmp_path / "kept.keras")
    np.testing.assert_array_equal(infer(again, weights, IMAGES).outputs["embeddings"], found)


def test_a_saved_model_trains_pruned_resumes_without_its_file_and_goes_to_every_format(data_dir, tmp_path, capsys):
    builders.smooth(SHAPE, 10).save(source := tmp_path / "saved.keras")
    flags = [
        f"--model={source}",
        f"--data-dir={data_dir}",
        "--batch-size=8",
        "--num-gpus=2",
        "--seed=1",
        "--train-steps=6",
    ]
    flags += ["--save-checkpoints-steps=3", "--eval-every-steps=6", "--gradient-histograms"]
    flags += ["--pruning_hparams=pruning_frequency=2,sparsity_function_end_step=4"]
    command(*flags, f"--job-dir={tmp_path / 'whole'}")
    source.unlink()
    job = shutil.copytree(
        tmp_path / "whole", tmp_path / "job", ignore=shutil.ignore_patterns("*-6.*", "best", "export")
    )
    command(*flags, f"--job-dir={job}")
    assert "Resuming from step 3" in capsys.readouterr().err
    assert_same(latest(job), latest(tmp_path / "whole"), 0)
    assert "conv/kernel_ORG" in events(job).Tags()["histograms"]

    served = serve(result_of(job)["export_dir"], image=IMAGES)
    assert served["embeddings"].shape == (4, 6)
    for kind in ("keras", "tflite", "onnx"):
        command("export", f"--job-dir={job}", f"--format={kind}", f"--output={tmp_path / f'out.{kind}'}")
    trained = keras.saving.load_model(tmp_path / "out.keras")
    assert np.mean(trained.get_layer("conv").kernel.numpy() == 0) == 0.5
    np.testing.assert_allclose(trained(np.float32(IMAGES)), served["logits"], atol=1e-5)
    lite = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(tmp_path / "out.tflite"))
    np.testing.assert_allclose(lite.get_signature_runner()(image=IMAGES)["logits"], served["logits"], atol=1e-5)
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "out.onnx")
    for name, value in zip(served, session.run(list(served), {"image": IMAGES})):
        np.testing.assert_allclose(value, served[name], atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"])[0] == "airplane"


def named(function):
    return f"--model={builders.__name__}:{function}"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([named("too_few")], "one logit for each of 10 classes"),
        ([named("two_outputs")], "gives several outputs"),
        ([named("unpinned"), "--precision=bfloat16"], "type bfloat16 that does not match type float32"),
        ([named("augmented"), "--xla"], "its layer RandomRotation does not support that; drop --xla"),
        ([named("nothing")], "returns a NoneType"),
        ([named("constrained")], "dense/kernel has a Keras constraint"),
        ([named("spectral")], "by itself"),
        ([named("noisy"), "--per-example-clip=1"], "--per-example-clip does not apply"),
        ([named("noisy"), "--activation-summaries=mean"], "--activation-summaries does not apply"),
        ([named("noisy"), "--data-format=channels_first"], "--data-format=channels_first does not suit"),
        ([named("noisy"), "--pruning_hparams=sparsity_structure=channel"], "channel pruning"),
        (["--model=keras:MobilNetV2"], "did you mean MobileNetV2"),
        (["--model=keras:Xception", "--keras-weights=none", "--image-size=32"], "--image-size"),
        (["--model=keras:Xception", "--keras-weights=absent.h5"], "does not exist"),
        (["--model=absent.keras"], "does not exist"),
        (["--model=old.h5"], "save it as a .keras file"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(flags, words, refused, tmp_path):
    assert words in refused("--synthetic", f"--job-dir={tmp_path / 'job'}", *flags)
    assert not (tmp_path / "job").exists()


def test_a_file_that_would_run_code_or_is_damaged_is_refused(refused, tmp_path):
    builders.with_lambda(SHAPE, 10).save(tmp_path / "lambda.keras")
    (tmp_path / "cut.keras").write_bytes((tmp_path / "lambda.keras").read_bytes()[:500])
    for name in ("lambda", "cut"):
        assert "safe mode" in refused(
            "--synthetic", f"--job-dir={tmp_path / 'job'}", f"--model={tmp_path / name}.keras"
        )


@pytest.mark.slow
@pytest.mark.no_exports
def test_convnext_reaches_onnx(tmp_path):
    flags = [
        "--model=keras:ConvNeXtTiny",
        "--keras-weights=none",
        "--image-size=32",
        "--batch-size=2",
        "--freeze=backbone",
    ]
    command("--synthetic", *flags, "--train-steps=1", f"--job-dir={tmp_path}")
    command("export", f"--job-dir={tmp_path}", "--format=onnx", f"--output={tmp_path}/m.onnx")
    (found,) = (
        pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "m.onnx").run(["logits"], {"image": IMAGES})
    )
    np.testing.assert_allclose(found, ce.predict(tmp_path, IMAGES)["logits"], atol=1e-4)
