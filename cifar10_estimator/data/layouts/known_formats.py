"""The exports of annotation tools. They are recognised by their structure, and each becomes a plain sheet."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from cifar10_estimator.data.layouts.lines import CountImages, Line, Sheet, lines_of
from cifar10_estimator.data.tag_lists import names_in
from cifar10_estimator.errors import UserError

Record = dict[str, Any]

_COCO_UNUSED = {"id", "license", "coco_url", "flickr_url", "date_captured", "label"}
_STUDIO_MARKS = {"annotation_id", "annotator"}
_STUDIO_BOOKKEEPING = {*_STUDIO_MARKS, "id", "created_at", "updated_at", "lead_time", "agreement"}
_STUDIO_UPLOAD = re.compile(r"(?:.*/)?[0-9a-f]{8}-([^/]+)")  # it puts this before the name of a file that it is given


def _are_records(value: Any, *keys: str) -> bool:
    """Whether it is a list of objects, of which the first has these keys."""
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        return False
    return all(key in value[0] for key in keys)


def _listed(names: list[str]) -> str:
    return json.dumps(list(dict.fromkeys(names)))


def is_coco(content: Any) -> bool:
    if not isinstance(content, dict):
        return False
    has_annotations = _are_records(content.get("annotations"), "image_id", "category_id")
    return has_annotations and _are_records(content.get("images"), "id", "file_name")


def coco_records(content: Record, path: Path) -> list[Record]:
    """One for each image. Its label lists the categories of its objects."""
    categories = content["categories"] if _are_records(content.get("categories")) else []
    names = {str(each.get("id")): each.get("name") for each in categories}
    if nameless := [number for number, name in names.items() if name in (None, "")]:
        raise UserError(f"The category {nameless[0]} of {path} has no name; give it one.")
    labels: dict[str, list[str]] = {str(image.get("id")): [] for image in content["images"]}
    if len(labels) < len(content["images"]):
        raise UserError(f"Two images of {path} have the same id; export it again.")
    for number, annotation in enumerate(content["annotations"], 1):
        image, category = str(annotation.get("image_id")), str(annotation.get("category_id"))
        if image not in labels or (names and category not in names):
            lacking = f"category {category}" if image in labels else f"image {image}"
            raise UserError(f"Annotation {number} of {path} is of the {lacking}, which is not listed; export it again.")
        labels[image].append(str(names.get(category, category)))
    return [
        {key: value for key, value in image.items() if key not in _COCO_UNUSED}
        | {"label": _listed(labels[str(image.get("id"))])}
        for image in content["images"]
    ]


def is_label_studio(content: Any) -> bool:
    return _are_records(content, "data", "annotations") and isinstance(content[0]["data"], dict)


def label_studio_records(tasks: list[Record], path: Path) -> tuple[list[Record], list[str]]:
    """One for each annotation, and the names of the questions. A task that was skipped has no answers."""
    records, questions = [], dict[str, None]()
    for number, task in enumerate(tasks, 1):
        try:
            done = [each for each in task["annotations"] if not each.get("was_cancelled")]
            for annotation in done:
                answers: dict[str, list[str]] = defaultdict(list)
                for result in annotation["result"]:
                    if result.get("type", "").endswith(("choices", "labels", "taxonomy", "rating", "number")):
                        answers[result["from_name"]] += names_in(result["value"])
                questions |= dict.fromkeys(answers)
                records.append(task["data"] | {question: _listed(names) for question, names in answers.items()})
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"Task {number} of {path} is not as Label Studio writes one; export it again.") from None
    return records, list(questions)


def with_files_named(sheet: Sheet, images_named: CountImages) -> Sheet:
    """Label Studio names an image by its address on the server. This gives the file that is at hand."""

    def file_of(cell: str) -> str:
        if "/" not in cell:
            return cell
        path = unquote(cell.partition("?d=")[2] or cell.partition("?")[0])
        upload = _STUDIO_UPLOAD.fullmatch(path)
        ways = [path, path.rpartition("/")[2], upload[1]] if upload else [path]
        return next((way for way in (cell, *ways) if images_named([Line(0, [way])])), cell)

    return sheet._replace(lines=lines_of((line.number, map(file_of, line.cells)) for line in sheet.lines))


def as_label_studio_table(sheet: Sheet, images_named: CountImages) -> Sheet:
    """Its CSV and JSON-MIN exports have a column for each question, beside its own. Any other sheet is unchanged."""
    header = sheet.lines[0].cells if sheet.lines else []
    if not _STUDIO_MARKS.issubset(header):
        return sheet
    answers = [title for title in header if title not in _STUDIO_BOOKKEEPING]
    return with_files_named(sheet, images_named)._replace(has_header=True, answers=answers)
