"""What becomes of checkpoints: validation, the best model, and the final result."""

import functools
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.config.choices import AUTO, ExportFormat
from cifar10_estimator.console import shown
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.export import checked
from cifar10_estimator.export.saved_model import is_our_export
from cifar10_estimator.files import read_json, replacing, write_json
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.jobs.best import BEST, LATEST, beats_best, best_entry, choose_checkpoint, read_best, record_best
from cifar10_estimator.jobs.calibration import Familiar, Fitted, read_fitted, write_fitted
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.jobs.sample import read_sample, sample_of
from cifar10_estimator.models.contract import Values
from cifar10_estimator.probing.neighbours import familiar_of, near_duplicates, warn_of_near_duplicates
from cifar10_estimator.reporting import pictures
from cifar10_estimator.reporting.metrics_file import MetricsFile
from cifar10_estimator.reporting.summaries import Summaries
from cifar10_estimator.tasks.contract import TEMPERATURE, THRESHOLDS, Calibration, Metric, figures_of, scored
from cifar10_estimator.tasks.single_label_scores import confusion_pairs
from cifar10_estimator.training.callbacks.progress import TOTALS_FILE
from cifar10_estimator.training.loop import Metrics
from cifar10_estimator.training.plan import Plan

logger = logging.getLogger(__name__)

RESULT_FILE = "result.json"

Logits = Callable[[Examples], Iterator[np.ndarray]]  # a batch at a time


