"""main.py export"""

from pathlib import Path

from cifar10_estimator import console
from cifar10_estimator.cli.arguments import option
from cifar10_estimator.cli.job_flags import open_job, parse_job, subset_of, subset_option
from cifar10_estimator.errors import UserError
from cifar10_estimator.files import write_json

_USAGE = """usage: cifar10-estimator export --job-dir=JOB [--format=tflite [--quantize=int8]] [--report]

Exports a checkpoint. --report measures the export, beside a dense job's if there is one to compare with."""
_OPTIONS = [
    option("format", str, "saved_model", "What to write.", choices=("saved_model", "savedmodel", "tflite", "litert")),
    option("quantize", str, "none", "tflite: calibrated on training images.", choices=("none", "int8")),
    option("output", str, "", "Where to write; under JOB/export if unset."),
    option("report", bool, False, "Measure accuracy, weights, bytes and latency into JOB/report.json."),
    option("baseline", str, "", "The dense job of the report; if unset, the one that it was warm-started from."),
    subset_option("eval"),
]


def run(words: list[str]) -> None:
    parsed = parse_job(words, _USAGE, _OPTIONS)
    options = parsed.options
    kind, quantize = (
        "tflite" if options["format"] in ("tflite", "litert") else "saved_model",
        options["quantize"] == "int8",
    )
    if quantize and kind != "tflite":
        raise UserError("--quantize is for LiteRT models; add --format=tflite.")
    output = Path(options["output"]).expanduser() if options["output"] else None
    if output and kind == "saved_model" and output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"--output={output} is not empty; choose a new folder.")
    trained = open_job(parsed)
    from cifar10_estimator.training.comparison import compare
    from cifar10_estimator.training.job import data_differences
    from cifar10_estimator.training.trained import TrainedModel

    console.say(f"Exported step {trained.step:,} to {trained.export(kind, quantize, output)}.")
    if not (options["report"] or options["baseline"]):
        return
    models, parent = {"pruned" if trained.config.pruning_hparams else "model": trained}, trained.config.warm_start_from
    if baseline := options["baseline"] or (parent if parent and Path(parent, "config.json").exists() else ""):
        dense = TrainedModel(Path(baseline).expanduser())
        for difference in data_differences(dense.data, trained.data):
            raise UserError(f"{baseline} was trained on other data: {difference}; give another --baseline.")
        models = {"dense": dense, **models}
    figures = compare(models, trained.subset(subset_of(parsed)), kind, quantize)
    print(f"{'':<22}" + "".join(f"{name:>14}" for name in figures))
    for measure in next(iter(figures.values())):
        style = ".2%" if measure == "accuracy" else ".3f" if measure.startswith("latency") else ","
        print(f"{measure:<22}" + "".join(f"{each[measure]:>14{style}}" for each in figures.values()))
    report = {"format": kind, "quantize": options["quantize"], "subset": subset_of(parsed), **figures}
    write_json(Path(trained.config.job_dir, "report.json"), report)
