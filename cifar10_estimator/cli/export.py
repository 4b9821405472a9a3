"""main.py export"""

import logging
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from cifar10_estimator.cli.arguments import option
from cifar10_estimator.cli.job_flags import open_job, parse_job, subset_of, subset_option
from cifar10_estimator.config.choices import ExportFormat
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import write_json

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from cifar10_estimator.tasks.contract import Metric
    from cifar10_estimator.tools.trained import TrainedModel

_USAGE = """usage: cifar10-estimator export --job-dir=JOB [--format=onnx|keras|tflite [--quantize=int8]] [--report]

Exports a checkpoint. --report measures the export, beside a dense job's if there is one to compare with."""
_FORMATS = {
    "saved_model": ExportFormat.SAVED_MODEL,
    "savedmodel": ExportFormat.SAVED_MODEL,
    "tflite": ExportFormat.TFLITE,
    "litert": ExportFormat.TFLITE,
    "onnx": ExportFormat.ONNX,
    "keras": ExportFormat.KERAS,
}
_QUANTIZES = {"none": False, "int8": True}
_OPTIONS = [
    option("format", str, "saved_model", "What to write.", choices=_FORMATS),
    option("quantize", str, "none", "tflite: calibrated on training images.", choices=_QUANTIZES),
    option("output", str, "", "Where to write; under JOB/export if unset."),
    option("report", bool, False, "Measure accuracy, weights, bytes and latency into JOB/report.json."),
    option(
        "baseline",
        str,
        "",
        "The dense job of the report; if unset, the one that it was warm-started from.",
        takes_bucket=True,
    ),
    subset_option("eval"),
]


def _title(trained: "TrainedModel") -> str:
    return "pruned" if trained.config.pruning_hparams else "model"


def _contenders(trained: "TrainedModel", baseline: str) -> dict[str, "TrainedModel"]:
    from cifar10_estimator.buckets import storage
    from cifar10_estimator.jobs.directory import CONFIG_FILE, JobDirectory, data_differences
    from cifar10_estimator.jobs.lineage import parent_of
    from cifar10_estimator.tools.trained import TrainedModel

    models, other = {_title(trained): trained}, os.path.expanduser(baseline or trained.config.warm_start_from)
    is_job = (baseline or parent_of(other)) and (storage.source_of(other) / CONFIG_FILE).exists()
    if baseline and not is_job:
        raise UserError(f"--baseline={baseline} has no {CONFIG_FILE}; give the folder of a training run.")
    if is_job:
        dense = TrainedModel(JobDirectory(other))
        differences = data_differences(dense.data, trained.data)
        if differences and baseline:
            raise UserError(f"{baseline} was trained on other data: {differences[0]}; give another --baseline.")
        if not differences:  # a parent that knows other classes is no baseline
            models = {"dense": dense, **models}
    for each in models.values():
        if not each.model.task.best:
            raise UserError(f"{each.config.job_dir} holds a GAN, which has no accuracy; drop --report and --baseline.")
    return models


def _print_report(figures: dict[str, dict[str, float]], layers: dict[str, dict[str, float]], metric: "Metric") -> None:
    width = max(24, *(len(name) + 2 for name in ("", *layers)))
    print(" " * width + "".join(f"{name:>14}" for name in figures))
    for measure in next(iter(figures.values())):
        style = metric.style if measure == metric.name else ".3f" if measure.startswith("latency") else ","
        print(f"{measure:<{width}}" + "".join(f"{each[measure]:>14{style}}" for each in figures.values()))
    if layers:
        print(f"\n{'zero or cut out':<{width}}{'target':>14}{'in the export':>14}")
    for name, layer in layers.items():
        print(f"{name:<{width}}{layer['target']:>14.2%}{layer['sparsity']:>14.2%}")


def run(words: list[str]) -> None:
    parsed = parse_job(words, _USAGE, _OPTIONS)
    options = parsed.options
    kind, quantize = _FORMATS[options["format"]], _QUANTIZES[options["quantize"]]
    if quantize and kind is not ExportFormat.TFLITE:
        raise UserError("--quantize is for LiteRT models; add --format=tflite.")
    output = Path(options["output"]).expanduser() if options["output"] else None
    if (
        output
        and kind is ExportFormat.SAVED_MODEL
        and output.exists()
        and (output.is_file() or any(output.glob("[!.]*")))
    ):
        raise UserError(f"--output={output} is not empty; choose a new folder.")
    if output and kind is not ExportFormat.SAVED_MODEL and output.is_dir():
        raise UserError(f"--output={output} is a folder; give a file's name, such as {output / f'model.{kind}'}.")
    if output and kind is ExportFormat.KERAS and output.suffix != ".keras":
        raise UserError(f"Keras opens only files that end in .keras; give --output={output.with_suffix('.keras')}.")
    if kind in (ExportFormat.ONNX, ExportFormat.KERAS) and (options["report"] or options["baseline"]):
        raise UserError(f"--report measures SavedModels and LiteRT models; drop it, or --format={kind}.")
    trained = open_job(parsed)
    # All that a report needs is checked first.
    models = _contenders(trained, options["baseline"]) if options["report"] or options["baseline"] else {}
    unseen = trained.to_score(subset_of(parsed), models.get("dense")) if models else None
    exported = trained.export(kind, quantize, output)
    trained.job_dir.upload()
    logger.info(f"Exported step {trained.step:,} to {exported}.")
    if unseen is None:
        return
    unseen.announce()
    from cifar10_estimator.export.report import compare
    from cifar10_estimator.export.zeros import count_zeros

    with tempfile.TemporaryDirectory() as scratch:
        exports = {}
        for name, each in models.items():
            path = exported if each is trained else each.export(kind, quantize, Path(scratch, name))
            exports[name] = path, count_zeros(each.model, each.exported_weights(), each.config.pruning_hparams, path)
        compared = compare(exports, unseen.examples, trained.model.task)
    figures, layers = compared.figures, compared.layers[_title(trained)]
    assert trained.model.task.best
    _print_report(figures, layers, trained.model.task.best)
    report = {"format": kind, "quantize": options["quantize"], "subset": subset_of(parsed), **figures, "layers": layers}
    report |= {"examples": len(unseen.examples), **unseen.to_json()}
    if not trained.is_original:
        write_json(trained.job_dir / "report.json", report)
        trained.job_dir.upload()
