"""The reader accounts for every row, column and image, or refuses."""

import json
import re
import subprocess

import numpy as np
import pytest
from PIL import Image

import cifar10_estimator as ce
from cifar10_estimator import UserError
from cifar10_estimator.data.index import digest_of
from tests.data.layouts import LAYOUTS, drawn, index_of, put, text
from tests.data.test_readings import ALL, NAMES, SPLIT, TABLE, expected, lay_out, lines, read
from tests.helpers import MAIN, encoded

pytestmark = pytest.mark.no_exports


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_every_layout_gives_the_same_index(layout, seed, tmp_path):
    are_tags = seed % 2
    names, examples = drawn(np.random.default_rng(seed), are_tags)
    layout(tmp_path, names, examples)
    index = index_of(tmp_path, *["--task=multi_label"] * are_tags)
    assert index.names == tuple(names)
    digests = [digest_of(encoded(np.full((8, 8), each.shade, np.uint8))) for each in examples]
    labels = [
        [int(name in each.labels) for name in names] if are_tags else names.index(*each.labels) for each in examples
    ]
    wanted = sorted(zip(digests, (each.subset for each in examples), labels))
    assert sorted(zip(index.digests.tolist(), index.subsets, index.labels.tolist())) == wanted


def damaged(content, rng):
    """As editors, downloads and slips of the hand leave a table. No letter of a name is changed."""
    separators = [found.start() for found in re.finditer(rb"[,\n]", content)]
    at = separators[rng.integers(len(separators))]
    ends = [found.start() for found in re.finditer(rb"\n", content)][1:]
    end = ends[rng.integers(len(ends))]
    changes = [
        (at + 1, at + 1, b'"'),
        (at, at, b'"'),
        (at, at, b"\0"),
        (at + 1, at + 1, b"\x81\xff"),
        (at, at + 1, b";"),
        (at, at + 1, b"\t"),
        (end, end + 1, b""),
        (end, end, b"x" * 140_000),
        (end, end, b'"' + b"x\n" * 70_000 + b'"'),
        (end, end, b",more"),
        (end, end, b"\r"),
    ]
    start, stop, piece = changes[rng.integers(len(changes))]
    return content[:start] + piece + content[stop:]


@pytest.mark.parametrize("name", ["labels.csv", "insects.txt"])
def test_a_damaged_table_gives_all_its_rows_or_a_refusal(name, tmp_path):
    lay_out(tmp_path, "site{half}/p{n}.png")
    clean, outcomes = lines("p{n}.png,{name},", header="image,label,note").encode(), set()
    wanted = {f"site{n % 2 + 1}/p{n}.png": NAMES[n % 3] for n in ALL}
    for seed in range(300):
        rng, content = np.random.default_rng(seed), clean
        for _ in range(rng.integers(1, 3)):
            content = damaged(content, rng)
        (tmp_path / name).write_bytes(content)
        try:
            index = index_of(tmp_path)
        except UserError as error:
            assert name in str(error) or "--label-column" in str(error), seed
            outcomes.add("refused")
        else:
            assert dict(zip(index.ids, index.label_texts())) == wanted, seed
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


NOTES = lines("p{n}.png,{name},", header="file,label,note")
READ = {
    "a long cell": ("site{half}/p{n}.png", {"a_csv": NOTES.replace("bee,", "bee," + "x" * 200_000, 1)}),
    "a note of several lines": ("site{half}/p{n}.png", {"a_csv": NOTES.replace("bee,", 'bee,"see\np2.png"', 1)}),
    "few images of a long table": (
        "site{half}/p{n}.png",
        {"a_csv": "file,label\n" + "".join(f"p{n}.png,{NAMES[n % 3]}\n" + "gone.png,ant\n" * 47 for n in ALL)},
    ),
    "a count above numbered files": ("{n}.png", {"a_txt": "23\n" + lines("{n} {name}")}),
    "a label beside a flag": (
        "p{n}.png",
        {"a_csv": lines("p{n},{name},{number}", header="id,label,blurred").replace(",2\n", ",1\n")},
    ),
    "a table named valid": ("p{n}.png", {"valid_photos_csv": TABLE}),
    "a list named valid": ("{name}/p{n}.png", {"valid_txt": lines("p{n}.png", range(22))}),
    "folds": ("{name}/p{n}.png", {"fold1_txt": lines("p{n}", range(12)), "fold2_txt": lines("p{n}", range(12, 24))}),
    "ids of patients": (
        "{name}/p{n}.png",
        {
            "scans_csv": lines("{n},p{n}.png,{n}", header="id,file,patient_id"),
            "patients_csv": lines("{n},{kind}", header="id,class"),
        },
    ),
    "addresses beside numbered files": (
        "{n}.png",
        {"a_csv": lines("{n},http://example.org/a{n}.jpg,{name}", header="id,url,label")},
    ),
    "captions beside a table": (
        "p{n}.png",
        {
            "a_csv": TABLE,
            "captions_json": json.dumps(
                {
                    "images": [{"id": n, "file_name": f"p{n}.png"} for n in ALL],
                    "annotations": [{"image_id": n, "caption": f"insect {n}"} for n in ALL],
                }
            ),
        },
    ),
    "ids under any header": (
        "site{half}/{n}.png",
        {
            "files_csv": "sample,path\n" + "".join(f"{n + 1},{n}.png\n" for n in ALL),
            "kinds_csv": "sample,label\n" + "".join(f"{n + 1},{NAMES[n % 3]}\n" for n in ALL),
        },
    ),
    "numbers beside a table of ids": (
        "{name}/p{n}.png",
        {
            "files_csv": lines("{n},p{n}.png", header="id,path"),
            "log_csv": lines("{n},{n},{half}", header="epoch,step,class"),
        },
    ),
    "records by image": ("p{n}.png", {"a_json": json.dumps({f"p{n}.png": {"label": NAMES[n % 3]} for n in ALL})}),
}


