"""Images of one subject stay in one subset, whether the user says which they are or not."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

import cifar10_estimator as ce
from cifar10_estimator.data.grouping import choosing, likeness, linking, nearest
from cifar10_estimator.data.grouping.finding import with_found_groups
from cifar10_estimator.data.grouping.looks import Looks, looks_of
from cifar10_estimator.data.index import Index, text_column
from cifar10_estimator.data.label_kinds import CLASSES
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.data.subsets.by_groups import folds_by_group, held_out_by_group
from cifar10_estimator.training.plan import make_plan
from tests.data.subjects import in_letters, partition, save, shot, subject, used, write_subjects
from tests.helpers import TINY, command, result_of

pytestmark = pytest.mark.no_exports


def train(data, job, *flags):
    command(
        f"--data-dir={data}", f"--job-dir={job}", f"--model={TINY}", "--train-steps=1", "--train-batch-size=8", *flags
    )
    return used(job)


def index_of(data, **settings):
    return make_plan(ce.make_config(data_dir=data, model=TINY, **settings)).dataset.index


def by_name(index, column):
    return {name.rpartition("/")[2]: value for name, value in zip(index.ids, column)}


def groups_of(rows):
    return partition({name: row["group"] or name for name, row in rows.items()})


@pytest.fixture(scope="module")
def shots(tmp_path_factory):
    root = tmp_path_factory.mktemp("shots")
    truth = write_subjects(root / "data", range(30))
    return root / "data", root / "job", truth, train(root / "data", root / "job")


def test_mirrored_turned_and_relit_copies_share_a_group_and_a_subset(shots):
    _, job, truth, rows = shots
    assert groups_of(rows) == partition(truth)
    for subset in ("validation", "eval"):
        assert sorted(row["label"] for row in rows.values() if row["subset"] == subset) == sorted("abc" * 4)
    assert len({(truth[name], row["subset"]) for name, row in rows.items()}) == 30
    assert (result_of(job)["eval_examples"], result_of(job)["eval_groups"], result_of(job)["left_out"]) == (12, 3, 0)


def test_one_line_says_what_was_found_and_none_turns_it_off(shots, tmp_path, capsys):
    data, job, truth, _ = shots
    train(data, job)
    assert (
        "By their thumbnails, 120 of the 120 images are look-alikes, in 30 groups of up to 4."
        in capsys.readouterr().err
    )
    rows = train(data, tmp_path / "job", "--group-column=none")
    assert "look-alikes" not in capsys.readouterr().err and not any(row["group"] for row in rows.values())
    assert len({(truth[name], row["subset"]) for name, row in rows.items()}) > 30


def test_a_set_without_repeats_is_drawn_as_if_nothing_had_been_looked_for(tmp_path):
    write_subjects(tmp_path, range(150), takes=[0])
    found, plain = index_of(tmp_path), index_of(tmp_path, group_column="none")
    assert found.found_by and not found.groups.any() and (found.subsets == plain.subsets).all()


def test_the_published_case_of_augmented_copies(real_data):
    if not (case := real_data.parent / "cases" / "augmented_copies").is_dir():
        pytest.skip("the case is not beside the real data")
    index = index_of(case)
    assert len({(name.partition("_jpg")[0], subset) for name, subset in zip(index.ids, index.subsets)}) == 30


def test_a_grown_set_keeps_its_groups_and_a_new_image_joins_its_own(shots, tmp_path):
    _, job, _, before = shots
    truth = write_subjects(tmp_path / "data", range(45), takes=range(5))
    rows = train(tmp_path / "data", tmp_path / "job", f"--warm-start-from={job}")
    assert groups_of(rows) == partition(truth) and result_of(tmp_path / "job")["left_out"] == 0
    assert all(rows[name]["subset"] == row["subset"] for name, row in before.items())
    assert len({(truth[name], row["subset"]) for name, row in rows.items()}) == 45


def test_records_keep_what_convert_found_as_their_folder_grows(tmp_path):
    def converted(count, takes):
        truth = write_subjects(tmp_path / "data", range(count), range(takes))
        command("convert", "--dataset=folder", f"--source={tmp_path}/data", f"--data-dir={tmp_path}/records")
        index = open_dataset(ce.make_config(data_dir=tmp_path / "records")).index
        assert partition(by_name(index, index.groups)) == partition(truth)
        assert len(set(zip(index.groups, index.subsets))) == count
        return by_name(index, zip(index.groups, index.subsets))

    assert converted(30, 3).items() < converted(40, 4).items()


def test_look_alikes_are_left_out_of_your_own_test_and_the_whole_score_stands_beside(tmp_path, capsys):
    data = tmp_path / "data"
    write_subjects(data / "train", range(60), takes=[0])
    write_subjects(data / "test", range(100, 115), takes=[0])
    write_subjects(data / "test", [3, 4], takes=[3])
    rows = train(data, tmp_path / "job")
    said, result = capsys.readouterr().err, result_of(tmp_path / "job")
    test = [data / row["id"] for row in rows.values() if row["subset"] == "eval"]
    are_right = ce.predict(tmp_path / "job", test)["labels"] == [path.parent.name for path in test]
    are_new = [path.stem not in (in_letters(3, 3), in_letters(4, 3)) for path in test]
    assert (result["left_out"], result["eval_examples"]) == (2, 15)
    assert (result["accuracy"], result["accuracy_with_left_out"]) == (are_right[are_new].mean(), are_right.mean())
    assert said.endswith(f"With the 2 left out, it is {are_right.mean():.2%}.\n")
    assert ce.open_job(tmp_path / "job").evaluate()["accuracy_with_left_out"] == are_right.mean()


def test_subsets_that_each_have_repeats_and_share_none_lose_nothing(tmp_path):
    write_subjects(tmp_path / "train", range(30))
    write_subjects(tmp_path / "test", range(100, 115))
    assert make_plan(ce.make_config(data_dir=tmp_path, model=TINY)).unseen["eval"].left_out == 0


def test_a_large_set_of_tiny_images_keeps_its_test_whole(tmp_path, monkeypatch):
    write_subjects(tmp_path / "train", range(30), takes=[0])
    write_subjects(tmp_path / "test", range(25, 40), takes=[1])
    assert index_of(tmp_path).groups.any()
    monkeypatch.setattr(choosing, "_LEAST_OF_A_BENCHMARK", 45)
    assert not index_of(tmp_path).groups.any()


def test_new_photos_of_subjects_that_were_found_are_left_out_of_evaluate(shots, tmp_path):
    _, job, truth, rows = shots
    write_subjects(tmp_path, [*range(30), *range(100, 109)], takes=[4])
    tested = {truth[name] for name, row in rows.items() if row["subset"] == "eval"}
    opened = ce.open_job(job, model=TINY)
    assert opened.evaluate(tmp_path)["eval_examples"] == 9 + len(tested)
    assert opened.evaluate(tmp_path, group_column="none")["eval_examples"] == 39


def write_patients(root, patients, first=0):
    """Their images look nothing alike."""
    for patient in patients:
        for number in range(first + 10 * patient, first + 10 * patient + 3):
            save(root / "ab"[patient % 2] / f"scan {number}_p{patient}.png", subject(number))


@pytest.mark.parametrize("part", ["name:3", r"name:_(p\d+)", r"name:p\d+"])
def test_groups_come_from_a_part_of_the_name(part, tmp_path):
    write_patients(tmp_path, range(20))
    index = index_of(tmp_path, group_column=part)
    assert partition(by_name(index, index.groups)) == partition(
        by_name(index, [n.rpartition("_")[2] for n in index.ids])
    )
    assert len(set(zip(index.groups, index.subsets))) == 20


@pytest.mark.parametrize(("part", "words"), [("9", "gives no image a group"), ("(", "not valid"), ("0", "no part")])
def test_a_part_that_no_name_has_is_refused(part, words, shots, refused, tmp_path):
    assert words in refused(f"--data-dir={shots[0]}", f"--job-dir={tmp_path}", f"--group-column=name:{part}")


def test_known_patients_never_count_in_a_score(tmp_path, capsys):
    data, job = tmp_path / "data", tmp_path / "job"
    for subset, patients, first in (("train", range(8), 0), ("val", [8, 9], 0), ("test", [9, 10, 11], 5)):
        write_patients(data / subset, patients, first)
    train(data, job, "--group-column=name:3", "--train-subset=train+validation")
    assert (result_of(job)["left_out"], result_of(job)["eval_examples"]) == (3, 6)

    write_patients(tmp_path / "new", [0, 1, 8, 20, 21], first=1000)
    data.rename(tmp_path / "gone")
    capsys.readouterr()
    command("evaluate", f"--job-dir={job}", f"--data-dir={tmp_path}/new", f"--model={TINY}")
    summary = json.loads(capsys.readouterr().out)
    assert (summary["left_out"], summary["eval_examples"], summary["eval_groups"]) == (9, 6, 2)


def found(embeddings, ids=None, times=None, classes=None):
    """By embeddings, as the thumbnails are noise."""
    count, rng = len(embeddings), np.random.default_rng(1)
    ids = ids or [f"a/{in_letters(row)}.jpg" for row in range(count)]
    classes = np.zeros(count, np.int32) if classes is None else classes
    index = Index.of(CLASSES, "ab", ids, classes, digests=rng.integers(1, 2**63, count, np.uint64))
    times = np.full(count, np.nan) if times is None else times
    looks = Looks(rng.integers(0, 256, (count, 12, 12, 3), np.uint8), times, embeddings)
    return with_found_groups(index, looks, index.subsets, np.zeros(count, bool))


def around(subjects, spread):
    rng = np.random.default_rng(0)
    return rng.normal(size=(subjects.max() + 1, 300))[subjects] + rng.normal(0, spread, (len(subjects), 300))


def are_the_same(index, subjects):
    return partition(dict(enumerate(index.group_keys()))) == partition(dict(enumerate(subjects)))


@pytest.mark.parametrize("each", [2, 6, 80])
def test_groups_of_any_size_are_found(each):
    subjects = np.arange(480) // each
    assert are_the_same(found(around(subjects, 0.2)), subjects)


@pytest.mark.parametrize("hint", ["names", "numbers", "times"])
def test_a_hint_joins_what_looks_alone_would_not(hint):
    subjects = np.arange(240) // 3
    embeddings = around(subjects, 1)
    evidence = {
        "names": {"ids": [f"a/p{own}_{in_letters(row)}.jpg" for row, own in enumerate(subjects * 37 % 80)]},
        "numbers": {"ids": [f"a/IMG_{row}.jpg" for row in range(240)]},
        "times": {"times": subjects * 600.0 + np.arange(240) % 3},
    }[hint]
    assert not found(embeddings).groups.any()
    assert are_the_same(index := found(embeddings, **evidence), subjects) and hint in index.found_by
    shuffled = found(np.random.default_rng(2).permutation(embeddings), **evidence)
    assert not shuffled.groups.any() and hint not in shuffled.found_by


def test_a_kind_in_the_names_is_no_subject():
    kinds = np.arange(240) // 30
    ids = [f"a/{in_letters(kind)}_{in_letters(row, 1)}.jpg" for row, kind in enumerate(kinds)]
    assert not found(around(kinds, 1.5), ids).groups.any()


def test_a_class_that_is_one_long_video_is_parted_with_a_warning(caplog):
    walk = np.cumsum(np.random.default_rng(0).normal(size=(100, 300)) * np.geomspace(1, 2, 100)[:, None], 0)
    index = found(np.r_[walk, 10 * around(np.arange(100), 1)], classes=np.arange(200, dtype=np.int32) // 100)
    assert np.unique(index.group_keys(), return_counts=True)[1].max() <= 50
    assert "most images of a look alike" in caplog.text


def test_times_are_read_from_exif(tmp_path):
    for number in range(6):
        save(tmp_path / "ab"[number % 2] / f"{number}.jpg", shot(number, 0), taken=70 * number if number else None)
    Image.fromarray(shot(9, 0)).save(tmp_path / "a/9.jpg", exif=b"Exif\0\0nonsense")
    dataset = open_dataset(ce.make_config(data_dir=tmp_path))
    examples = dataset.examples("train+validation+eval")
    times = by_name(examples.index, looks_of(examples, dataset.spec).times)
    assert times["5.jpg"] - times["1.jpg"] == 280 and np.isnan([times["0.jpg"], times["9.jpg"]]).all()


def test_neighbours_are_scipys_and_trees_find_the_close_ones(monkeypatch):
    vectors = nearest.of_length_one(around(np.arange(3000) // 2, 0.2))
    distances = cdist(vectors, vectors, "cosine") + 9 * np.eye(3000)
    np.testing.assert_allclose(nearest.nearest(vectors, 5).distances, np.sort(distances)[:, :5], atol=1e-5)
    monkeypatch.setattr(nearest, "_EXACT", 1000)
    monkeypatch.setattr(nearest, "_LEAF", 200)
    rows = nearest.nearest(vectors, 5).rows
    assert (rows[:, 0] == distances.argmin(1)).mean() > 0.95 and all(len(set(own)) == 5 for own in rows)


@pytest.mark.parametrize("seed", range(3))
def test_groups_are_scipys_components(seed):
    one, other = np.random.default_rng(seed).integers(0, 400, (2, 150))
    firsts, _ = linking.grouped(linking.Links(one, other, np.zeros(150)), np.zeros(400, int))
    _, expected = connected_components(coo_matrix((np.ones(150), (one, other)), (400, 400)), directed=False)
    assert partition(dict(enumerate(firsts))) == partition(dict(enumerate(expected)))


def test_blank_images_are_no_fault():
    assert (likeness.by_thumbnails(np.zeros((9, 12, 12, 3), np.uint8), np.zeros(9, int)).ratios >= 1).all()


@pytest.mark.parametrize("seed", range(10))
def test_hold_outs_and_folds_keep_their_shares_and_cover_the_classes(seed):
    rng = np.random.default_rng(seed)
    of_groups = np.repeat(np.arange(4), [60, 25, 10, 3])
    groups = np.repeat(np.arange(98), rng.geometric(0.15, 98) + 1)
    classes = np.where(rng.random(len(groups)) < 0.05, 0, of_groups[groups])
    keys = rng.integers(1, 2**63, 98, np.uint64)[groups]
    subsets = held_out_by_group(classes, keys, ("eval", "validation"), text_column([""] * len(keys)))
    assert len(set(zip(keys, subsets))) == 98 and len(set(zip(classes, subsets))) == 12
    assert all(0.08 < np.mean(subsets == subset) < 0.13 for subset in ("eval", "validation"))
    folds = folds_by_group(classes, keys, 5)
    assert len(set(zip(keys, folds))) == 98 and np.abs(np.bincount(folds) / len(folds) - 0.2).max() < 0.04
    assert all(len(set(folds[classes == own])) == 5 for own in range(3))
