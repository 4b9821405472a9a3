"""main.py predict"""

import itertools
import logging
from pathlib import Path

import numpy as np

from cifar10_estimator.cli.arguments import option
from cifar10_estimator.cli.job_flags import open_job, parse_job
from cifar10_estimator.files import write_csv

logger = logging.getLogger(__name__)

_USAGE = """usage: cifar10-estimator predict --job-dir=JOB --input=RECORDS_OR_IMAGES [MORE ...] [--output=F.csv]

Gives id,class,label,probability for each example: the predicted class's number, name and probability.
Where the input has labels, true_label follows."""
_COLUMNS = "class", "label", "probability"
_OPTIONS = [
    option("input", str, "", "Records, images, a folder or a pattern.", required=True),
    option("output", str, "", "The CSV file to write; if unset, the rows are printed."),
    option(
        "top_k", int, 1, "Classes for each example; the next are class_2, label_2, probability_2.", least=1, most=1000
    ),
]


def run(words: list[str]) -> None:
    parsed = parse_job(words, _USAGE, _OPTIONS, rest=True)
    trained, given = open_job(parsed), parsed.options["output"]
    output = Path(given).expanduser() if given else None
    from cifar10_estimator.data.inputs import open_inputs

    examples, truths = open_inputs([parsed.options["input"], *parsed.rest], trained.data, trained.config, output)
    names, has_truths = trained.data.class_names, any(truths)
    ranks = range(2, min(parsed.options["top_k"], len(names)) + 1)

    def row(position: int, probabilities: np.ndarray) -> list[object]:
        order = np.argsort(-probabilities, kind="stable")[: len(ranks) + 1] if ranks else [probabilities.argmax()]
        cells = [cell for number in order for cell in (number, names[number], f"{probabilities[number]:.6f}")]
        return [examples.id_of(position), *cells[:3], *[truths[position]] * has_truths, *cells[3:]]

    header = ["id", *_COLUMNS, *["true_label"] * has_truths, *(f"{name}_{rank}" for rank in ranks for name in _COLUMNS)]
    each = (one for batch in trained.predictions(examples) for one in batch["probabilities"])
    write_csv(output, header, itertools.starmap(row, enumerate(each)))
    if output:
        logger.info(f"Wrote {len(examples):,} predictions to {output}.")