@pytest.mark.parametrize("name", READ)
def test_it_is_read_rightly(name, tmp_path):
    pattern, files = READ[name]
    assert read(lay_out(tmp_path, pattern, **files)) == expected(split=None)


COCO = {"images": [{"id": n, "file_name": f"p{n}.png"} for n in ALL], "categories": [{"id": 1, "name": "ant"}]}
LISTS = {f"{name}_txt": lines("p{n}.png", range(k, 24, 3)) for k, name in enumerate(NAMES)}
REFUSED = {
    "Line 3 of .* has a quote that is not closed": {"a_csv": NOTES.replace("bee,", 'bee,"3 inches', 1)},
    "Line 4 of .* has a quote that is not closed": {"a_csv": NOTES.replace("fly,", 'fly,"', 2)},
    "Line 2 of .* has 3 cells, and its header 2": {"a_csv": lines("p{n}.png,{name},{half}", header="shot,kind")},
    "Line 3 of .* stray quote or separator beside its image": {"a_csv": TABLE.replace("p1.png,", "p1.png;")},
    "is not valid JSON": {"export_json": json.dumps(COCO)[:-9]},
    "of the category 2, which is not listed": {
        "a_json": json.dumps(COCO | {"annotations": [{"image_id": 1, "category_id": 2}]})
    },
    "does not say which is which": {"a_csv": lines("p{n},{name},{half}", header="id,label,split")},
    "may say whether each row's label applies": {
        "a_csv": "id,label,value\n" + lines("p{n},{name},1") + lines("p{n},moth,0")
    },
    "--label-column=class gives 3 labels": LISTS,
    "may be a class or no label": {"a_csv": TABLE.replace("bee", "NA")},
    "which is no name": {"a_jsonl": "\n".join(json.dumps({"id": f"p{n}", "label": {"a": n % 2}}) for n in ALL)},
    "column score .* may say whether": {
        "a_csv": "id,label,score\n" + lines("p{n},{name},0.9") + lines("p{n},moth,0.1")
    },
    "marks most rows": {"a_csv": "id,label,is_valid\n" + lines("p{n},{name},1").replace("p3,ant,1", "p3,ant,0")},
    "has no rows": {"labels_csv": "image,label\n"},
    "Line 5 of .* has '#REF!' in the column bee": {
        "a_csv": "id,ant,bee,fly\n" + lines("p{n},1,0,0").replace("p3,1,0", "p3,1,#REF!")
    },
    "over 1,000 columns": {"a_csv": lines("p{n}" + ",{half}" * 1001)},
}


@pytest.mark.parametrize("words", REFUSED)
def test_it_is_refused_and_the_folders_do_not_become_the_classes(words, tmp_path, refused):
    root = lay_out(tmp_path / "data", "site{half}/p{n}.png", **REFUSED[words])
    assert re.search(words, refused("convert", "--dataset=folder", f"--source={root}", f"--data-dir={tmp_path}/out"))


def test_ids_that_name_fewer_images_than_another_column_are_not_taken_unasked(tmp_path):
    lay_out(tmp_path, "{n:04}.png", a_csv="id,shot,label\n" + "".join(f"{n + 1},{n},{NAMES[n % 3]}\n" for n in ALL))
    with pytest.raises(UserError, match="--image-column"):
        read(tmp_path)
    assert read(tmp_path, "--image-column=shot") == expected(split=None)


def test_a_column_of_masks_names_no_examples(tmp_path):
    lay_out(tmp_path, "images/{n}.png", a_csv=lines("{n},masks/{n}_m.png,{name}", header="id,mask,label"))
    assert all(name.startswith("images/") for name in index_of(lay_out(tmp_path, "masks/{n}_m.png")).ids)


