"""main.py evaluate"""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cifar10_estimator.buckets.store import BucketError
from cifar10_estimator.cli.arguments import option
from cifar10_estimator.cli.job_flags import open_job, parse_job, subset_of, subset_option
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import replacing
from cifar10_estimator.reporting.figures import figure, title_of

if TYPE_CHECKING:
    from cifar10_estimator.tools.evaluation import Evaluation

logger = logging.getLogger(__name__)

_USAGE = """usage: cifar10-estimator evaluate --job-dir=JOB [flags]

Prints a checkpoint's scores, figures by class and worst mistakes as JSON, and pictures those mistakes.
--data-dir may name other labelled images. All of them are scored, or only their test set if they have one."""
_OPTIONS = [
    subset_option("eval"),
    option("mistakes", str, "", "The PNG file for the worst mistakes; JOB/mistakes-SUBSET.png if unset."),
    option("report", str, "", "An HTML file to write: one page that explains the result."),
]
_MOST_ROWS = 20


def _show_table(rows: Sequence[Mapping[str, Any]], first_title: str = "") -> None:
    titles = [first_title or title_of(next(iter(rows[0]))), *map(title_of, list(rows[0])[1:])]
    cells = [titles, *([figure(*item) for item in row.items()] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells))
    for line in cells:
        logger.info("  ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)]))


def _show(summary: Mapping[str, Any]) -> None:
    if len(classes := summary.get("classes", ())) > _MOST_ROWS:
        _show_table(sorted(classes, key=lambda each: each["f1"])[:_MOST_ROWS], f"the {_MOST_ROWS} weakest")
    elif classes:
        _show_table(classes)
    for name in summary.keys() & {"columns", "coverage"}:
        _show_table(summary[name])


def _picture_mistakes(evaluation: "Evaluation", given: str) -> None:
    from cifar10_estimator.reporting.pictures import mistakes_sheet

    trained, mistakes = evaluation.trained, evaluation.mistakes
    sheet = Path(given).expanduser() if given else trained.job_dir / f"mistakes-{evaluation.subset}.png"
    elsewhere = "--mistakes=FILE pictures the worst mistakes elsewhere."
    try:
        if not given and (trained.is_original or not os.access(sheet.parent, os.W_OK)):
            logger.info(f"The job directory is read-only; {elsewhere}")
        elif mistakes:
            with replacing(sheet) as scratch:
                mistakes_sheet(evaluation.examples, mistakes, trained.data.class_names).save(scratch, "PNG")
            trained.job_dir.upload()
            logger.info(f"The worst {len(mistakes)} mistakes are pictured in {sheet}.")
        elif not given:
            sheet.unlink(missing_ok=True)  # an earlier checkpoint's
            trained.job_dir.upload()
    except BucketError as error:  # the right to read is enough for the figures
        logger.warning(f"{error} {elsewhere}")


def run(words: list[str]) -> None:
    parsed = parse_job(words, _USAGE, _OPTIONS)
    report = Path(parsed.options["report"]).expanduser() if parsed.options["report"] else None
    if report and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
        raise UserError(f"--report={report} is no name for a page; give a file that ends in .html.")
    trained = open_job(parsed)
    from cifar10_estimator.tools.evaluation import Evaluation
    from cifar10_estimator.tools.explanation import write_report

    evaluation = Evaluation(trained, subset_of(parsed))
    summary, metric = evaluation.summary, evaluation.metric
    _show(summary)
    logger.info(
        f"The {title_of(metric.name)} is {summary[metric.name]:{metric.style}}, on {len(evaluation.examples):,} images "
        f"of {trained.config.data_dir}."
    )
    _picture_mistakes(evaluation, parsed.options["mistakes"])
    if report:
        write_report(evaluation, report)
        logger.info(f"Wrote the report to {report}.")
    print(json.dumps(summary))
