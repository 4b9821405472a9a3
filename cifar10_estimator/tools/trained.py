"""What a trained model is used for: predictions, scores and exports, each with its calibration."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cifar10_estimator.config.choices import AUTO, ExportFormat, Subset, Views
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.photos.images import files_under
from cifar10_estimator.data.subsets.unseen import Seen, unseen_subsets
from cifar10_estimator.errors import UserError
from cifar10_estimator.export.checked import Exporter
from cifar10_estimator.export.saved_model import exported_weights
from cifar10_estimator.jobs import lineage
from cifar10_estimator.jobs.calibration import Fitted, calibrated, read_fitted, write_fitted
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.jobs.sample import read_sample, sample_of
from cifar10_estimator.models.classifying import EMBEDDINGS
from cifar10_estimator.models.contract import Model, Values, mask_name
from cifar10_estimator.probing.features import Features, check_scaling
from cifar10_estimator.probing.neighbours import familiar_of, has_embeddings, unfamiliarity
from cifar10_estimator.tasks.contract import UNFAMILIARITY, Calibration, Evaluator, scored
from cifar10_estimator.tools.opened import OpenedJob
from cifar10_estimator.towers.inference import Predictor, quick_predictor

logger = logging.getLogger(__name__)


class TrainedModel(OpenedJob):
    @functools.cached_property
    def quick(self) -> Predictor:
        """For many images, where the last digits do not matter."""
        predictor = quick_predictor(self.model, self.devices, self.config.eval_batch_size)
        return predictor.rough or self.predictor

    def _as_asked(self, model: Model) -> Predictor:
        """Under --precision. What is fitted and kept with the job is always float32."""
        dtype = self.predictor.dtype if self.config.precision == AUTO else self.devices.backend.dtype
        is_own = model is self.model and dtype == self.predictor.dtype
        return self.predictor if is_own else Predictor(model, self.devices, self.config.eval_batch_size, dtype)

    @functools.cached_property
    def features(self) -> Features:
        return Features(self.quick, self.weights, self.config, self.data, {})

    def _fit(self, kept: Fitted, wanted: Calibration, keeps_images: bool) -> Fitted:
        """What the job did not keep for this checkpoint is made from its data."""
        calibration, familiar = kept
        lacks = (wanted.temperature and not calibration.temperature) or (
            wanted.thresholds and not calibration.thresholds
        )
        if not (lacks or (keeps_images and not familiar)):
            return kept
        data = self.own_data
        seen = Seen() if self.is_original else lineage.seen_by(self.job_dir, data)
        validation = unseen_subsets(data, seen)[Subset.VALIDATION].examples
        logger.info(f"Calibrating step {self.step:,} on its {len(validation):,} validation images.")
        if wanted.temperature:
            check_scaling(self.model)
        if lacks:
            calibration = Calibration.of(self.predictor.evaluate(self.weights, validation).metrics())
        if keeps_images:
            familiar = familiar_of(self.model, self.features, data.subsets[self.config.train_subset], validation)
        if not self.is_original:
            with contextlib.suppress(OSError):  # a read-only job only costs time
                write_fitted(self.job_dir, self.weights, Fitted(calibration, familiar))
        return Fitted(calibration, familiar)

    def fitted(self, with_familiar: bool = False) -> Fitted:
        wanted = Calibration.of(self.model.task.evaluator().metrics()) if self.model.task.best else Calibration()
        keeps_images = with_familiar and self.config.calibrate and has_embeddings(self.model)
        if wanted == Calibration() and not keeps_images:
            return Fitted(wanted)
        kept = read_fitted(self.job_dir, self.weights) or Fitted(Calibration())
        try:
            calibration, familiar = self._fit(kept, wanted, keeps_images)
        except UserError as error:
            if self._calibration_was_asked_for:
                raise
            logger.warning(f"step {self.step:,} is not wholly calibrated. {error}")
            calibration, familiar = kept
        return Fitted(calibration if wanted.temperature else calibration.untempered, familiar if keeps_images else None)

    @functools.cached_property
    def calibration(self) -> Calibration:
        return self.fitted().calibration

    def predictions(self, examples: Examples) -> Iterator[Values]:
        """A batch at a time: what an export gives, and under --calibrate each image's unfamiliarity."""
        self.model.task.evaluator()  # which a model without labels refuses
        calibration, familiar = self.fitted(with_familiar=True)
        model, stored = calibrated(self.model, self.stored, calibration)
        batches = self._as_asked(model).predictions(inference_weights(model, stored), examples)
        return (
            own | ({UNFAMILIARITY: unfamiliarity(familiar, own[EMBEDDINGS])} if familiar else {}) for own in batches
        )

    def evaluate(self, examples: Examples) -> Evaluator:
        calibration, predictor = self.calibration, self._as_asked(self.model)
        logits = (batch / (calibration.temperature or 1) for batch in predictor.logits(self.weights, examples))
        return scored(self.model.task.calibrated(calibration), logits, examples.labels)

    def weights_with_masks(self) -> Values:
        return self.weights | {mask: self.stored[mask] for mask in map(mask_name, self.weights) if mask in self.stored}

    def exported_weights(self) -> Values:
        return exported_weights(self.model, self.stored)

    def _sample(self) -> np.ndarray:
        """A job of an earlier release kept none, and its data may be gone."""
        sample, data_dir = read_sample(self.job_dir, self.data.shape), Path(self.config.data_dir)
        if sample is None and next(files_under(data_dir), None):
            with contextlib.suppress(UserError):
                return sample_of(self.subset(Subset.VALIDATION))
        if sample is None:
            logger.info("The job's images are not at hand, so the export is checked on random ones.")
            return np.random.default_rng(0).integers(0, 256, (4, *self.data.shape), np.uint8)
        return sample

    def export(self, kind: ExportFormat, quantize: bool, target: Path | None = None) -> Path:
        if self.is_original and not target:
            raise UserError(f"{self.job_dir} is a TensorFlow 1 job, which is never written to; give --output.")
        if kind is not ExportFormat.SAVED_MODEL and self.model.task.samples:
            raise UserError(f"Only classifiers export with --format={kind}; drop it.")
        if kind is ExportFormat.KERAS:
            if not hasattr(self.model, "save"):
                raise UserError(f"--format=keras gives back a Keras model, and {self.model.name} is none; drop it.")
            if self.config.test_time_augmentation != Views.NONE:
                raise UserError("--format=keras gives back the model alone; add --test-time-augmentation=none.")
        is_folder = kind is ExportFormat.SAVED_MODEL
        name = str(self.step) if is_folder else f"model-{self.step}{'-int8' if quantize else ''}.{kind}"
        target, exporter = target or self.job_dir / "export" / kind / name, Exporter(self.model, self.data)
        if kind is ExportFormat.KERAS and self.data.scales:
            logger.warning("a Keras model gives deviations from the mean; its task.json has the means and deviations.")
        if quantize:
            examples = self.subset(Subset.TRAIN), self.subset(Subset.VALIDATION)
            return exporter.int8(self.stored, target, *examples, self.calibration)
        return exporter.export(kind, self.stored, target, self._sample(), self.calibration)