def test_another_table_of_the_same_images_adds_no_tags(tmp_path):
    marks = lines("p{n}.png 1 -1", range(12)) + lines("p{n}.png -1 1", range(12, 23))
    lay_out(tmp_path, "p{n}.png", attributes_txt="Old Young\n" + marks, identity_txt=lines("p{n}.png {half}"))
    assert index_of(tmp_path, "--task=multi_label", "--label-column=one-hot").names == ("Old", "Young")


def test_a_list_for_each_class_gives_the_labels_when_it_is_asked_to(tmp_path):
    assert read(lay_out(tmp_path, "p{n}.png", **LISTS), "--label-column=class") == expected(split=None)


@pytest.mark.parametrize("flags", [[], ["--labels=image_class_labels.txt"]])
def test_a_split_by_ids_is_kept(flags, tmp_path):
    files = {
        "images_txt": "".join(f"{n + 1} {NAMES[n % 3]}/p{n}.png\n" for n in ALL),
        "train_test_split_txt": "".join(f"{n + 1} {int(n < 9)}\n" for n in ALL),
        "image_class_labels_txt": "".join(f"{n + 1} {n % 3}\n" for n in ALL),
        "classes_txt": "1 ant\n2 bee\n3 fly\n",
    }
    found = read(lay_out(tmp_path, "images/{name}/p{n}.png", **files), *flags)
    assert found == expected("{number}" if flags else "{name}", ["train"] * 9 + ["eval"] * 15)


def test_a_path_of_an_absent_image_never_names_anothers(tmp_path, capsys):
    table = "path,label\n" + lines("set/case{n}/left/p{half}.png,{name}") + "set/case99/left/rare.png,ant\n"
    lay_out(tmp_path, "case{n}/left/p{half}.png", a_csv=table)
    assert read(lay_out(tmp_path, "case0/left/rare.png", [23])) == expected(split=None)
    assert "name no image that is there: 26." in capsys.readouterr().err


def test_a_column_named_label_wins_in_a_table_that_is_partly_labelled(tmp_path):
    table = "id,site,label\n" + lines("p{n},site{half},{name}", range(6)) + lines("p{n},site{half},", range(6, 24))
    found = read(lay_out(tmp_path, "batch{half}/p{n}.png", a_csv=table))
    assert found == {n: ("train", NAMES[n % 3]) for n in range(6)}


@pytest.mark.parametrize(
    ("names", "flags", "kept"),
    [
        (["NA", "EU", "ASIA"] * 8, [], 24),
        (["Na", "K", "Cl"] * 8, [], 24),
        (["NA", *["cat", "dog"] * 11, "cat"], [], 23),
        (["NA", *["M", "F"] * 11, "M"], [], 23),
        (["NA", "0", "1"] * 8, [], 16),
        (["NA", "cat", "dog"] * 8, ["--exclude-labels=NA"], 16),
    ],
)
def test_na_is_a_class_only_among_its_like(names, flags, kept, tmp_path):
    lay_out(tmp_path, "p{n}.png", a_csv=text(["id", "label"], [(f"p{n}", name) for n, name in enumerate(names)]))
    found = read(tmp_path, *flags)
    assert len(found) == kept and all(label == names[n] for n, (_, label) in found.items())


@pytest.mark.parametrize(
    "folders", ["valid invalid", "valid not_valid", "valid expired forged", "control test", "dev prod", "eval other"]
)
def test_a_subsets_word_is_a_class_where_nothing_else_shows_a_split(folders, tmp_path):
    names = folders.split()
    for k, name in enumerate(names):
        lay_out(tmp_path, name + "/p{n}.png", range(k, 24, len(names)))
    assert read(tmp_path) == {n: ("train", names[n % len(names)]) for n in ALL}


def test_a_table_can_show_that_such_a_folder_is_a_subset(tmp_path):
    lay_out(tmp_path, "{name}/p{n}.png", range(12))
    lay_out(tmp_path, "val/p{n}.png", range(12, 18), val_csv=lines("p{n},{name}", range(12, 18), "id,label"))
    assert read(tmp_path) == {n: (SPLIT[n], NAMES[n % 3]) for n in range(18)}


@pytest.mark.parametrize("other", ["Ant", "ant ", "a nt", "ant."])
def test_folders_that_spell_a_class_in_two_ways_are_refused(other, tmp_path):
    lay_out(lay_out(tmp_path, "{name}/p{n}.png", range(20)), other + "/p{n}.png", range(20, 24))
    with pytest.raises(UserError, match="spell a class one way"):
        read(tmp_path)
    assert len(read(tmp_path, f"--exclude-labels={other}")) == 20


