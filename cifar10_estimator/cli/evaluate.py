"""main.py evaluate"""

import json

from cifar10_estimator.cli.job_flags import open_job, parse_job, subset_of, subset_option

_USAGE = "usage: cifar10-estimator evaluate --job-dir=JOB [flags]\n\nPrints a checkpoint's accuracy and loss as JSON."


def run(words: list[str]) -> None:
    parsed = parse_job(words, _USAGE, [subset_option("eval")])
    trained, subset = open_job(parsed), subset_of(parsed)
    print(json.dumps({"subset": subset, **trained.evaluate(trained.subset(subset))}))
