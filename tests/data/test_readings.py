"""A folder is read in the one way that nothing contradicts, or each way is shown with its flag."""

import json
import re
import shlex
import zipfile

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.data.opening import open_dataset
from tests.helpers import as_given, command, encoded, result_of

pytestmark = pytest.mark.no_exports

NAMES = "ant", "bee", "fly"
KINDS = "Crawling", "Flying", "Flying"
LINEAR = "--model=tests.networks:Linear", "--train-steps=1"
ALL, SPLIT = range(24), ["train"] * 12 + ["validation"] * 6 + ["eval"] * 6
WORDS = {"train": "train", "validation": "val", "eval": "test"}


def fields(n):
    name, word = NAMES[n % 3], WORDS[SPLIT[n]]
    return {"n": n, "name": name, "kind": KINDS[n % 3], "number": n % 3, "word": word, "half": n % 2 + 1}


def lay_out(root, pattern, numbers=ALL, **files):
    """Image n has the shade n. A file's name has __ for a slash and _ for its dot."""
    for n in numbers:
        (path := root / pattern.format(**fields(n))).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(np.full((8, 8), n, np.uint8)))
    for name, text in files.items():
        (path := root / ".".join(name.replace("__", "/").rsplit("_", 1))).parent.mkdir(exist_ok=True)
        path.write_text(text)
    return root


def lines(pattern, numbers=ALL, header=""):
    return "".join(f"{line}\n" for line in filter(None, [header, *(pattern.format(**fields(n)) for n in numbers)]))


def read(root, *flags):
    """By shade: the subset that the user gave it, and its label."""
    own = as_given(parse_training([f"--data-dir={root}", *flags], "", needs_job_dir=False)[0])
    shades = own.read(np.arange(len(own)))[:, 0, 0, 0].tolist()
    found = list(zip(shades, zip(own.index.subsets, own.index.label_texts())))
    assert len(dict(found)) == len(found)
    return dict(found)


def expected(label="{name}", split=SPLIT):
    return {n: (split[n] if split else "train", label.format(**fields(n))) for n in ALL}


def by_subset(form, pattern, header=""):
    return {
        form.format(word): lines(pattern, [n for n in ALL if SPLIT[n] == subset], header)
        for subset, word in WORDS.items()
    }


def records(n):
    return {"file_name": f"p{n}.png", "label": NAMES[n % 3], "width": 8}


def hot(n):
    return f"p{n}.png, " + ", ".join(str(int(n % 3 == k)) for k in range(3))


TABLE = lines("p{n}.png,{name}", header="file,label")
UNSPLIT = {
    "a table beside dates": ("2024-03-0{half}/p{n}.png", {"labels_csv": TABLE}),
    "a table beside batches": ("batch{half}/p{n}.png", {"labels_csv": TABLE}),
    "a table that renames the folders": ("batch{number}/p{n}.png", {"labels_csv": TABLE}),
    "a table that chooses the depth": ("{kind}/{name}/p{n}.png", {"labels_csv": TABLE}),
    "a table of the same classes": ("{name}/p{n}.png", {"labels_csv": lines("p{n},{number}", header="id,class")}),
    "a table of sizes": ("{name}/p{n}.png", {"sizes_csv": lines("p{n}.png,1{n},{half}", header="file,width,height")}),
    "a list of classes": (
        "{name}/{n}.png",
        {"classes_txt": "0 ant\n1 bee\n2 fly\n", "README_txt": "See\n3.png\nor\nnot"},
    ),
    "a header of two rows, and a total": (
        "p{n}.png",
        {
            "_classes_csv": "\n".join(
                ["Photo set, Insects, Insects, Insects", "filename, ant, bee, fly", *map(hot, ALL), "all, 8, 8, 8"]
            )
        },
    ),
    "captions": ("{name}/p{n}.png", {"a_csv": lines("p{n},insect no. {n}", header="file,caption")}),
    "numbered paths": ("{name}/p{n}.png", {"images_txt": lines("{n} {name}/p{n}.png")}),
    "paths with spaces": ("my photos/p {n}.png", {"all_txt": lines("my photos/p {n}.png {name}")}),
    "JSON Lines": ("train/p{n}.png", {"train__metadata_jsonl": "\n".join(json.dumps(records(n)) for n in ALL)}),
    "a JSON list": ("p{n}.png", {"labels_json": json.dumps(list(map(records, ALL)))}),
    "JSON by image": ("p{n}.png", {"labels_json": json.dumps({f"p{n}.png": NAMES[n % 3] for n in ALL})}),
    "one-hot": ("p{n}.png", {"_classes_csv": "\n".join(["filename, ant, bee, fly", *map(hot, ALL)])}),
    "a folder for each image": ("{name}/case{n}/scan.png", {}),
}
WITH_SPLIT = {
    "prefixed folders": ("Final_{word}/Images/{name}/p{n}.png", {}),
    "patients in classes": ("{word}/{name}/patient-{word}-{half}-{name}/p{n}.png", {}),
    "lists of paths": ("images/{name}/p{n}.png", by_subset("meta__{}_txt", "{name}/p{n}")),
    "lists of paths and labels": ("images/p{n}.png", by_subset("{}_txt", "images/p{n}.png {name}")),
    "lists beside a table": ("p{n}.png", by_subset("{}_lst", "p{n}") | {"labels_csv": TABLE}),
    "a column of any name": ("p{n}.png", {"a_csv": lines("p{n},{word},{name}", header="id,phase,label")}),
    "columns that say yes or no": (
        "p{n}.png",
        {
            "a_csv": "name,label,is_valid,is_test\n"
            + "".join(f"p{n},{NAMES[n % 3]},{12 <= n < 18},{int(n > 17)}\n" for n in ALL)
        },
    ),
    "a split table beside class folders": ("{name}/p{n}.png", {"a_csv": lines("p{n},{word}", header="id,split")}),
}


