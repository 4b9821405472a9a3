"""Image files in the layouts that people have give the examples that plain class folders do."""

import json
import shutil

import numpy as np
import pytest

from cifar10_estimator import make_config
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.data.subsets import drawing
from tests.helpers import command, encoded, write_cifar_binary, write_records

pytestmark = pytest.mark.no_exports

NAMES = ("café", "dog, big", "zebra")
COUNTS = {"train": 12, "validation": 3, "eval": 6}


def picture(subset, number):
    """Its shade says which it is."""
    return encoded(np.full((8, 8), 50 * list(COUNTS).index(subset) + number, np.uint8))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def convert(tmp_path, *flags, dataset="folder"):
    command("convert", f"--dataset={dataset}", f"--source={tmp_path / 'raw'}", f"--data-dir={tmp_path / 'out'}", *flags)
    return open_dataset(make_config(data_dir=tmp_path / "out"))


def shades_and_classes(dataset, *subsets):
    found = [
        (examples.read(np.arange(len(examples))), examples.labels) for examples in map(dataset.subsets.get, subsets)
    ]
    return sorted((int(i[0, 0, 0]), dataset.spec.class_names[n]) for each in found for i, n in zip(*each))


def expected(*subsets):
    return [(50 * list(COUNTS).index(subset) + n, NAMES[n % 3]) for subset in subsets for n in range(COUNTS[subset])]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def table(rng, rows):
    """As a spreadsheet might save (image, label[, split]) rows."""
    header = [pick(rng, "id", "Image", "file_name", "photo"), pick(rng, "label", "Class", "breed"), "split"]
    lines = [header[: len(rows[0])], *(rows[i] for i in rng.permutation(len(rows)))]
    if rng.random() < 0.5:  # pandas' index, and a column that is of no use
        lines = [[str(n - 1) if n else "", *line, "width" if not n else "8"] for n, line in enumerate(lines)]
    separator, order = pick(rng, ",", ";", "\t"), rng.permutation(len(lines[0]))
    quote = pick(rng, lambda cell: f'"{cell}"', lambda cell: f'"{cell}"' if separator in cell else cell)
    text = [separator.join(quote(line[n]) for n in order) for line in lines]
    text = pick(rng, [], ["Our photos", ""], [f"sep={separator}"]) + text + pick(rng, [], [separator, ""])
    return pick(rng, "\n", "\r\n").join(text).encode(pick(rng, "utf-8", "utf-8-sig", "utf-16", "cp1252"))


LAYOUTS = ["class folders", "splits in classes", "table for each", "table in each", "split column", "one image folder"]


@pytest.mark.parametrize("seed", range(60))
def test_any_layout_gives_the_same_examples(seed, tmp_path):
    rng, layout, rows = np.random.default_rng(seed), LAYOUTS[seed % len(LAYOUTS)], []
    base = tmp_path / "raw" / pick(rng, "", "archive")
    words = pick(rng, "train val test", "Training_set Validation_set Test_set", "seg_train seg_val seg_test").split()
    inner, form = pick(rng, "", "images"), pick(rng, "{name}.png", "{name}", "{path}", "C:\\data\\{backslashed}")
    for (subset, count), word in zip(COUNTS.items(), words):
        for n in range(count):
            name = f"{n:03}" if "table" in layout else f"{word}-{n}"
            folder = {
                "class folders": f"{word}/{NAMES[n % 3]}/{inner}",
                "splits in classes": f"{NAMES[n % 3]}/{word}",
                "one image folder": "images",
            }.get(layout, f"{word}/{inner}")
            put(path := base / folder / f"{name}.png", picture(subset, n))
            path = str(path.relative_to(base))
            rows.append([form.format(name=name, path=path, backslashed=path.replace("/", "\\")), NAMES[n % 3], word])
        if layout in ("table for each", "table in each", "one image folder"):
            place = f"{word}/metadata.csv" if layout == "table in each" else f"{word}Labels.csv"
            put(base / place, table(rng, [row[:2] for row in rows[-count:]]))
    if layout == "split column":
        put(base / "labels.tsv", table(rng, rows))
    put(base / "sample_submission.csv", b"id,label\n000,zebra\n001,zebra\n")

    dataset = convert(tmp_path)
    assert dataset.spec.class_names == NAMES
    for subset in COUNTS:
        assert shades_and_classes(dataset, subset) == expected(subset)
        assert (tmp_path / "raw" / dataset.subsets[subset].ids[0]).is_file()


@pytest.fixture
def flat(tmp_path):
    """Numbered files in train/ and test/, as competitions have them."""
    for subset, word in (("train", "train"), ("eval", "test")):
        for n in range(COUNTS[subset]):
            put(tmp_path / f"raw/{word}/{n}.png", picture(subset, n))
    return lambda text, name="labels.csv": put(tmp_path / "raw" / name, text.encode())


ROWS = "".join(f'{n},"{NAMES[n % 3]}"\n' for n in range(12))


