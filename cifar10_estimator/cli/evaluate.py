"""main.py evaluate"""

import json
import logging
import os
from pathlib import Path
from typing import Any

from cifar10_estimator.buckets.store import BucketError
from cifar10_estimator.cli.arguments import option
from cifar10_estimator.cli.job_flags import open_job, parse_job, subset_of, subset_option
from cifar10_estimator.files import replacing

logger = logging.getLogger(__name__)

_USAGE = """usage: cifar10-estimator evaluate --job-dir=JOB [flags]

Prints a checkpoint's accuracy, loss, figures by class and worst mistakes as JSON, and pictures those mistakes.
--data-dir may name other labelled images. All of them are scored, or only their test set if they have one."""
_OPTIONS = [
    subset_option("eval"),
    option("mistakes", str, "", "The PNG file for the worst mistakes; JOB/mistakes-SUBSET.png if unset."),
]
_MOST_ROWS = 20


def _show_classes(classes: list[dict[str, Any]]) -> None:
    shown = classes if len(classes) <= _MOST_ROWS else sorted(classes, key=lambda each: each["f1"])[:_MOST_ROWS]
    title = "class" if shown is classes else f"the {_MOST_ROWS} weakest classes"
    width = max(len(title), *(len(each["label"]) for each in shown))
    logger.info(f"{title:<{width}}  precision  recall      F1  examples")
    for each in shown:
        shares = f"{each['precision']:>11.1%}{each['recall']:>8.1%}{each['f1']:>8.1%}"
        logger.info(f"{each['label']:<{width}}{shares}{each['examples']:>10,}")


def run(words: list[str]) -> None:
    parsed = parse_job(words, _USAGE, _OPTIONS)
    trained, subset, given = open_job(parsed), subset_of(parsed), parsed.options["mistakes"]
    from cifar10_estimator.reporting.pictures import mistakes_sheet

    unseen = trained.to_score(subset)
    unseen.announce()
    examples, names = unseen.examples, trained.data.class_names
    evaluator = trained.predictor.evaluate(trained.weights, examples)
    metrics, mistakes = evaluator.metrics(), dict(evaluator.mistakes())
    summary: dict[str, Any] = {
        "accuracy": float(metrics["accuracy"]),
        "loss": float(metrics["loss"]),
        "eval_examples": len(examples),
    }
    summary |= evaluator.details() | {"worst_mistakes": [{"id": examples.id_of(i), **mistakes[i]} for i in mistakes]}
    _show_classes(summary["classes"])
    logger.info(f"The accuracy is {summary['accuracy']:.2%}, on {len(examples):,} images of {trained.config.data_dir}.")
    sheet = Path(given).expanduser() if given else trained.job_dir / f"mistakes-{subset}.png"
    elsewhere = "--mistakes=FILE pictures the worst mistakes elsewhere."
    try:
        if not given and (trained.is_original or not os.access(sheet.parent, os.W_OK)):
            logger.info(f"The job directory is read-only; {elsewhere}")
        elif mistakes:
            with replacing(sheet) as scratch:
                mistakes_sheet(examples, mistakes, names).save(scratch, "PNG")
            trained.job_dir.upload()
            logger.info(f"The worst {len(mistakes)} mistakes are pictured in {sheet}.")
        elif not given:
            sheet.unlink(missing_ok=True)  # an earlier checkpoint's
            trained.job_dir.upload()
    except BucketError as error:  # the right to read is enough for the figures
        logger.warning(f"{error} {elsewhere}")
    print(json.dumps({"subset": subset, "global_step": trained.step, **summary, **unseen.to_json()}))
