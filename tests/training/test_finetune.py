"""From a folder of photos and PyTorch's weights to predictions."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator.data.batching.batches import Batches, InputShard
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.tools.tower_check import replicas_after
from tests.helpers import SMOOTH_PLAIN, Steps, assert_same, command, latest, model_named, result_of, serve

safetensors = pytest.importorskip("safetensors.numpy")
CLASSES = "blue", "green", "red"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Of several sizes and formats. Their left and right ends are white, which no central crop would see."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for label, name in enumerate(CLASSES):
        (root / name).mkdir()
        for number in range(20):
            pixels = rng.integers(0, 120, (40 + number, 150, 3), np.uint8) + np.uint8(40 * np.eye(3)[2 - label])
            pixels[:, :12] = pixels[:, -12:] = 255
            Image.fromarray(pixels).save(root / name / f"{number}.{('jpg', 'png', 'bmp')[number % 3]}")
    (root / "red" / "cut.jpg").write_bytes((root / "red" / "0.jpg").read_bytes()[:900])
    return root


def torch_shapes(blocks):
    """Written out from torchvision's naming, not from ours."""
    shapes, inputs = {"conv1": (64, 3, 7, 7)}, 64
    for stage, count in enumerate(blocks, 1):
        for number in range(count):
            at, width = f"layer{stage}.{number}", 32 << stage
            shapes |= {f"{at}.conv1": (width, inputs, 3, 3), f"{at}.conv2": (width, width, 3, 3)}
            shapes |= {f"{at}.downsample.0": (width, inputs, 1, 1)} if width != inputs else {}
            inputs = width
    norms = {name.replace("conv", "bn").replace("sample.0", "sample.1"): shape[:1] for name, shape in shapes.items()}
    leaves = {
        f"{name}.{leaf}": shape
        for name, shape in norms.items()
        for leaf in ("weight", "bias", "running_mean", "running_var")
    }
    return (
        {f"{name}.weight": shape for name, shape in shapes.items()}
        | leaves
        | {"fc.weight": (1000, 512), "fc.bias": (1000,)}
    )


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    values = {
        name: (rng.random(shape, np.float32) - 0.5) * 3 / np.prod(shape[1:]) ** 0.5 + (2 if name.endswith("var") else 0)
        for name, shape in torch_shapes([2] * 4).items()
    }
    values = {name: np.float32(value) for name, value in values.items()}
    safetensors.save_file(values | {"bn1.num_batches_tracked": np.array(7)}, path)
    return path, values


@pytest.fixture(scope="module")
def job(photos, pretrained, tmp_path_factory):
    job, before = tmp_path_factory.mktemp("job"), sorted(photos.rglob("*"))
    flags = [f"--data-dir={photos}", f"--job-dir={job}", f"--warm-start-from={pretrained[0]}", "--freeze=stem|stage"]
    command("--recipe=finetune", *flags, "--image-size=32", "--train-epochs=2", "--eval-every-epochs=2", "--seed=1")
    assert sorted(photos.rglob("*")) == before
    return job


def test_the_backbone_is_pytorchs_and_the_head_is_new(job, pretrained):
    stored, values = latest(job), pretrained[1]
    expected = {"stage3/block1/projection/conv/kernel": values["layer3.0.downsample.0.weight"].transpose(2, 3, 1, 0)}
    expected |= {"stem/conv/kernel": values["conv1.weight"].transpose(2, 3, 1, 0)}
    assert_same(stored, expected | {"stage4/block2/norm2/moving_variance": values["layer4.1.bn2.running_var"]}, 0)
    assert stored["logits/kernel"].shape == (512, 3) and "logits/kernel/adam_m" in stored