class Results:
    def __init__(self, plan: Plan, metrics_file: MetricsFile | None = None) -> None:
        self._plan, self._job_dir = plan, plan.job_dir
        self._metrics_file = metrics_file or MetricsFile(plan.job_dir.path, plan.model.task.best)
        self._validation: Metrics = {}
        self._exporter = checked.Exporter(plan.model, plan.dataset.spec)

    def _export(self, kind: str, stored: Values, calibration: Calibration) -> Path:
        plan = self._plan
        target = self._job_dir / "export" / kind / str(int(stored["global_step"]))
        sample = read_sample(self._job_dir, plan.dataset.spec.shape)
        sample = sample_of(plan.dataset.subsets["validation"]) if sample is None else sample
        return self._exporter.export(ExportFormat.SAVED_MODEL, stored, target, sample, calibration)

    @property
    def _metric(self) -> Metric:
        assert self._plan.model.task.best
        return self._plan.model.task.best

    def _show(self, name: str, metrics: Metrics) -> None:
        step, caveat = int(metrics["global_step"]), self._plan.unseen["eval" if name == "test" else "validation"].caveat
        value, doubt = metrics[self._metric.name], " (too high, if they were trained on)" if caveat else ""
        logger.info(
            f"step {step:,}  {name} {self._metric.shown(value)}  loss {metrics['loss']:.4f}  "
            f"on {metrics['examples']:,} examples{doubt}"
        )
        self._metrics_file.add_evaluation(step, name, metrics["loss"], value)

        def draw() -> None:
            summaries = Summaries(self._job_dir / f"eval_{name}", shared=True)
            if (pairs := confusion_pairs(metrics)) is not None:
                summaries.confusion(step, pairs, self._plan.dataset.spec.class_names)
            summaries.flush()

        self._job_dir.backlog.add(draw)

    def _evaluate(
        self,
        subset: str,
        name: str,
        stored: Values,
        shows: bool = True,
        calibration: Calibration | None = None,
        live: Logits | None = None,
    ) -> Metrics:
        """It gives and writes what Estimator's evaluation would."""
        plan, step = self._plan, int(stored["global_step"])
        weights, examples = inference_weights(plan.model, stored), plan.unseen[subset].examples
        if plan.config.fit_head and not step:
            logits = (probe := plan.probe(weights)).logits(examples)
            train = plan.dataset.subsets[plan.config.train_subset]
            if shows and not plan.unseen[subset].caveat:
                warn_of_near_duplicates(near_duplicates(examples, train, probe.features), examples, train, name)
        elif live:
            logits = live(plan.to_score(subset))
        else:
            logits = (plan.validator if subset == "validation" else plan.predictor).logits(
                weights, plan.to_score(subset)
            )
        task, temperature = plan.model.task, calibration.temperature if calibration else None
        logits = (batch / (temperature or 1) for batch in logits)
        metrics = scored(task.calibrated(calibration) if calibration else task, logits, examples.labels).metrics()
        if shows:
            checkpoint = checkpoints.prefix(self._job_dir.path, step)
            Summaries(self._job_dir / f"eval_{name}", shared=True).evaluation(step, metrics, checkpoint)
            self._show(name, metrics | {"global_step": step})
        return metrics | {"global_step": step}

    def _keep(self, stored: Values, fitted: Fitted) -> None:
        if fitted.familiar or fitted.calibration != Calibration():
            write_fitted(self._job_dir, inference_weights(self._plan.model, stored), fitted)

    def _write_best(self, entry: dict[str, Any], stored: Values, calibration: Calibration) -> None:
        if self._job_dir.coming_best is not entry:  # a better one is on its way
            return
        checkpoints.link(self._job_dir.path, self._job_dir / BEST, stored)
        self._keep(stored, Fitted(calibration))
        exported = self._export(BEST, stored, calibration)
        record_best(self._job_dir, entry)
        for older in set(exported.parent.iterdir()) - {exported}:
            if older.name.isdecimal() and is_our_export(older):
                shutil.rmtree(older)

    def keep_if_best(self, metrics: Metrics, stored: Values) -> None:
        self._validation, step, value = metrics, int(metrics["global_step"]), float(metrics[self._metric.name])
        if beats_best(self._job_dir, step, value, self._metric, self._plan.update.variant):
            self._job_dir.coming_best = entry = best_entry(step, value, self._metric, self._plan.update.variant)
            self._job_dir.backlog.add(functools.partial(self._write_best, entry, stored, Calibration.of(metrics)))

    def score(self, stored: Values, live: Logits | None) -> Metrics:
        """On validation. `live` computes with these very weights."""
        return self._evaluate("validation", "validation", stored, live=live)

    def validate(self, step: int, stored: Values | None = None, again: bool = False) -> Metrics | None:
        """Give `stored` if that step's checkpoint has been read already. `again` shows nothing a second time."""
        if not self._plan.model.task.best:
            return None
        values = stored or checkpoints.read(checkpoints.prefix(self._job_dir.path, step))
        shows = not (again and self._metrics_file.has(step, "validation"))
        self.keep_if_best(self._evaluate("validation", "validation", values, shows), values)
        return self._validation

    def watch(self, step: int) -> None:
        """Validates a checkpoint of a run that keeps its own best, and writes nothing but summaries."""
        stored = checkpoints.read(checkpoints.prefix(self._job_dir.path, step))
        self._evaluate("validation", "evaluator", stored)

    def _final(self) -> tuple[Values, Calibration]:
        """The latest checkpoint, validated. Under --recipe=auto, a better one takes its place."""
        _, stored = choose_checkpoint(self._job_dir, LATEST)
        if self._validation.get("global_step") != (step := int(stored["global_step"])):
            self.validate(step, stored)
        plan, calibration = self._plan, Calibration.of(self._validation)
        best = read_best(self._job_dir) if plan.config.recipe == AUTO else None
        if best and best["global_step"] != step:
            earlier = f"the model of step {best['global_step']:,}" if best["global_step"] else "the probe"
            logger.info(f"Step {step:,} does not beat {earlier} on validation, so the job ends with that.")
            stored |= choose_checkpoint(self._job_dir, BEST)[1] | {"global_step": stored["global_step"]}
            checkpoints.write(self._job_dir.path, stored, self._plan.config.keep_checkpoint_max)
            self._validation[self._metric.name] = best[f"validation_{self._metric.name}"]
            kept = read_fitted(self._job_dir, inference_weights(plan.model, stored))
            calibration = kept.calibration if kept else Calibration.of(self._evaluate("validation", "", stored, False))
        self._keep(stored, Fitted(calibration, self._familiar(stored) if plan.config.calibrate else None))
        return stored, calibration

    def _familiar(self, stored: Values) -> Familiar | None:
        plan = self._plan
        examples = plan.dataset.subsets[plan.config.train_subset], plan.unseen["validation"].examples
        return familiar_of(plan.model, plan.probe(inference_weights(plan.model, stored)).features, *examples)

    def _scores(self, stored: Values, metric: str, calibration: Calibration) -> Metrics:
        test, best = self._evaluate("eval", "test", stored, True, calibration), read_best(self._job_dir)
        assert best
        thresholds = dict(zip(self._plan.dataset.spec.class_names, calibration.probabilities))
        return {
            **figures_of(test),
            **({TEMPERATURE: calibration.temperature} if calibration.temperature else {}),
            **({THRESHOLDS: thresholds} if thresholds else {}),
            "eval_examples": int(test["examples"]),
            **self._plan.unseen["eval"].to_json(),
            f"validation_{metric}": float(self._validation[metric]),
            **self._plan.unseen["validation"].to_json("validation_"),
            "best_step": best["global_step"],
            f"best_validation_{metric}": best[f"validation_{metric}"],
            "best_export_dir": shown(self._job_dir.path.resolve() / "export" / BEST / str(best["global_step"])),
        }

    def finish(self) -> Metrics:
        """Tests and exports the latest checkpoint, and writes result.json."""
        model, totals, (stored, calibration) = self._plan.model, self._job_dir / TOTALS_FILE, self._final()
        result: Metrics = {"global_step": int(stored["global_step"])}
        if model.task.samples:
            with replacing(self._job_dir / "samples.png") as scratch:
                pictures.sheet(self._exporter.samples(stored)).save(scratch)
        if model.task.best:
            result |= self._scores(stored, model.task.best.name, calibration)
        result |= read_json(totals, "delete it") if totals.exists() else {"examples_per_sec": None}
        result["export_dir"] = shown(self._export("final", stored, calibration).resolve())
        result |= self._plan.update.variant.results(inference_weights(model, stored))
        if noise := result.get("gradient_noise_scale"):
            result["suggested_batch_size"] = 2 ** max(0, round(np.log2(noise)))
            logger.info(
                f"The gradient noise scale was {noise:,.0f}, which suggests a batch size near "
                f"{result['suggested_batch_size']:,}."
            )
        write_json(self._job_dir / RESULT_FILE, result)
        logger.info(f"Exported {result['export_dir']} and wrote {self._job_dir / RESULT_FILE}.")
        return result
