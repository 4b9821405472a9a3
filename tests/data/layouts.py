"""One data set, written in every layout that we read. Image n has the shade n."""

import json
from typing import NamedTuple

import numpy as np

from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.data.opening import read_source
from tests.helpers import encoded

WORDS = {"train": "train", "validation": "val", "eval": "test"}
SUBSET_NUMBERS = {subset: number for number, subset in enumerate(WORDS)}


class Example(NamedTuple):
    shade: int
    stem: str
    key: int  # its id, which is another image's stem where those are numbers
    subset: str
    labels: tuple

    @property
    def file(self):
        return f"{self.stem}.png"

    @property
    def word(self):
        return WORDS[self.subset]


def drawn(rng, are_tags):
    """The names, and the examples."""
    names = sorted(rng.choice(["ant", "bee", "café", "crane fly", "Moth", "wasp"], 3, replace=False).tolist())
    count, form = int(rng.integers(30, 45)), rng.choice(["{:06}", "{}", "IMG_{:04}"])
    subsets = ["train"] * (count - 12) + ["validation", "eval"] * 6
    stems, keys = rng.permutation(count), rng.permutation(count) + 1
    examples = []
    for n in range(count):
        labels = tuple(name for k, name in enumerate(names) if k == n % 3 or (are_tags and rng.random() < 0.3))
        examples.append(Example(n, form.format(stems[n]), int(keys[n]), subsets[n], labels))
    return names, [examples[n] for n in rng.permutation(count)]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def put_images(root, examples, folder=lambda each: "images"):
    for each in examples:
        put(root / folder(each) / each.file, encoded(np.full((8, 8), each.shade, np.uint8)))


def text(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [*filter(None, [header]), *rows])


def by_subset(examples):
    return [(word, [each for each in examples if each.subset == subset]) for subset, word in WORDS.items()]


def class_folders(root, names, examples):
    for name in names:
        put_images(root, [each for each in examples if name in each.labels], lambda each, n=name: f"{each.word}/{n}")


def a_row_for_each_label(root, names, examples):
    put_images(root, examples)
    rows = [(each.key, each.file, name, each.word) for each in examples for name in each.labels]
    put(root / "all.csv", text(["id", "picture", "label", "split"], rows))


def json_lines(root, names, examples):
    put_images(root, examples, lambda each: each.word)
    for word, own in by_subset(examples):
        records = [json.dumps({"file_name": each.file, "labels": each.labels}) for each in own]
        put(root / word / "metadata.jsonl", "\n".join(records))


def coco(root, names, examples):
    put_images(root, examples, lambda each: f"{each.word}2017")
    for word, own in by_subset(examples):
        pairs = [(each.key, names.index(name) + 5) for each in own for name in each.labels] * 2
        content = {
            "images": [{"id": each.key, "file_name": each.file, "width": 8, "height": 8} for each in own],
            "annotations": [{"id": n, "image_id": key, "category_id": c} for n, (key, c) in enumerate(pairs)],
            "categories": [{"id": n + 5, "name": name} for n, name in enumerate(names)],
        }
        put(root / f"annotations/instances_{word}2017.json", json.dumps(content))


def label_studio(root, names, examples):
    def annotation(labels, is_cancelled):
        result = {"type": "choices", "from_name": "insect", "to_name": "image", "value": {"choices": labels}}
        return {"result": [result], "was_cancelled": is_cancelled}

    put_images(root, examples, lambda each: each.word)
    tasks = [
        {
            "id": each.key,
            "data": {"image": f"/data/upload/3/0a1b2c3d-{each.file}"},
            "annotations": [annotation(["skipped"], True), annotation(each.labels, False)],
            "predictions": [annotation(["guessed"], False)],
        }
        for each in examples
    ]
    put(root / "project-3.json", json.dumps(tasks))


