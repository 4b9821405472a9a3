"""Sets the score that a probe prints against that on other subjects. FOLDER has class folders in train/ and test/.

python -m benchmarks.estimates score FOLDER [flags]    trains on train/ alone, and scores all of test/
python -m benchmarks.estimates intervals FOLDER DRAWS IMAGES    the same from small draws of both, scored on the rest
python -m benchmarks.estimates labels FOLDER    changes 5 % of the labels, and looks for them in the job's list
"""

import csv
import logging
import random
import sys
import tempfile
from pathlib import Path

import numpy as np

import cifar10_estimator as ce
from cifar10_estimator.cli import main as command
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.grouping.finding import with_found_groups
from cifar10_estimator.data.grouping.looks import looks_of
from cifar10_estimator.data.subsets.by_groups import folds_by_group
from cifar10_estimator.data.subsets.unseen import Unseen
from cifar10_estimator.files import read_json
from cifar10_estimator.probing import folds
from cifar10_estimator.probing.head import Fitter, Labelled
from cifar10_estimator.tasks.contract import scored
from cifar10_estimator.tasks.creating import create_task
from cifar10_estimator.trained.score import Score
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.state import first_weights
from cifar10_estimator.training.trainer import runtime_of


def _link(path: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (link := folder / f"{path.parts[-3]}-{path.parts[-2]}-{path.name}").symlink_to(path.resolve())
    return link


def score(folder: Path, scratch: Path, *flags: str) -> None:
    command(["--recipe=probe", f"--data-dir={folder}/train", f"--job-dir={scratch}", *flags])
    printed = read_json(scratch / "result.json", "")
    with ce.open_job(scratch) as job:
        true = job.evaluate(folder / "test", group_column="none")
    low, high = printed["accuracy_interval"]
    print(
        f"{folder.name}: printed {printed['accuracy']:.1%} ({low:.1%} to {high:.1%}) on {printed['eval_examples']} "
        f"images in {printed['eval_groups']} groups; others {true['accuracy']:.1%}. "
        f"Balanced: {printed['balanced_accuracy']:.1%} and {true['balanced_accuracy']:.1%}."
    )


def intervals(folder: Path, _: Path, draws: str, images: str) -> None:
    """Each draw is grouped and cross-validated as in a run. Its true score is that on all the other images."""
    plan = make_plan(ce.make_config(recipe="probe", data_dir=folder, group_column="none"))
    everything, data = Examples(plan.dataset.index, plan.dataset.pixels), plan.dataset.spec
    looks = looks_of(everything, data, runtime_of(plan).features(first_weights(plan)))
    held, gaps = [], []
    for draw in range(int(draws)):
        is_drawn = np.random.default_rng(draw).permutation(len(everything)) < int(images)
        index, none = everything.index.select(is_drawn), np.zeros(int(images), bool)
        index = with_found_groups(index, looks.select(is_drawn), parts=none, is_known=none)
        task = create_task(data, plan.config, index.labels)
        fitter = Fitter(task, Labelled(looks.embeddings[is_drawn], index.labels))
        head, logits = folds.nested(fitter, folds_by_group(index.labels, index.group_keys(), folds.FOLDS))
        unseen = Unseen(Examples(index, everything.pixels), is_out_of_fold=True)
        printed = Score(task, unseen, scored(task, [logits], index.labels)).to_json()
        true = np.mean(head.logits(looks.embeddings[~is_drawn]).argmax(1) == everything.labels[~is_drawn])
        low, high = printed["accuracy_interval"]
        held.append(low <= true <= high)
        gaps.append(printed["accuracy"] - true)
    print(f"{folder.name}: {sum(held)} of {draws} intervals held; the printed score was off by {np.mean(gaps):+.1%}.")


def labels(folder: Path, scratch: Path) -> None:
    """Any depth of folders will do: the innermost is the class."""
    paths, rng = (
        sorted(path for name in ("train", "val", "test") for path in folder.glob(f"{name}/**/*.jpg")),
        random.Random(0),
    )
    classes, changed = sorted({path.parent.name for path in paths}), set(rng.sample(paths, len(paths) // 20))
    truths = {}
    for path in paths:
        label = (
            rng.choice([name for name in classes if name != path.parent.name]) if path in changed else path.parent.name
        )
        link = _link(path, scratch / "data" / path.relative_to(folder).parts[0] / label)
        if path in changed:
            truths[str(link.relative_to(scratch / "data"))] = path.parent.name
    command(["--recipe=probe", f"--data-dir={scratch}/data", f"--job-dir={scratch}/job"])
    with open(scratch / "job/likely-wrong-labels.csv") as file:
        first = list(csv.DictReader(file))[: len(changed)]
    found = [row["suggested"] == truths[row["id"]] for row in first if row["id"] in truths]
    print(
        f"The first {len(changed)} rows hold {len(found) / len(changed):.1%}; "
        f"{np.mean(found):.1%} of those suggest the old label."
    )


if __name__ == "__main__":
    logging.getLogger("cifar10_estimator").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch_dir:
        measure = {"score": score, "intervals": intervals, "labels": labels}[sys.argv[1]]
        measure(Path(sys.argv[2]), Path(scratch_dir), *sys.argv[3:])