def test_a_table_in_an_old_encoding_is_refused_unless_it_is_of_other_things(tmp_path):
    lay_out(tmp_path, "{name}/p{n}.png")
    put(tmp_path / "prices.csv", "品名,値段\n円盤,高い\n".encode("cp932"))
    assert read(tmp_path) == expected(split=None)
    put(tmp_path / "a.txt", TABLE.replace("ant", "横棒").replace("bee", "円盤").encode("cp932"))
    with pytest.raises(UserError, match=r"a\.txt .* UTF-8"):
        read(tmp_path)


def photo(n):
    rows = np.random.default_rng(n).integers(0, 256, (4, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(rows).resize((48, 48), Image.Resampling.BICUBIC))


COMPANIONS = {
    "{name}/p{n}.png": "mask",
    "{name}/p{n}_m.png": "mask",
    "{name}/p{n}_mask_1.png": "mask",
    "{name}/masks/p{n}.png": "mask",
    "masks/{name}/p{n}_gt.png": "mask",
    "{name}/small-p{n}.jpg": "thumbnail",
    "thumbnails/p{n}.jpg": "thumbnail",
    "{name}/@eaDir/p{n}.jpg/SYNOFILE_THUMB_M.jpg": "thumbnail",
    "#recycle/{name}/p{n}.jpg": "another photo",
}


def with_companions(root, pattern, kind):
    for n in ALL:
        others = {"mask": (photo(n)[..., 0] > 128).astype(np.uint8) * 255, "thumbnail": photo(n)[1::2, 1::2]}
        put(root / f"{NAMES[n % 3]}/p{n}.jpg", encoded(photo(n), "JPEG"))
        put(root / pattern.format(name=NAMES[n % 3], n=n), encoded(others.get(kind, photo(n + 50))))
    return sorted(f"{NAMES[n % 3]}/p{n}.jpg" for n in ALL)


@pytest.mark.parametrize("pattern", COMPANIONS)
def test_masks_and_thumbnails_are_no_examples(pattern, tmp_path):
    photos = with_companions(tmp_path, pattern, COMPANIONS[pattern])
    assert sorted(index_of(tmp_path).ids) == photos


@pytest.mark.parametrize("pattern", ["masks/p{n}.jpg", "{name}/p{n}_left.jpg"])
def test_other_photos_with_such_names_are(pattern, tmp_path):
    with_companions(tmp_path, pattern, "another photo")
    assert len(index_of(tmp_path)) == 48


def test_the_user_chooses_among_namesakes(tmp_path):
    photos = with_companions(tmp_path, "{name}/p{n}.png", "another photo")
    with pytest.raises(UserError, match=r"--files='\*\.jpg'"):
        index_of(tmp_path)
    for pattern in ("*.JPG", "!*.png", "p*.jpg"):
        assert sorted(index_of(tmp_path, f"--files={pattern}").ids) == photos
    assert len(index_of(tmp_path, "--files=*")) == 48
    assert index_of(tmp_path, "--files=ant/*", "--files=bee/*", "--files=!*.png").names == ("ant", "bee")
    with pytest.raises(UserError, match="leaves no image"):
        index_of(tmp_path, "--files=*.gif")


def test_a_job_keeps_its_choice_of_files_for_its_own_folder_alone(tmp_path):
    with_companions(data := tmp_path / "data", "{name}/p{n}.png", "another photo")
    config = ce.make_config(
        data_dir=data, job_dir=tmp_path / "job", model="tests.networks:Linear", train_steps=1, files="*.jpg"
    )
    assert ce.train(config)["eval_examples"] == ce.open_job(config.job_dir).evaluate()["eval_examples"]
    assert len(ce.predict(config.job_dir, data)["ids"]) == 48
    assert len(ce.predict(config.job_dir, data, files="ant/*.png")["ids"]) == 8


@pytest.mark.parametrize("name", ["ant/0.dcm", "ant/IM0001"])
def test_dicom_is_named(name, tmp_path, refused):
    put(tmp_path / "data" / name, bytes(128) + b"DICM")
    assert "DICOM" in refused(f"--data-dir={tmp_path}/data", f"--job-dir={tmp_path}/job")
    assert "as PNG" in refused("convert", "--dataset=folder", f"--source={tmp_path}/data", f"--data-dir={tmp_path}/out")


@pytest.mark.parametrize("cell", ["CQ1048576", "XFD1048576"])
def test_a_workbook_that_spans_too_many_cells_is_refused_within_a_cap_on_memory(cell, tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active["A1"] = book.active[cell] = "x"
    book.save(lay_out(tmp_path / "data", "{name}/p{n}.png") / "notes.xlsx")
    done = subprocess.run(
        [*MAIN, "convert", "--dataset=folder", f"--source={tmp_path}/data", f"--data-dir={tmp_path}/out"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and re.fullmatch(r"Error: .*notes.xlsx .*spans too many cells.*\n", done.stderr)