@pytest.mark.parametrize("name", UNSPLIT | WITH_SPLIT)
def test_what_nothing_contradicts_is_read(name, tmp_path):
    pattern, files = (UNSPLIT | WITH_SPLIT)[name]
    assert read(lay_out(tmp_path, pattern, **files)) == expected(split=name in WITH_SPLIT and SPLIT)


def test_a_table_labels_the_test_images_of_class_folders(tmp_path):
    lay_out(tmp_path, "Final_Training/Images/0000{number}/p{n}.png", range(18))
    table = lines("p{n}.png;8;{number}", range(18, 24), "Filename;Roi.X1;ClassId")
    lay_out(tmp_path, "Final_Test/Images/p{n}.png", range(18, 24), GT_final_test_csv=table)
    assert read(tmp_path) == expected("0000{number}", ["train"] * 18 + ["eval"] * 6)


def test_class_folders_label_the_test_images_of_a_table(tmp_path):
    lay_out(tmp_path, "train/p{n}.png", range(18), train_csv=lines("p{n},{name}", range(18), "id,label"))
    assert read(lay_out(tmp_path, "test/{name}/p{n}.png", range(18, 24))) == expected(
        split=["train"] * 18 + ["eval"] * 6
    )


@pytest.mark.parametrize("pattern", ["{kind}/{{name}}/p{{n}}.png", "{{name}}/{kind}/p{{n}}.png"])
def test_masks_beside_the_images_are_no_examples(pattern, tmp_path, capsys):
    for kind in ("images", "masks"):
        lay_out(tmp_path, pattern.format(kind=kind))
    assert read(tmp_path) == expected(split=None) and "passing over 24 images" in capsys.readouterr().err


def test_a_copy_of_the_set_within_it_is_passed_over(tmp_path):
    assert read(lay_out(lay_out(tmp_path, "{word}/{name}/p{n}.png"), "again/{word}/{name}/p{n}.png")) == expected()