@pytest.mark.parametrize("text", ["id,label\n" + ROWS, ROWS, "no.,animal\n" + ROWS.replace(',"', '.0, "')])
def test_an_unlabelled_test_folder_is_passed_over(text, flat, tmp_path, capsys):
    flat(text)
    flat("id,age\n0,3\n1,3\n", "test.csv")
    assert shades_and_classes(convert(tmp_path), *COUNTS) == expected("train")
    assert "passing over 6 images that have no label or no subset" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "No labels tell the images"),
        ("id,colour,size\n" + ROWS.replace("\n", ",big\n"), "--label-column=colour gives 3 labels"),
        ("id,label\n" + ROWS + "0,zebra\n", "Line 14 of"),
        ("id,label\n" + ROWS.replace('"café"', "Café", 1), "spell a class one way"),
        ("id,label\n" + ROWS.replace('"dog, big"', "dog, big", 1), "stray quote or separator"),
        ("id,label\n" + ROWS.replace('"café"', '"café', 1), "has a quote that is not closed"),
        ("id,label\n" + ROWS.replace("zebra", "zebra.", 1), "spell a class one way"),
        ("id,label\n" + ROWS.replace("zebra", "zebra\0", 1), "control character"),
        ("a,b,label\n" + "".join(f"{n},{11 - n},{n % 2}x\n" for n in range(12)), "--image-column"),
    ],
)
def test_a_table_that_is_unclear_is_refused(text, message, flat, tmp_path, refused):
    flat(text)
    assert message in refused("convert", "--dataset=folder", f"--source={tmp_path}/raw", f"--data-dir={tmp_path}/out")


def test_flags_choose_the_table_and_its_columns_and_skipped_lines_are_named(flat, tmp_path, capsys):
    flat("a,b,c,d\n" + "".join(f'{11 - n},{n},x,"{NAMES[n % 3]}"\n' for n in range(13)) + "0,0,x,N/A", "../table.txt")
    dataset = convert(tmp_path, f"--labels={tmp_path}/table.txt", "--image-column=B", "--label-column=4")
    assert shades_and_classes(dataset, *COUNTS) == expected("train")
    log = capsys.readouterr().err
    assert "name no image that is there: 14." in log and "have no label: 15." in log


def test_tiny_imagenets_layout(tmp_path):
    for n in range(12):
        put(tmp_path / f"raw/train/{NAMES[n % 3]}/images/{n}.JPEG", picture("train", n))
        put(tmp_path / f"raw/test/images/test_{n}.JPEG", picture("eval", n))
    for n in range(3):
        put(tmp_path / f"raw/val/images/val_{n}.JPEG", picture("validation", n))
    rows = "".join(f"val_{n}.JPEG\t{NAMES[n]}\t0\t0\t63\t63\n" for n in range(3))
    put(tmp_path / "raw/val/val_annotations.txt", rows.encode())
    dataset = convert(tmp_path)
    assert shades_and_classes(dataset, "validation") == expected("validation")
    assert shades_and_classes(dataset, "train", "eval") == expected("train")


@pytest.mark.parametrize(
    ("folders", "classes"), [("car train", ("car", "train")), ("cat dog test unlabeled", ("cat", "dog"))]
)
def test_a_splits_name_is_no_class_but_a_train_is(folders, classes, tmp_path):
    for folder in folders.split():
        for n in range(5):
            put(tmp_path / f"raw/{folder}/{n}.png", picture("train", n))
    assert convert(tmp_path).spec.class_names == classes


@pytest.mark.parametrize("named", [True, False])
def test_parquet(named, tmp_path, refused):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    (tmp_path / "raw/data").mkdir(parents=True)
    for subset, word in zip(COUNTS, ("train", "validation", "test")):
        numbers = range(COUNTS[subset])
        labels = [-1 if word == "test" else 2 - n % 3 for n in numbers] if named else [NAMES[n % 3] for n in numbers]
        images = [{"bytes": picture(subset, n), "path": None} for n in numbers]
        about = {"info": {"features": {"label": {"names": NAMES[::-1], "_type": "ClassLabel"}}}} if named else {}
        content = pyarrow.table({"img": images, "label": labels}, metadata={"huggingface": json.dumps(about)})
        parquet.write_table(content, path := tmp_path / f"raw/data/{word}-00000-of-00001.parquet", row_group_size=5)
    dataset = convert(tmp_path, dataset="parquet")
    assert shades_and_classes(dataset, *COUNTS) == expected(*list(COUNTS)[: 2 if named else 3])
    assert dataset.subsets["validation"].ids[2] == "data/validation-00000-of-00001.parquet:2"
    path.write_bytes(path.read_bytes()[:-9])
    assert "not a whole" in refused(
        "convert", "--dataset=parquet", f"--source={path.parent}", f"--data-dir={tmp_path}/b"
    )