def test_weights_of_another_network_or_a_damaged_file_are_refused(pretrained, refused, tmp_path, capsys):
    flags = ["--synthetic", "--image-size=32", f"--job-dir={tmp_path / 'job'}"]
    assert "another network" in refused(*flags, "--model=resnet34", f"--warm-start-from={pretrained[0]}")
    assert "correct --model" in refused(*flags, "--model=resnet50", f"--warm-start-from={pretrained[0]}")
    (tmp_path / "model.safetensors").write_bytes(pretrained[0].read_bytes()[:99999])
    assert "not a whole" in refused(*flags, "--model=resnet18", f"--warm-start-from={tmp_path}")
    assert "names no model" in refused(*flags, "--model=resnet18", "--warm-start-from=hf://resnet18")
    assert not (tmp_path / "job").exists()


def test_the_recipe_asks_the_hub_for_its_models_weights(monkeypatch, refused, tmp_path):
    def unreachable(*asked, revision):
        raise OSError(f"no way to {asked}")

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", unreachable)
    said = refused("--synthetic", "--recipe=finetune", "--model=resnet34", f"--job-dir={tmp_path}")
    assert "('timm/resnet34.a1_in1k', 'model.safetensors')" in said and "give its folder" in said


@pytest.mark.parametrize(
    ("rest", "file", "revision"),
    [
        ("@refs/pr/1", "model.safetensors", "refs/pr/1"),
        ("@refs%2Fpr%2F1/a/b", "a/b", "refs/pr/1"),
        ("@v2/b", "b", "v2"),
    ],
)
def test_a_revision_may_be_a_pull_request(rest, file, revision, monkeypatch, refused, tmp_path):
    def unreachable(*asked, revision):
        raise OSError(f"no way to {(*asked, revision)}")

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", unreachable)
    said = refused("--synthetic", f"--warm-start-from=hf://owner/name{rest}", f"--job-dir={tmp_path}")
    assert str(("owner/name", file, revision)) in said


@pytest.mark.parametrize(("depth", "parameters"), [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032)])
def test_parameter_counts_are_torchvisions(depth, parameters):
    specs = model_named(f"resnet{depth}", (224, 224, 3), 1000).weights
    assert sum(np.prod(spec.shape) for spec in specs.values() if spec.trainable) == parameters


def test_crops_see_all_of_a_photo_and_kept_records_give_the_folders_batches(photos, tmp_path, capsys):
    command("convert", "--dataset=folder", f"--source={photos}", f"--data-dir={tmp_path}", "--keep-size")
    configs = [
        ce.make_config(data_dir=folder, preprocessing="photo", resize="crop", image_size=24)
        for folder in (photos, tmp_path)
    ]
    direct, converted = (
        Batches(open_dataset(config), "train", InputShard(200, 0, 200), 0, True)(0) for config in configs
    )
    assert_same(direct, converted, 0)
    assert 3 < (direct["image"][:, :, 0].min((1, 2)) > 200).sum() < 50
    assert len(re.findall("cannot read .*cut.jpg", capsys.readouterr().err)) == 2


def test_the_head_has_a_rate_of_its_own_on_gpus_too():
    plain = Steps(model=SMOOTH_PLAIN)
    (faster,) = replicas_after(Steps(0, model=SMOOTH_PLAIN, head_lr_factor=3, variable_strategy="replicated").plan, 1)
    factors = {name: 3 if name.startswith("logits/") else 1 for name in plain.plan.model.weights}
    assert_same(faster, {n: plain.before[n] + f * (plain.after[n] - plain.before[n]) for n, f in factors.items()})


def test_a_cameras_photos_are_resized_though_they_share_a_size(tmp_path):
    for number in range(8):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (400, 300)).save(tmp_path / "ab"[number % 2] / f"{number}.jpg")
    assert open_dataset(ce.make_config(data_dir=tmp_path)).spec.shape == (224, 224, 3)


def test_the_recipe_enlarges_small_images_four_times_at_most(data_dir, photos):
    shapes = [open_dataset(ce.make_config(data_dir=each, recipe="finetune")).spec.shape for each in (data_dir, photos)]
    assert shapes == [(128, 128, 3), (224, 224, 3)]


