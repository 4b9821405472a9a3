"""An accuracy comes from images that the model never saw, however the data changes."""

import csv
import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.data.subsets import drawing
from tests.formats import record
from tests.helpers import ROOT, command, latest, result_of, write_records

pytestmark = pytest.mark.no_exports

RELEASED = ROOT / "tests/formats/c4704b1"
NAMES = "cat", "dog", "fox"


def add(folder, numbers, names=NAMES, size=(8, 8)):
    """BMP files, whose digests no compressor's version can change. Each class is brighter in one colour."""
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 128, (*size, 3), np.uint8)
        pixels[..., number % len(names)] += 100
        (parent := folder / names[number % len(names)]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(parent / f"{number:03}.bmp")
    return folder


def flags_of(data, job, *more):
    return [f"--data-dir={data}", f"--job-dir={job}", "--model=tests.networks:Linear", "--train-steps=1", *more]


def train(data, job, *more):
    command(*flags_of(data, job, *more))
    return job


def rows_of(job):
    with (job / "examples-used.csv").open() as file:
        return list(csv.DictReader(file))


def files_in(job, subset):
    return {row["id"] for row in rows_of(job) if row["subset"] == subset}


def subsets_of(data):
    dataset = open_dataset(ce.make_config(data_dir=data))
    return {name: subset for subset in ("train", "validation", "eval") for name in dataset.subsets[subset].ids}


def evaluate(capsys, job, *flags):
    capsys.readouterr()
    command("evaluate", f"--job-dir={job}", *flags)
    said = capsys.readouterr()
    return json.loads(said.out), said.err


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A folder and a job that was trained on it. Neither may be changed."""
    root = tmp_path_factory.mktemp("first")
    return add(root / "photos", range(150)), train(root / "photos", root / "job", "--train-steps=20", "--seed=1")


def test_an_images_subset_follows_from_its_sha256_alone(first, tmp_path):
    def expected(path):
        tenth = int(hashlib.sha256(path.read_bytes()).hexdigest(), 16) * 10 >> 256
        return {0: "eval", 1: "validation"}.get(tenth, "train")

    photos = shutil.copytree(first[0], tmp_path / "photos")
    assert {row["id"]: row["subset"] for row in rows_of(first[1])} == subsets_of(photos)
    add(photos, range(150, 170))
    (photos / "cat/000.bmp").unlink()
    (photos / "dog/001.bmp").rename(photos / "dog/z.bmp")
    shutil.copy(photos / "fox/002.bmp", photos / "fox/copy.bmp")
    command("convert", "--dataset=folder", f"--source={photos}", f"--data-dir={tmp_path / 'records'}")
    by_sha256 = {str(path.relative_to(photos)): expected(path) for path in photos.glob("*/*")}
    assert subsets_of(photos) == subsets_of(tmp_path / "records") == by_sha256


def test_more_records_move_no_other_into_validation(tmp_path):
    def held_out(numbers):
        examples = [{"image": bytes([n] * 3072), "label": n % 2, "id": n} for n in numbers]
        write_records(tmp_path / "train.tfrecords", examples)
        return {name for name, subset in subsets_of(tmp_path).items() if subset != "train"}

    before = held_out(range(1, 200))
    assert held_out(range(199, -1, -1)) - {"0"} == before and 10 < len(before) < 30


@pytest.mark.parametrize("seed", range(20))
def test_rare_classes_reach_every_subset_that_they_can_and_copies_stay_together(seed):
    rng = np.random.default_rng(seed)
    counts = np.r_[1, 2, 4, rng.integers(1, 40, 7), 200]
    labels, digests = np.repeat(np.arange(11), counts), rng.integers(0, 2**64, counts.sum(), np.uint64)
    order = rng.permutation(np.r_[np.arange(len(labels)), rng.integers(0, len(labels), 30)])
    subsets, moved = drawing.by_content(labels[order], digests[order], drawing.HELD_OUT)
    assert len(set(zip(order, subsets))) == len(labels)
    for label, count in enumerate(counts):
        own = [subset for number, subset in set(zip(order, subsets)) if labels[number] == label]
        assert own.count("train") >= min(count, 2) and (len(set(own)) == 3 or own.count("train") <= 2)
    drawn = [{0: "eval", 1: "validation"}.get(int(digest) * 10 >> 64, "train") for digest in digests[order]]
    assert (subsets != drawn).tolist() == moved.tolist()


def test_a_move_for_a_rare_class_is_named(first, tmp_path, capsys):
    photos = add(shutil.copytree(first[0], tmp_path / "photos"), range(200, 204), ["rare"])
    job = train(photos, tmp_path / "job")
    (name, subset), *_ = re.findall(r"too rare .*: (rare/\S+) to (\w+)", capsys.readouterr().err)
    assert name in files_in(job, subset)
    assert {row["subset"] for row in rows_of(job) if row["label"] == "rare"} == {"train", "validation", "eval"}


def test_what_any_earlier_job_trained_on_is_left_out(first, tmp_path, capsys):
    trained = sorted(files_in(first[1], "train"))
    other = train(add(tmp_path / "other", range(300, 330)), tmp_path / "second", f"--warm-start-from={first[1]}/best")
    for subset, numbers in (("train", range(400, 409)), ("val", range(410, 416)), ("test", range(420, 426))):
        add(tmp_path / "third" / subset, numbers)
    for subset, name in (("val", trained[0]), ("test", trained[1]), ("test", trained[2])):
        shutil.copy(first[0] / name, tmp_path / "third" / subset / name.replace(".bmp", "-again.bmp"))
    job = train(tmp_path / "third", tmp_path / "job", f"--warm-start-from={other}/model.ckpt-1")
    assert "Leaving out 2 of the 8 test images" in capsys.readouterr().err
    shutil.rmtree(other)
    command(*flags_of(tmp_path / "third", job, "--train-steps=2"))
    result = result_of(job)
    assert (result["eval_examples"], result["left_out"], result["validation_left_out"]) == (6, 2, 1)
    report, _ = evaluate(capsys, job)
    assert (report["eval_examples"], report["left_out"], report["accuracy"]) == (6, 2, result["accuracy"])


def test_shared_files_and_copies_in_another_class_are_listed(tmp_path, capsys):
    photos = add(tmp_path / "photos/train", range(60)).parent
    add(photos / "test", range(5))
    shutil.copy(photos / "train/cat/006.bmp", photos / "test/dog/wrong.bmp")
    for run in (["convert", "--dataset=folder", f"--source={photos}", f"--data-dir={tmp_path / 'records'}"], None):
        command(*run or flags_of(photos, tmp_path / "job"))
        said = capsys.readouterr().err
        assert "6 of the 6 eval images are also train images:\n  test/cat/000.bmp (cat) is train/cat/000.bmp" in said
        assert "1 image has a copy in another class:\n  test/dog/wrong.bmp (dog) is train/cat/006.bmp (cat)" in said
    result, job = result_of(tmp_path / "job"), tmp_path / "job"
    assert (result["left_out"], result["eval_examples"]) == (6, len(files_in(job, "validation")))
    assert "measured on the validation images" in said
    assert {row["id"]: row["copy_of"] for row in rows_of(job)}["test/dog/wrong.bmp"] == "train/cat/006.bmp"


def test_a_result_on_nothing_but_training_images_says_so(tmp_path, capsys):
    for subset in ("train", "val", "test"):
        add(tmp_path / "photos" / subset, range(9))
    result = result_of(train(tmp_path / "photos", tmp_path / "job"))
    assert "all 9 test images were trained on" in result["caveat"] and result["caveat"] in capsys.readouterr().err


def test_evaluate_scores_all_of_a_new_folder_by_its_classes_names(first, tmp_path, capsys, refused):
    new = add(tmp_path / "new", range(501, 546), size=(12, 20))
    shutil.rmtree(new / "cat")
    (new / "fox/503.bmp").rename(new / "dog/wrong.bmp")
    paths = sorted(new.glob("*/*"))
    right = ce.predict(first[1], paths)["labels"] == [path.parent.name for path in paths]
    report, _ = evaluate(capsys, first[1], f"--data-dir={new}")
    assert (report["eval_examples"], report["accuracy"]) == (30, right.mean()) and 0 < right.mean() < 1

    shutil.rmtree(new / "dog")
    for subset in ("train", "validation", "eval"):
        shutil.copy(first[0] / max(files_in(first[1], subset)), new / f"fox/{subset}.bmp")
    report, said = evaluate(capsys, first[1], f"--data-dir={new}")
    assert (report["eval_examples"], report["left_out"]) == (15, 2) and "Leaving out 2 of the 17 images" in said

    evaluating = "evaluate", f"--job-dir={first[1]}", f"--data-dir={new}"
    for path in set(new.glob("*/*")) - {new / "fox/train.bmp"}:
        path.unlink()
    assert "trained or validated on all 1 images" in refused(*evaluating)
    add(new, [0], ["wolf"])
    assert "and not wolf" in refused(*evaluating)


def test_resized_records_still_know_their_files(first, tmp_path, capsys):
    command("convert", "--dataset=folder", f"--source={first[0]}", f"--data-dir={tmp_path}/out", "--image-size=12")
    job = train(tmp_path / "out", tmp_path / "job")
    grown = add(shutil.copytree(first[0], tmp_path / "grown"), range(150, 180))
    assert evaluate(capsys, job, f"--data-dir={grown}")[0]["eval_examples"] == len(files_in(job, "eval")) + 30


def test_a_warm_start_keeps_the_heads_rows_by_name(first, tmp_path, capsys):
    settings = {"data_dir": add(tmp_path, range(30), ["ant", "cat", "fox"]), "model": "tests.networks:Linear"}
    fresh, warm = (ce.create_network(ce.make_config(**settings, warm_start_from=each))[1] for each in ("", first[1]))
    for name, before in latest(first[1]).items():
        if name in warm:
            np.testing.assert_array_equal(warm[name], np.stack([fresh[name][..., 0], *before[..., [0, 2]].T], -1))
    assert "keeps 2 classes, by name; new: ant; dropped: dog." in capsys.readouterr().err


def test_a_refusal_of_changed_data_names_the_files(first, tmp_path, refused):
    photos, job = (shutil.copytree(each, tmp_path / each.name) for each in first)
    gone, altered, relabelled = sorted(files_in(job, "train"))[:3]
    (photos / gone).unlink()
    Image.new("RGB", (8, 8)).save(photos / altered)
    (photos / relabelled).rename(photos / "fox/other.bmp")
    add(photos, [150])
    how = f"added: cat/150.bmp; removed: {gone}; changed: {altered}; relabelled or in another subset: fox/other.bmp"
    assert how in refused(*flags_of(photos, job, "--train-steps=30"))
    (job / "index.npz").write_bytes((job / "index.npz").read_bytes()[:-9])
    assert "index.npz is not as the job wrote it" in refused("evaluate", f"--job-dir={job}", f"--data-dir={photos}")
    (job / "index.npz").unlink()
    assert how in refused(*flags_of(photos, job, "--train-steps=30"))
    written = (job / "examples-used.csv").read_text()
    for change in ((",", ";"), (",validation,", ", validation,")):
        (job / "examples-used.csv").write_text(written.replace(*change))
        assert "not as the job wrote it" in refused("evaluate", f"--job-dir={job}", f"--data-dir={photos}")


def test_names_that_a_spreadsheet_would_run_are_not_taken_for_changes(tmp_path, refused):
    photos = add(tmp_path / "photos", range(30), ["-5", "=x"])
    job = train(photos, tmp_path / "job")
    gone = min(files_in(job, "train")).lstrip("'")
    (photos / gone).unlink()
    assert f"(removed: {gone});" in refused(*flags_of(photos, job, "--train-steps=2"))


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The folder and the job that release c4704b1 trained on it, and the flags of a warm start from that."""
    monkeypatch.chdir(ROOT)
    record.write_data(tmp_path / "data")
    job = shutil.copytree(RELEASED / "folder", tmp_path / "old")
    flags = [*record.words_of("folder", tmp_path / "data", tmp_path / "new"), f"--warm-start-from={job}"]
    return tmp_path / "data/folder", job, [*flags, "--train-steps=1"]


def released_subsets():
    return subsets_of(RELEASED / "converted")


def test_a_warm_start_on_a_released_jobs_own_data_keeps_its_split(released, tmp_path):
    command(*released[2])
    assert {row["id"]: row["subset"] for row in rows_of(tmp_path / "new")} == released_subsets()


def test_where_a_released_jobs_images_cannot_be_found_the_result_says_so_for_good(released, tmp_path, capsys):
    folder, job, flags = released
    (folder / "a/00.bmp").unlink()
    command(*flags)
    assert f"{job} kept no list" in result_of(tmp_path / "new")["caveat"]
    shutil.rmtree(job)
    assert "kept no list" in evaluate(capsys, tmp_path / "new")[0]["caveat"]


def test_released_records_keep_their_split_as_their_folder_grows(released, tmp_path):
    folder, records = released[0], shutil.copytree(RELEASED / "converted", tmp_path / "records")
    manifest = json.loads((records / "manifest.json").read_text())
    Path(records, "manifest.json").write_text(json.dumps(manifest | {"source": str(folder)}))
    expected = released_subsets()
    for change in (lambda: add(folder, range(20), ["a"]), lambda: (folder / "b/01.bmp").rename(folder / "b/z.bmp")):
        change()
        command("convert", "--dataset=folder", f"--source={folder}", f"--data-dir={records}", "--image-size=8")
        now = {name.replace("b/z", "b/01"): subset for name, subset in subsets_of(records).items()}
        assert now.items() >= expected.items() and len(now) == 120
        expected = now
