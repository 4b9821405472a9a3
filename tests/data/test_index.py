"""The index that a job stores, and the cache that stands behind it."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator.arrays import cache
from cifar10_estimator.data.layouts import readings
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.jobs import index_file
from cifar10_estimator.jobs.directory import JobDirectory
from tests.helpers import command, write_records

pytestmark = pytest.mark.no_exports


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its photos are beside it. Their table gives each a label and one of twenty patients."""
    root, rng = tmp_path_factory.mktemp("indexed"), np.random.default_rng(0)
    (photos := root / "photos").mkdir()
    for n in range(60):
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(photos / f"{n}.png")
    rows = [f"{n}.png,{'ab'[n % 2]},patient {n // 3}" for n in range(60)]
    (photos / "labels.csv").write_text("\n".join(["image,label,patient", *rows]))
    flags = ["--model=tests.networks:Linear", "--train-steps=1", "--train-batch-size=8", "--group-column=patient"]
    command(f"--data-dir={photos}", f"--job-dir={root / 'job'}", "--seed=1", *flags)
    return root / "job"


def test_a_job_and_converted_records_hold_the_folders_index(job, tmp_path):
    stored = index_file.read(JobDirectory(job)).settled.index
    command(
        "convert",
        "--dataset=folder",
        f"--source={job.parent / 'photos'}",
        f"--data-dir={tmp_path}",
        "--group-column=patient",
    )
    converted = open_dataset(ce.make_config(data_dir=tmp_path)).index

    def rows(index):
        return sorted(zip(index.ids, index.label_texts(), index.digests, index.groups, index.subsets))

    assert rows(converted) == rows(stored)
    assert len(set(stored.groups)) == len(set(zip(stored.groups, stored.subsets))) == 20


def test_labels_are_looked_up_until_their_table_changes(job, monkeypatch):
    table = job.parent / "photos" / "labels.csv"
    with monkeypatch.context() as patch, ce.open_job(job) as opened:
        patch.delattr(readings, "choose")  # so that any guess fails
        before = opened.evaluate(subset="train")["accuracy"]
    original = table.read_text()
    table.write_text(original.replace(",a,", ",c,").replace(",b,", ",a,").replace(",c,", ",b,"))
    with ce.open_job(job) as opened:
        after = opened.evaluate(subset="train")["accuracy"]
    table.write_text(original)
    assert before != 0.5 and after == pytest.approx(1 - before)


def test_one_long_id_takes_room_only_once(tmp_path):
    def peak(name, first_id):
        (folder := tmp_path / name).mkdir()
        ids = [first_id, *(b"%d" % n for n in range(1, 2000))]
        pixels = np.random.default_rng(0).integers(0, 256, (2000, 12), np.uint8)
        records = ({"image": pixels[n].tobytes(), "label": n % 2, "id": ids[n]} for n in range(2000))
        write_records(folder / "train.tfrecord", records)
        tracemalloc.start()
        index = open_dataset(ce.make_config(data_dir=folder, image_shape="2,2,3")).index
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert first_id.decode() in index.ids
        return most

    assert peak("short", b"x") + 1_000_000 > peak("long", b"x" * 1000)  # one padded column would take 8 MB


def test_any_damage_to_a_cache_entry_is_a_miss_or_harmless(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_dir", lambda: tmp_path)
    arrays = {"numbers": np.arange(9.0), "texts": np.array(["a", "é"], object)}
    entry = cache.Cache("kind", "key")
    entry.save(arrays)
    (path,) = tmp_path.rglob("*.npz")
    whole = path.read_bytes()
    np.testing.assert_equal(entry.load(arrays), arrays)
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))]
    misses = 0
    for content in [*flipped, *(whole[:length] for length in range(0, len(whole), 7))]:
        path.write_bytes(content)
        loaded = entry.load(arrays)
        if loaded is None:
            misses += 1
        else:  # such as a bit of a member's date
            np.testing.assert_equal(loaded, arrays)
    assert misses > len(whole) / 2