def test_a_folder_of_images_holds_no_job(photos, tmp_path, refused):
    folder = shutil.copytree(photos, tmp_path / "photos")
    flags = [f"--data-dir={folder}", "--model=tests.networks:Linear", "--image-size=8", "--train-steps=1"]
    assert "put --job-dir outside it" in refused(*flags, f"--job-dir={folder / 'job'}")


def test_every_way_to_predict_agrees_and_evaluate_counts_it(job, photos, tmp_path, capsys):
    command("predict", f"--job-dir={job}", f"--input={photos}", f"--output={tmp_path / 'all.csv'}", "--top-k=2")
    rows = list(csv.DictReader((tmp_path / "all.csv").open()))
    assert list(rows[0]) == ["id", "class", "label", "probability", "true_label", "class_2", "label_2", "probability_2"]
    paths = [row["id"] for row in rows]
    assert [row["true_label"] for row in rows] == [path.split("/")[-2] for path in paths]
    mixed = [
        path if "jpg" in path else Image.open(path) if "png" in path else np.asarray(Image.open(path)) for path in paths
    ]
    found = ce.predict(job, mixed)
    assert found["labels"].tolist() == [row["label"] for row in rows]
    second = np.sort(found["probabilities"])[:, -2]
    np.testing.assert_allclose([float(row["probability_2"]) for row in rows], second, atol=1e-5)
    served = serve(result_of(job)["export_dir"], "serving_bytes", image_bytes=[(photos / "blue/1.png").read_bytes()])
    np.testing.assert_allclose(served["logits"][0], found["logits"][paths.index(f"{photos}/blue/1.png")], atol=0.02)
    stored = latest(job)
    np.testing.assert_allclose(
        served["embeddings"] @ stored["logits/kernel"] + stored["logits/bias"], served["logits"], atol=1e-4
    )
    with pytest.raises(ce.UserError, match="uint8 pixels from 0 to 255"):
        ce.predict(job, np.zeros((2, 8, 8, 3)))

    capsys.readouterr()
    command("evaluate", f"--job-dir={job}", "--subset=train")
    report, ids = (
        json.loads(capsys.readouterr().out),
        open_dataset(ce.make_config(data_dir=photos)).subsets["train"].ids,
    )
    rows = {name: rows[paths.index(f"{photos}/{name}")] for name in ids}
    for each in report["classes"]:
        said, there = (
            {name for name, row in rows.items() if row[column] == each["label"]} for column in ("label", "true_label")
        )
        precision, recall = len(said & there) / max(len(said), 1), len(said & there) / len(there)
        assert (each["precision"], each["recall"], each["examples"]) == (precision, recall, len(there))
        assert each["f1"] == pytest.approx(2 * precision * recall / (precision + recall or 1))
    wrong = [name for name, row in rows.items() if row["label"] != row["true_label"]]
    assert report["accuracy"] == pytest.approx(1 - len(wrong) / len(rows)) and report["top_5_accuracy"] == 1
    assert 0 < len(report["worst_mistakes"]) == min(25, len(wrong)) and {
        m["id"] for m in report["worst_mistakes"]
    } <= set(wrong)
    assert Image.open(job / "mistakes-train.png").width > 96


def test_top_5_and_the_worst_mistakes_follow_the_probabilities(trained, data_dir, capsys):
    features, labels = next(iter(ce.make_input_fn(ce.make_config(data_dir=data_dir), "eval")()))
    command("evaluate", f"--job-dir={trained}", "--checkpoint=40", f"--mistakes={trained.parent / 'sheet.png'}")
    report, probabilities = (
        json.loads(capsys.readouterr().out),
        ce.predict(trained, features["image"], 40)["probabilities"],
    )
    in_top = (np.argsort(-probabilities)[:, :5] == labels.numpy()[:, None]).any(1)
    assert report["top_5_accuracy"] == in_top.mean()
    own, wrong = probabilities[np.arange(37), labels], probabilities.argmax(1) != labels
    assert [int(each["id"]) for each in report["worst_mistakes"]] == [i for i in np.argsort(own) if wrong[i]][:25]
    assert report["loss"] == pytest.approx(-np.log(own).mean(), rel=1e-4)
