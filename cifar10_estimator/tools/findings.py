"""What the report says of the job's own images: their likely wrong labels, their groups and their copies."""

from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.index import NO_GROUP
from cifar10_estimator.data.subsets.unseen import Unseen
from cifar10_estimator.errors import in_a_row
from cifar10_estimator.jobs import wrong_labels_file
from cifar10_estimator.jobs.directory import WRONG_LABELS_FILE, JobDirectory
from cifar10_estimator.reporting import page

_MOST_COPIES, _MOST_PICTURED = 100, 24
_GROUPS_PICTURED, _PICTURED_OF_A_GROUP = 8, 8


class Pictured(NamedTuple):
    id: str
    label: str
    subset: str
    image: str


def _pictured(examples: Examples, positions: np.ndarray) -> list[Pictured]:
    if not len(positions):
        return []
    index, images = examples.index.select(positions), map(page.embedded, examples.read(positions))
    return list(map(Pictured, index.ids, index.label_texts(), index.subsets, images))


def _wrong_labels(everything: Examples, job_dir: JobDirectory) -> dict[str, Any] | None:
    if (doubted := wrong_labels_file.read(job_dir)) is None:
        return None
    rows = {key: row for row, key in enumerate(zip(everything.ids, everything.index.subsets))}
    first = [each for each in doubted[:_MOST_PICTURED] if (each.id, each.subset) in rows]
    pictures = _pictured(everything, np.array([rows[each.id, each.subset] for each in first], int))
    return {"count": len(doubted), "file": job_dir / WRONG_LABELS_FILE, "first": list(zip(first, pictures))}


def _groups(everything: Examples) -> dict[str, Any]:
    """It pictures some of every size, from the largest down."""
    index = everything.index
    keys, sizes = np.unique(index.groups[index.groups != NO_GROUP], return_counts=True)
    order = np.argsort(-sizes, kind="stable")
    chosen = order[np.unique(np.linspace(0, len(keys) - 1, _GROUPS_PICTURED).astype(int))] if len(keys) else []
    pictured = []
    for number in chosen:
        members = everything.select(index.groups == keys[number])
        pictured.append((len(members), _pictured(members, members.spread(_PICTURED_OF_A_GROUP))))
    evidence = in_a_row(index.found_by) if index.found_by else ""
    return {"count": len(keys), "images": int(sizes.sum()), "evidence": evidence, "pictured": pictured}


def _left_out(train: Examples, unseen: Unseen) -> list[list[Pictured]]:
    """Images that were not scored, each beside a training image of its group."""
    if not (rest := unseen.rest):
        return []
    firsts = {key: row for row, key in reversed(list(enumerate(train.index.group_keys().tolist())))}
    pairs = [(row, firsts[key]) for row, key in enumerate(rest.index.group_keys().tolist()) if key in firsts]
    own, others = np.array(pairs[:_MOST_PICTURED], int).reshape(-1, 2).T
    return [list(pair) for pair in zip(_pictured(rest, own), _pictured(train, others))]


def _copies(data: DataSet) -> dict[str, Any]:
    """Identical files in two subsets, or with two labels."""
    given = data.index.as_given()
    firsts, labels = given.originals(), given.label_texts()
    found = np.flatnonzero((given.subsets != given.subsets[firsts]) | (labels != labels[firsts]))
    pairs = [[(given.name_of(row), labels[row]) for row in (copy, firsts[copy])] for copy in found[:_MOST_COPIES]]
    return {"pairs": pairs, "count": len(found)}


def findings(data: DataSet, unseen: Unseen, job_dir: JobDirectory) -> dict[str, Any]:
    everything = Examples(data.index, data.pixels)
    return {
        "wrong_labels": _wrong_labels(everything, job_dir),
        "groups": _groups(everything),
        "left_out": _left_out(data.subsets["train"], unseen),
        "copies": _copies(data),
    }