def label_studio_table(root, names, examples):
    def answer(labels):
        return labels[0] if len(labels) == 1 else '"' + json.dumps({"choices": labels}).replace('"', '""') + '"'

    put_images(root, examples, lambda each: each.word)
    rows = [
        (n, n % 2, answer(each.labels), each.key, f"/data/local-files/?d=my%20set/{each.word}/{each.file}", n + 0.5)
        for n, each in enumerate(examples)
    ]
    put(root / "export.csv", text(["annotation_id", "annotator", "insect", "id", "image", "lead_time"], rows))


def joined_tables(root, names, examples):
    put_images(root, examples)
    put(root / "images.csv", text(["id", "file_name"], [(each.key, each.file) for each in examples]))
    put(root / "y.csv", text(["image_id", "label"], [(each.key, name) for each in examples for name in each.labels]))
    put(root / "sets.tsv", text(["image_id", "split"], [(each.key, each.word) for each in examples], "\t"))


def joined_lists(root, names, examples):
    put_images(root, examples)
    put(root / "images.txt", text(None, [(each.key, each.file) for each in examples], " "))
    put(root / "kinds.txt", text(None, [(each.key, name) for each in examples for name in each.labels], " "))
    put(root / "splits.txt", text(None, [(each.key, SUBSET_NUMBERS[each.subset]) for each in examples], " "))


def count_and_short_header(root, names, examples):
    put_images(root, examples)
    rows = [(each.file, *(" 1" if name in each.labels else "-1" for name in names)) for each in examples]
    header = [f'"{name}"' for name in names]
    put(root / "list_attr.txt", f"{len(examples) - 1}\n" + text([*header, ""], rows, " "))
    rows = [(each.file, each.key, each.shade) for each in examples]
    put(root / "list_landmarks.txt", f"{len(examples)}\n" + text(["eye_x", "eye_y"], rows, " "))
    rows = [(each.file, SUBSET_NUMBERS[each.subset]) for each in examples]
    put(root / "list_eval_partition.txt", text(None, rows, " "))


def as_r_writes_it(root, names, examples):
    put_images(root, examples)
    rows = [(each.file, name, each.word) for each in examples for name in each.labels]
    put(root / "all.tsv", text(["file", "label", "split"], [(n + 1, *row) for n, row in enumerate(rows)], "\t"))


def negating_column(root, names, examples):
    put_images(root, examples)
    for word, own in by_subset(examples):
        rows = [(each.stem, "human", name, int(name in each.labels)) for each in own for name in names]
        put(root / f"{word}-annotations.csv", text(["ImageID", "Source", "LabelName", "Confidence"], rows))


def a_file_for_each_class(root, names, examples):
    put_images(root, examples, lambda each: "JPEGImages")
    for word, own in [*by_subset(examples), ("trainval", [each for each in examples if each.subset != "eval"])]:
        put(root / f"ImageSets/{word}.txt", text(None, [[each.stem] for each in own]))
        for name in names:
            rows = [(each.stem, " 1" if name in each.labels else "-1") for each in own]
            put(root / f"ImageSets/{name}_{word}.txt", text(None, rows, " "))


def one_name_for_all_files(root, names, examples):
    rows = [(f"Old/{each.word}/case{each.key}/s1/view.png", "|".join(each.labels)) for each in examples]
    for each in examples:
        put_images(root, [each._replace(stem="view")], lambda each: f"{each.word}/case{each.key}/s1")
    put(root / "all.csv", text(["Path", "labels"], [*rows, ("Old/train/case999/s1/view.png", names[0])]))


def workbook(root, names, examples):
    import openpyxl

    put_images(root, examples)
    book = openpyxl.Workbook()
    for word, own in by_subset(examples):
        sheet = book.create_sheet(word)
        for row in [["image", *names], *([each.file, *(name in each.labels for name in names)] for each in own)]:
            sheet.append(row)
    book.save(root / "insects.xlsx")


LAYOUTS = [
    *(class_folders, a_row_for_each_label, json_lines, coco, label_studio, label_studio_table, joined_tables),
    *(joined_lists, count_and_short_header, as_r_writes_it, negating_column, a_file_for_each_class),
    *(one_name_for_all_files, workbook),
]


def index_of(root, *flags):
    return read_source(parse_training([f"--data-dir={root}", *flags], "", needs_job_dir=False)[0]).index
