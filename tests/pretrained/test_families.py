"""Each family's arithmetic against timm's and transformers', and what is read from their configurations."""

import json
import shutil

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator import hub
from cifar10_estimator.compat import tf
from cifar10_estimator.models.adapters import model_of
from cifar10_estimator.models.backend import Backend
from cifar10_estimator.models.contract import Context
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.plain import PlainModel
from cifar10_estimator.towers.devices import choose_devices
from cifar10_estimator.towers.inference import Predictor
from tests.helpers import with_slow
from tests.models.library_features import CONFIGS, DEVIATION, MEAN, PROCESSOR, some_of
from tests.models.timm_logits import IMAGES
from tests.pretrained.published import GOLDEN, write_configuration

USUAL = ["vit", "dinov2", "registers", "convnext", "resnet", "vit_tiny_patch16_224", "tf_mobilenetv3_small_075"]


def first_weights(model, **settings):
    return ce.create_network(ce.make_config(model=model, synthetic=True, num_gpus=0, **settings))


@pytest.mark.parametrize("name", with_slow(USUAL, [each for each in CONFIGS if each not in USUAL]))
def test_the_features_are_the_librarys_in_plain_tensorflow_and_on_our_kernels(name, published):
    network, weights = first_weights(published(name), image_size=IMAGES.shape[1])
    model, expected = model_of(network), GOLDEN[name]["features"]
    on_towers = Predictor(model, choose_devices(network.config), len(IMAGES))
    for found in (PlainModel(model)(weights, {"image": IMAGES}), on_towers(weights, IMAGES)):
        np.testing.assert_allclose(some_of(found["embeddings"]), expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "layers", "leading"),
    [("registers", ["block1", "block2", "block3"], 5), ("convnext_atto", ["stage2", "stage3"], 0)],
)
def test_rich_features_are_the_means_and_the_extremes_of_normalised_patches(
    name, layers, leading, published, monkeypatch
):
    network, weights = first_weights(published(name), image_size=IMAGES.shape[1], rich_features=True)
    model, recorded, record = model_of(network), {}, Layers.record
    on_towers = Predictor(model, choose_devices(network.config), len(IMAGES))(weights, IMAGES)["embeddings"]
    monkeypatch.setattr(Layers, "record", lambda net, layer, x: recorded.setdefault(layer, record(net, layer, x)))
    model.apply(
        {name: tf.constant(each) for name, each in weights.items()}, {"image": tf.constant(IMAGES)}, Context(Backend())
    )

    grids = [np.reshape(recorded[layer], (len(IMAGES), -1, recorded[layer].shape[-1])) for layer in layers]
    grids = [(each - each.mean(2, keepdims=True)) / np.sqrt(each.var(2, keepdims=True) + 1e-6) for each in grids]
    if leading:
        grids[-1] = grids[-1] * weights["backbone/final/norm/gamma"] + weights["backbone/final/norm/beta"]
    grids = [each[:, leading:] for each in grids]
    expected = np.hstack([*(each.mean(1) for each in grids), grids[-1].max(1), grids[-1].min(1)])
    np.testing.assert_allclose(on_towers[:, -expected.shape[1] :], expected, atol=5e-3)


