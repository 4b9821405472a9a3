"""main.py predict"""

import logging
from pathlib import Path

from cifar10_estimator.cli.arguments import option
from cifar10_estimator.cli.job_flags import open_job, parse_job
from cifar10_estimator.files import write_csv

logger = logging.getLogger(__name__)

_USAGE = """usage: cifar10-estimator predict --job-dir=JOB --input=RECORDS_OR_IMAGES [MORE ...] [--output=F.csv]

Gives id,class,label,probability for each example: the predicted class's number, name and probability.
Where the input has labels, true_label follows. A job of tags or numbers gives a column for each."""
_OPTIONS = [
    option("input", str, "", "Records, images, a folder or a pattern.", required=True),
    option("output", str, "", "The CSV file to write; if unset, the rows are printed."),
    option(
        "top_k", int, 1, "Classes for each example; the next are class_2, label_2, probability_2.", least=1, most=1000
    ),
    option("min_confidence", float, 0.0, "Leave an image unlabelled if its class is less probable.", least=0, most=1),
]


def run(words: list[str]) -> None:
    parsed = parse_job(words, _USAGE, _OPTIONS, rest=True)
    trained, options = open_job(parsed), parsed.options
    output = Path(options["output"]).expanduser() if options["output"] else None
    from cifar10_estimator.data.inputs import open_inputs
    from cifar10_estimator.reporting.predictions import PredictionRows

    examples, truths = open_inputs([options["input"], *parsed.rest], trained.data, trained.config, output)
    rows = PredictionRows(trained.data, truths, options["top_k"], options["min_confidence"])
    write_csv(output, *rows.table(examples, trained.predictions(examples)))
    if output:
        logger.info(f"Wrote {len(examples):,} predictions to {output}.")
    if rows.doubtful:
        logger.info(f"{rows.doubtful:,} of the {len(examples):,} images are too doubtful to be labelled.")