@pytest.mark.parametrize(
    ("files", "unused"),
    [
        ({"train": "train-0-of-1", "validation": "eval-0-of-1-9fa3", "eval": "test-0-of-1"}, "test_ood-0-of-1"),
        ({"train": "train", "validation": "val", "eval": "test"}, "eval"),
        (
            {"train": "partial-train/0000", "validation": "validation/0000", "eval": "partial-test/0000"},
            "test_ood/0000",
        ),
    ],
)
def test_parquet_splits_are_never_merged(files, unused, tmp_path, capsys):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for subset, name in [*files.items(), ("train", unused)]:
        numbers, path = range(COUNTS[subset]), tmp_path / f"raw/{name}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        columns = {"img": [picture(subset, n) for n in numbers], "label": [NAMES[n % 3] for n in numbers]}
        parquet.write_table(pyarrow.table(columns), path)
    dataset = convert(tmp_path, dataset="parquet")
    assert [shades_and_classes(dataset, subset) for subset in COUNTS] == list(map(expected, COUNTS))
    assert f"passing over {path}," in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(20))
def test_a_hold_out_takes_a_tenth_of_each_class_and_never_a_whole_one(seed):
    rng = np.random.default_rng(seed)
    counts = np.r_[1, 3, rng.integers(1, 300, 8)]
    labels = rng.permutation(np.repeat(np.arange(10), counts))
    held = drawing.by_position(labels, ["validation"]) == "validation"
    taken = np.bincount(labels[held], minlength=10)
    assert (abs(taken - counts / 10) < 1.1).all() and (taken < counts).all() and taken[counts >= 3].all()


def as_first_released(folder):
    """No ids unless they are paths, and a manifest with neither source nor kind of hold-out."""
    manifest = json.loads((folder / "manifest.json").read_text())
    kept = {name: manifest[name] for name in ("dataset", "shape", "class_names", "counts", "files", "unreadable")}
    (folder / "manifest.json").write_text(json.dumps(kept | {"format_version": 1}))


def test_an_id_is_the_place_in_the_source_also_in_the_first_releases_records(tmp_path):
    images = np.arange(50, dtype=np.uint8).repeat(4).reshape(50, 2, 2)
    for subset, count in (("train", 50), ("t10k", 7)):
        for kind, array in (("images", images[:count]), ("labels", np.arange(count, dtype=np.uint8) % 2)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            put(tmp_path / f"raw/{subset}-{kind}-idx{array.ndim}-ubyte", header + array.tobytes())

    def places():
        subsets = open_dataset(make_config(data_dir=tmp_path / "out")).subsets
        for examples in map(subsets.get, COUNTS):
            positions = np.arange(len(examples))
            assert [int(examples.ids[n]) for n in positions] == examples.read(positions)[:, 0, 0, 0].tolist()
        return subsets["validation"].ids.tolist()

    convert(tmp_path, dataset="mnist")
    released = [5, 10, 23, 33, 47]  # what the first release holds out of 50
    assert places() != list(map(str, released))
    for subset, own in (("validation", released), ("train", sorted(set(range(50)) - set(released)))):
        write_records(tmp_path / f"out/{subset}.tfrecords", [{"image": bytes([n] * 4), "label": n % 2} for n in own])
    as_first_released(tmp_path / "out")
    assert places() == list(map(str, released))
    convert(tmp_path, dataset="mnist")
    assert places() == list(map(str, released))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_a_conversion_replaces_only_the_records_of_its_own_source(tmp_path, refused):
    def add(folder, numbers, prefix=""):
        for n in numbers:
            put(tmp_path / folder / NAMES[n % 3] / f"{prefix}{n}.png", picture("eval" if prefix else "train", n))

    add("raw", range(12))
    add("other", range(12), "other-")
    other = "convert", "--dataset=folder", f"--source={tmp_path}/other", f"--data-dir={tmp_path}/out"
    convert(tmp_path)
    for change, message in ((lambda _: None, f"records of {tmp_path}/raw"), (as_first_released, "other records")):
        change(tmp_path / "out")
        before = contents(tmp_path / "out")
        assert message in refused(*other) and contents(tmp_path / "out") == before
    add("raw", range(12, 15))
    assert len(shades_and_classes(convert(tmp_path), *COUNTS)) == 15


def test_records_without_a_manifest_are_replaced_only_by_the_same_examples(data_dir, tmp_path, refused):
    write_cifar_binary(tmp_path / "raw")
    out = shutil.copytree(data_dir, tmp_path / "out", ignore=shutil.ignore_patterns("manifest.json"))
    write_records(out / "eval.tfrecords", [{"image": bytes(3072), "label": 1}])
    before = contents(out)
    for flag in (f"--source={tmp_path}/raw", "--dataset=shapes"):
        assert "already holds other records" in refused("convert", flag, f"--data-dir={out}")
    assert contents(out) == before
    shutil.copy(data_dir / "eval.tfrecords", out)
    assert convert(tmp_path, dataset="cifar10").subsets["validation"].ids[1] == "161"
