"""export --report: an export's figures, beside those of the dense job that it came from."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from cifar10_estimator.buckets import storage
from cifar10_estimator.config.job_options import Export
from cifar10_estimator.data.subsets.unseen import Unseen
from cifar10_estimator.errors import UserError
from cifar10_estimator.exports.report import compare
from cifar10_estimator.exports.zeros import Zeros, count_zeros
from cifar10_estimator.files import write_json
from cifar10_estimator.jobs.directory import CONFIG_FILE, JobDirectory, data_differences, parent_of
from cifar10_estimator.tasks.contract import Metric
from cifar10_estimator.trained.model import TrainedModel

Figures = dict[str, dict[str, float]]


def _require_score(trained: TrainedModel) -> None:
    if not trained.model.task.best:
        raise UserError(f"{trained.job_dir} holds a GAN, which has no accuracy; drop --report and --baseline.")


def baseline_of(trained: TrainedModel, given: str, load: Callable[[JobDirectory], TrainedModel]) -> TrainedModel | None:
    """The job that was `given`, or else the one that this was warm-started from."""
    _require_score(trained)
    other = os.path.expanduser(given or trained.runtime.config.warm_start_from)
    if not ((given or parent_of(other)) and (storage.source_of(other) / CONFIG_FILE).exists()):
        if given:
            raise UserError(f"--baseline={given} has no {CONFIG_FILE}; give the folder of a training run.")
        return None
    dense = load(JobDirectory(other))
    if differences := data_differences(dense.runtime.data, trained.runtime.data):
        if given:
            raise UserError(f"{given} was trained on other data: {differences[0]}; give another --baseline.")
        return None  # a parent that knows other classes is no baseline
    _require_score(dense)
    return dense


def _print(figures: Figures, layers: Figures, metric: Metric) -> None:
    width = max(24, *(len(name) + 2 for name in ("", *layers)))
    print(" " * width + "".join(f"{name:>14}" for name in figures))
    for measure in next(iter(figures.values())):
        style = metric.style if measure == metric.name else ".3f" if measure.startswith("latency") else ","
        print(f"{measure:<{width}}" + "".join(f"{each[measure]:>14{style}}" for each in figures.values()))
    if layers:
        print(f"\n{'zero or cut out':<{width}}{'target':>14}{'in the export':>14}")
    for name, layer in layers.items():
        print(f"{name:<{width}}{layer['target']:>14.2%}{layer['sparsity']:>14.2%}")


def _with_zeros(trained: TrainedModel, path: Path) -> tuple[Path, Zeros]:
    return path, count_zeros(trained.model, trained.exported_weights(), trained.runtime.config.pruning_hparams, path)


def report(
    trained: TrainedModel,
    exported: Path | None,
    dense: TrainedModel | None,
    wanted: Export,
    subset: str,
    unseen: Unseen,
) -> None:
    """Prints it, and writes it to the job's report.json. Unless the model has been `exported`, it is for this alone."""
    unseen.announce()
    task, title = trained.model.task, "pruned" if trained.runtime.config.pruning_hparams else "model"
    with tempfile.TemporaryDirectory() as scratch:
        exports = {}
        if dense:
            exports["dense"] = _with_zeros(dense, dense.export(Path(scratch, "dense"), wanted.kind, wanted.in_int8))
        exported = exported or trained.export(Path(scratch, "model"), wanted.kind, wanted.in_int8)
        exports[title] = _with_zeros(trained, exported)
        figures, layers = compare(exports, unseen.examples, task)
    assert task.best
    _print(figures, layers[title], task.best)
    if not trained.job_dir.is_original:
        how = {"format": wanted.kind, "quantize": "int8" if wanted.in_int8 else "none", "subset": subset}
        scored = {"examples": len(unseen.examples), **unseen.to_json()}
        write_json(trained.job_dir / "report.json", {**how, **figures, "layers": layers[title], **scored})
        trained.job_dir.upload()