def test_a_workbooks_sheets(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Notes on our insects"])
    for subset, word in WORDS.items():
        sheet = book.create_sheet(word.title())
        for row in [["Insects"], [], ["Image", "Class"], *([n, NAMES[n % 3]] for n in ALL if SPLIT[n] == subset)]:
            sheet.append(row)
    book.save(lay_out(tmp_path, "images/{n:03}.png", **{"~$labels_xlsx": "a lock"}) / "labels.xlsx")
    assert read(tmp_path) == expected()


STALE = TABLE.replace("p0.png,ant", "p0.png,bee")
UNCLEAR = {
    "nested folders": ("{word}/{kind}/{name}/p{n}.png", {}, ["{kind}", "{name}"]),
    "nested folders and lists": (
        "{word}/{kind}/{name}/p{n}.png",
        by_subset("{}_txt", "{word}/{kind}/{name}/p{n}.png, {number}, {half}"),
        ["{kind}", "{name}", "{half}"],
    ),
    "dates alone": ("2024-03-0{half}/p{n}.png", {}, ["2024-03-0{half}"]),
    "a table with no header for labels": (
        "site{half}/p{n}.png",
        {"a_csv": lines("p{n},site{half},{name}", header="file,site,my diagnosis")},
        ["site{half}", "{name}"],
    ),
    "an annotation tool's table": (
        "upload/1/p{n}.png",
        {"a_csv": lines("{n},1,{name},/data/upload/1/p{n}.png,{half}", header="id,annotator,choice,image,seconds")},
        ["{name}", "{half}"],
    ),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_each_reading_that_is_shown_has_a_flag_that_gives_it(name, tmp_path, refused):
    pattern, files, labels = UNCLEAR[name]
    root = lay_out(tmp_path / "data", pattern, **files)
    message = refused(f"--data-dir={root}", f"--job-dir={tmp_path / 'job'}")
    assert message == refused("convert", "--dataset=folder", f"--source={root}", f"--data-dir={tmp_path / 'records'}")
    flags = [shlex.split(flag)[0] for flag in re.findall(r"[:;] ('?--[^;]+?) gives", message)]
    assert [read(root, flag) for flag in flags] == [expected(each, "{word}" in pattern and SPLIT) for each in labels]


@pytest.mark.parametrize(
    ("pattern", "files", "words"),
    [
        ("{name}/p{n}.png", {"labels_csv": STALE}, "labels.csv says otherwise"),
        ("{name}/p{n}.png", {"corrections_csv": "file,label\np0.png,bee\n"}, "covers only 1 of 24"),
        ("images/p{n}.png", {}, "No labels tell the images"),
        ("p{n}.png", {"a_csv": lines("p{n},{n}.5", header="id,price")}, "--label-column=price gives numbers"),
        ("p{n}.png", {"a_csv": lines("p{n},1,{number}", range(2), "id,ant,bee")}, "train with --task=multi_label"),
        ("p{n}.png", by_subset("{}_txt", "p{n} {name}") | {"val2_txt": "p0 ant"}, "another subset than"),
        ("p{n}.png", {"a_jsonl": '{"file": "p0.png"}\n{"file"'}, "Line 2 of"),
        ("p{n}.png", {"a_xlsx": "no workbook"}, "not a whole workbook"),
    ],
)
def test_what_is_contradicted_is_refused(pattern, files, words, tmp_path, refused):
    assert words in refused(
        f"--data-dir={lay_out(tmp_path / 'data', pattern, **files)}", f"--job-dir={tmp_path / 'job'}"
    )


@pytest.mark.parametrize("folders", ["images masks", "scans masks"])
def test_images_and_their_masks_are_no_classes(folders, tmp_path, refused):
    for folder in folders.split():
        lay_out(tmp_path / "data", f"{folder}/p{{n}}.png")
    assert "those are kinds of file" in refused(f"--data-dir={tmp_path / 'data'}", f"--job-dir={tmp_path / 'job'}")


def test_an_archive_of_images_is_to_be_unpacked(tmp_path, refused, capsys):
    (tmp_path / "data").mkdir()
    with zipfile.ZipFile(archive := tmp_path / "data/test.zip", "w") as packed:
        packed.writestr("ant/0.png", encoded(np.zeros((8, 8), np.uint8)))
    for given in (archive, archive.parent):
        assert "unpack it" in refused(f"--data-dir={given}", f"--job-dir={tmp_path / 'job'}")
        assert "unpack it" in refused(
            "convert", "--dataset=folder", f"--source={given}", f"--data-dir={tmp_path / 'out'}"
        )
    read(lay_out(archive.parent, "{name}/p{n}.png"))
    assert "the split in test.zip is not used" in capsys.readouterr().err


def test_a_jobs_classes_choose_the_reading(tmp_path, capsys):
    root = lay_out(tmp_path / "data", "{kind}/{name}/p{n}.png", range(18))
    command(f"--data-dir={root}", f"--job-dir={tmp_path / 'job'}", *LINEAR, "--labels=folders:2")
    other = lay_out(tmp_path / "other", "2024/{half}/{name}/p{n}.png", range(18, 24))
    command("evaluate", f"--job-dir={tmp_path / 'job'}", f"--data-dir={other}")
    assert json.loads(capsys.readouterr().out)["eval_examples"] == 6


def test_labels_are_left_out_by_name(tmp_path, capsys):
    root = lay_out(tmp_path / "data", "{word}/{name}/p{n}.png")
    lay_out(root, "test/not sure, really/p{n}.png", [0])
    command(
        "convert",
        "--dataset=folder",
        f"--source={root}",
        f"--data-dir={tmp_path}/out",
        "--exclude-labels=not sure, really",
    )
    kept = {n: own for n, own in expected().items() if own[1] != "bee"}
    assert read(root, "--exclude-labels=not sure, really", "--exclude-labels=bee") == kept
    assert read(tmp_path / "out", "--exclude-labels=bee") == kept
    assert read(root, "--exclude-labels=not sure, really", "--exclude-labels=bees") == expected()
    assert "no label of the data; did you mean bee?" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["sender", "folders:2"])
def test_a_group_stays_in_one_subset(column, tmp_path):
    rng, root, rows = np.random.default_rng(0), tmp_path / "data", ["image,sender,label"]
    for n in range(120):
        sender, name = f"sender{rng.integers(20)}", NAMES[n % 3]
        (root / name / sender).mkdir(parents=True, exist_ok=True)
        (root / name / sender / f"p{n}.png").write_bytes(encoded(np.full((8, 8), n, np.uint8)))
        rows.append(f"p{n},{sender},{name}")
    if column == "sender":
        (root / "images.csv").write_text("\n".join(rows))
    command("convert", "--dataset=folder", f"--source={root}", f"--data-dir={tmp_path}/out", f"--group-column={column}")

    def senders(data, **settings):
        config = ce.make_config(data_dir=data, labels="folders:1", **settings)
        subsets = open_dataset(config).subsets
        return [{name.split("/")[1] for name in subsets[subset].ids} for subset in WORDS]

    grouped = senders(root, group_column=column)
    assert grouped == senders(tmp_path / "out") and all(grouped) and sum(map(len, grouped)) == 20
    assert sum(map(len, senders(root))) > 30


def test_a_users_split_that_parts_a_group_is_not_scored_on_it(tmp_path, capsys):
    table = "id,label,patient\n" + "".join(f"p{n},{NAMES[n % 3]},{n % 22}\n" for n in ALL)
    root = lay_out(tmp_path / "data", "{word}/p{n}.png", all_csv=table)
    command(f"--data-dir={root}", f"--job-dir={tmp_path / 'job'}", *LINEAR, "--group-column=patient")
    assert "2 of the 6 eval images are of a group that is trained on" in capsys.readouterr().err
    assert [result_of(tmp_path / "job")[key] for key in ("eval_examples", "left_out")] == [4, 2]


TAGS = [("ant",), ("ant", "bee"), (), ("bee", "fly"), ("fly",), ("ant", "bee", "fly")] * 4


@pytest.mark.parametrize(
    "rows",
    [
        *(
            [f'p{n},"{form(own)}"' for n, own in enumerate(TAGS)]
            for form in (" ".join, "|".join, "; ".join, ", ".join, list)
        ),
        [f"p{n},{tag}" for n, own in enumerate(TAGS) for tag in own or [""]],
        [",".join([f"p{n}", *(str(float(name in own)) for name in NAMES)]) for n, own in enumerate(TAGS)],
    ],
    ids=["spaces", "bars", "semicolons", "commas", "lists", "a row for each", "a column for each"],
)
def test_tags_in_any_form(rows, tmp_path):
    header = "id,ant,bee,fly" if "1.0" in rows[0] else "id,tags"
    root = lay_out(tmp_path, "p{n}.png", a_csv="\n".join([header, *rows]))
    assert read(root, "--task=multi_label") == {n: ("train", "|".join(own)) for n, own in enumerate(TAGS)}


def test_numbers_as_they_are_written(tmp_path, refused):
    def table(*cells):
        return lay_out(
            tmp_path / "data",
            "p{n}.png",
            range(4),
            a_csv="id;kg\n" + "".join(f"p{n};{x}\n" for n, x in enumerate(cells)),
        )

    found = read(table("3,000", "-1,5", "2e3", "NA"), "--task=regression")
    assert found == {0: ("train", "3"), 1: ("train", "-1.5"), 2: ("train", "2000")}
    for cells in (
        ("3,000", "1,250", "7", "8"),
        ("1,5", "1.250", "7", "8"),
        ("1", "2", "3 kg", "4"),
        ("1", "2", "inf", "4"),
    ):
        message = refused(f"--data-dir={table(*cells)}", f"--job-dir={tmp_path / 'job'}", "--task=regression")
        assert "write 1 plain number" in message


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([" ".join(own) or "fly" for own in TAGS], "multi_label"),
        ([str(20 + 3 * (n // 2)) for n in ALL], "regression"),
        ([str(n // 2) for n in ALL], ""),
        (["golden retriever", "labrador retriever", "pug"] * 8, ""),
    ],
)
def test_classes_that_look_like_tags_or_numbers_are_pointed_out(labels, task, tmp_path, capsys):
    root = lay_out(
        tmp_path / "data", "p{n}.png", a_csv="id,label\n" + "".join(f"p{n},{x}\n" for n, x in enumerate(labels))
    )
    command("convert", "--dataset=folder", f"--source={root}", f"--data-dir={tmp_path / 'out'}")
    assert re.findall(r"look like .*; add --task=(\w+)", capsys.readouterr().err) == [task] * bool(task)
