"""main.py evaluate"""

import json

from cifar10_estimator.cli.job_flags import open_job, parse_job
from cifar10_estimator.config.fields import option
from cifar10_estimator.config.job_options import checked_page, subset_option

_USAGE = """usage: cifar10-estimator evaluate --job-dir=JOB [flags]

Prints a checkpoint's scores, figures by class and worst mistakes as JSON, and pictures those mistakes.
--data-dir may name other labelled images. All of them are scored, or only their test set if they have one."""
_OPTIONS = [
    subset_option("eval"),
    option("mistakes", str, "", "The PNG file for the worst mistakes; JOB/mistakes-SUBSET.png if unset."),
    option("report", str, "", "An HTML file to write: one page that explains the result."),
]


def run(words: list[str]) -> None:
    parsed = parse_job(words, _USAGE, _OPTIONS)
    options = parsed.options
    report = checked_page(options["report"])  # before TensorFlow is loaded
    with open_job(parsed) as job:
        print(json.dumps(job.evaluate(subset=options["subset"], report=report, mistakes=options["mistakes"])))