def preprocessing_of(folder):
    config = ce.make_config(model=folder, resize="crop")
    own = config.pretrained
    return config.image_size, config.crop_fraction, config.interpolation, own.mean, own.deviation


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (PROCESSOR, (32, 0.8, "bicubic", MEAN, DEVIATION)),
        ({"size": 48, "image_mean": MEAN, "image_std": MEAN}, (48, 1, "bilinear", MEAN, MEAN)),
        ({"size": {"height": 40, "width": 40}, "do_normalize": False}, (40, 1, "bilinear", [0] * 3, [1] * 3)),
        ({"size": 64, "crop_pct": 0.9, "do_normalize": False, "resample": 3}, (64, 0.9, "bicubic", [0] * 3, [1] * 3)),
        (
            {"size": {"shortest_edge": 384}, "crop_pct": 0.9, "rescale_factor": 2 / 255}
            | {"image_mean": [1] * 3, "image_std": [1] * 3},
            (384, 1, "bilinear", [0.5] * 3, [0.5] * 3),
        ),
    ],
)
def test_transformers_preprocessing_is_read(processor, expected, tmp_path):
    assert preprocessing_of(write_configuration(tmp_path, CONFIGS["vit"], processor)) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_timms_is_read_from_its_new_files_and_its_old(encoding, tmp_path):
    new = CONFIGS["resnet26"]
    for config in (new, {"architecture": "resnet26", **new["pretrained_cfg"]}):
        (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
        assert preprocessing_of(tmp_path) == (64, 0.9, "bicubic", MEAN, DEVIATION)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (CONFIGS["resnet26"] | {"architecture": "resnetblur50"}, "is a resnetblur50, which we cannot build; choose"),
        (CONFIGS["resnet26"] | {"architecture": "vit_base_patch16_clip_224"}, "convnext_atto to convnext_large"),
        (CONFIGS["resnet26"] | {"model_args": {"act_layer": "gelu"}}, "resnet26 with its own act_layer"),
        ({"model_type": "swin"}, "is a swin, which"),
        (CONFIGS["dinov2"] | {"use_swiglu_ffn": True}, "dinov2 with use_swiglu_ffn=True"),
        (CONFIGS["resnet"] | {"downsample_in_bottleneck": True}, "with downsample_in_bottleneck"),
        ({"model_type": "vit"}, "it lacks 'hidden_size'"),
        (CONFIGS["vit"] | {"layer_norm_eps": None}, "it gives the epsilon as None"),
        (CONFIGS["convnext"] | {"depths": [1, 2.5]}, "it gives the blocks as [1, 2.5]"),
        ({"architecture": "resnet18", **CONFIGS["resnet26"]["pretrained_cfg"], "mean": [np.nan] * 3}, "[NaN, NaN"),
        ({"size": 3}, "not one of timm's or transformers'"),
        ({"format_version": 1}, "is a job; give it as --warm-start-from"),
    ],
)
def test_what_we_cannot_build_is_refused_by_name(config, words, refused, tmp_path):
    assert words in refused(f"--model={write_configuration(tmp_path, config)}", f"--job-dir={tmp_path / 'job'}")


def test_a_folder_that_lacks_a_file_or_has_other_weights_is_refused(published, refused, tmp_path):
    folder = shutil.copytree(published("vit"), tmp_path / "model")
    flags = [f"--model={folder}", "--synthetic", f"--job-dir={tmp_path / 'job'}"]
    shutil.copy(published("registers") / "model.safetensors", folder)
    assert "correct --model" in refused(*flags)
    for name in ("model.safetensors", "preprocessor_config.json", "config.json"):
        (folder / name).unlink()
        assert f"has no {name}" in refused(*flags)
    assert "write hf://timm/resnet18" in refused("--model=timm/resnet18", *flags[1:])
    assert not (tmp_path / "job").exists()


def test_a_warm_start_reads_the_configuration_beside_the_weights(published, refused, tmp_path, capsys):
    folder = shutil.copytree(published("resnet26"), tmp_path / "model")
    flags = ["--synthetic", "--image-size=32", f"--job-dir={tmp_path / 'job'}", f"--warm-start-from={folder}"]
    assert f"another network than resnet50; write --model={folder}" in refused("--model=resnet50", *flags)
    write_configuration(folder, CONFIGS["resnet26"] | {"architecture": "resnetblur50"})
    assert "is a resnetblur50" in refused("--model=resnet50", *flags)
    other = CONFIGS["resnet26"]["pretrained_cfg"] | {"mean": [0.5] * 3}
    write_configuration(folder, CONFIGS["resnet26"] | {"pretrained_cfg": other})
    first_weights(published("resnet26"), image_size=32, warm_start_from=folder)
    assert "another mean and deviation" in capsys.readouterr().err


def test_weights_in_16_bits_load(published, tmp_path):
    import ml_dtypes
    from safetensors.numpy import load_file, save_file

    folder, (_, expected) = (
        shutil.copytree(published("registers"), tmp_path / "m"),
        first_weights(published("registers")),
    )
    for dtype in (np.float16, ml_dtypes.bfloat16):
        stored = load_file(published("registers") / "model.safetensors")
        save_file({name: value.astype(dtype) for name, value in stored.items()}, folder / "model.safetensors")
        for name, value in first_weights(folder)[1].items():
            assert value.dtype == np.float32 and np.abs(value - expected[name]).max() < 0.01


@pytest.mark.slow
def test_dinov2_comes_from_the_hub_at_one_revision():
    try:
        config = ce.make_config(model="hf://facebook/dinov2-small", synthetic=True, image_size=28)
    except hub.Unavailable as error:
        pytest.skip(str(error))
    own = config.pretrained
    assert (own.size, own.crop_fraction, own.interpolation, own.licence) == (224, 0.875, "bicubic", "apache-2.0")
    assert len(own.revision) == 40 and config.warm_start_from == f"hf://facebook/dinov2-small@{own.revision}"
    assert ce.create_network(config)[1]["backbone/stem/positions"].shape == (5, 384)
