"""A job's trained model, opened from its directory alone."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.config.choices import ExportFormat, Subset, Views
from cifar10_estimator.config.fields import Trait
from cifar10_estimator.config.schema import Config, settings_with
from cifar10_estimator.data.dataset import DataSet, open_dataset
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.data.input_fn import evaluation_input, plain_input_errors
from cifar10_estimator.errors import UserError
from cifar10_estimator.export import litert, onnx
from cifar10_estimator.export.saved_model import export_saved_model, exported_weights
from cifar10_estimator.files import replacing
from cifar10_estimator.jobs import foreign, original, storage
from cifar10_estimator.jobs.best import LATEST, choose_checkpoint
from cifar10_estimator.jobs.directory import MODEL_FILE, data_differences, read_history, read_job, stored_record
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.contract import Values, mask_name
from cifar10_estimator.models.loading import create_model
from cifar10_estimator.towers.devices import choose_devices, count_gpus, fitted_to
from cifar10_estimator.towers.inference import Classifier
from cifar10_estimator.training.estimator.building import inference_estimator

logger = logging.getLogger(__name__)


class TrainedModel:
    def __init__(self, job_dir: Path | str, checkpoint: str = LATEST, **settings: Any) -> None:
        self.folder = job_dir = storage.folder_of(os.path.expanduser(job_dir), refresh=True)
        self.is_original = original.is_foreign(job_dir)  # then nothing may be written into it
        if self.is_original:
            self.checkpoint, self.stored = choose_checkpoint(job_dir, checkpoint)
            config = Config(job_dir=str(job_dir), **original.resnet_settings(self.checkpoint, self.stored))
        else:
            config, self.data = read_job(job_dir)
            self.checkpoint, self.stored = choose_checkpoint(job_dir, checkpoint)
        self._towers_were_asked_for = "num_gpus" in settings
        if not self._towers_were_asked_for and (found := count_gpus(config.num_gpus)):
            settings["num_gpus"] = min(config.num_gpus, found)
        if "data_dir" in settings:
            settings["synthetic"] = False
        # How the job happened to run says nothing of the machine that opens it.
        defaults = {name: getattr(Config, name) for name in settings_with(Trait.OF_MACHINE)}
        self.config = dataclasses.replace(config, **defaults | settings)
        if self.is_original:
            self.data = original.data_spec(
                self.stored, self._dataset.spec.class_names if "data_dir" in settings else None
            )
        devices = choose_devices(self.config, warn=self._towers_were_asked_for)
        self.model = create_model(self.config, self.data.shape, len(self.data.class_names), kept=job_dir / MODEL_FILE)
        if self.is_original:
            self.stored = foreign.translate(self.model, self.stored, self.checkpoint).values
            logger.info(f"Reading {self.checkpoint} as the TensorFlow 1 example's ResNet-{config.num_layers}.")
        self.step = int(self.stored["global_step"])
        for name, spec in self.model.weights.items():
            if name not in self.stored or self.stored[name].shape != spec.shape:
                raise UserError(
                    f"{job_dir} has no weights that fit {name} of {config.model}; restore that model's code."
                )
        self.devices = fitted_to(self.model, devices)
        self.classifier = Classifier(self.model, len(self.data.class_names), self.devices)

    @functools.cached_property
    def _dataset(self) -> DataSet:
        config = self.config
        if not (config.synthetic or is_bucket(config.data_dir) or Path(config.data_dir).is_dir()):
            raise UserError(f"The records in {config.data_dir} are gone; give --data-dir.")
        # Other images might choose another size than the job's did.
        side = self.data.shape[0] if not self.is_original and self.data.crop_fraction < 1 else config.image_size
        return open_dataset(
            dataclasses.replace(config, image_size=side), config.model, read_history(self.folder).stratified
        )

    def subset(self, name: str) -> Examples:
        dataset = self._dataset
        used = self.data.class_names[
            : -1 if self.is_original and self.data.class_names[-1] == original.UNUSED_CLASS else None
        ]
        for difference in data_differences(dataclasses.replace(self.data, class_names=used), dataset.spec):
            raise UserError(f"The model was trained on other data: {difference}; correct --data-dir.")
        if self.is_original:
            return dataset.subsets[name]
        with stored_record(self.folder) as record:
            trained_on = record["data"].get("fingerprints", {}).get(Subset.TRAIN)
        is_same_folder = self.config.data_dir == record["config"]["data_dir"]
        if is_same_folder and trained_on not in (None, dataset.subsets[Subset.TRAIN].fingerprint()):
            logger.warning(
                f"{self.config.data_dir} has changed since the job was trained, so examples that it trained on may now "
                "be held out."
            )
        return dataset.subsets[name]

    def predictions(self, examples: Examples) -> Iterator[dict[str, np.ndarray]]:
        """A batch at a time: classes, probabilities and logits."""
        estimator = inference_estimator(self.classifier, self.checkpoint.parent, self.stored)
        with plain_input_errors():
            yield from estimator.predict(
                lambda: evaluation_input(examples, self.config.eval_batch_size, self.data.shape),
                checkpoint_path=self.checkpoint.name,
                yield_single_examples=False,
            )

    def weights_with_masks(self) -> Values:
        weights = inference_weights(self.model, self.stored)
        return weights | {mask: self.stored[mask] for mask in map(mask_name, weights) if mask in self.stored}

    def exported_weights(self) -> Values:
        return exported_weights(self.model, self.stored)

    def export(self, kind: ExportFormat, quantize: bool, target: Path | None = None) -> Path:
        if self.is_original and not target:
            raise UserError(f"{self.folder} is a TensorFlow 1 job, which is never written to; give --output.")
        folder = self.folder / "export" / kind
        if kind is ExportFormat.SAVED_MODEL:
            return export_saved_model(self.model, self.data, self.exported_weights(), target or folder / str(self.step))
        if self.model.is_gan:
            raise UserError(f"Only classifiers export with --format={kind}; drop it.")
        target = target or folder / f"model-{self.step}{'-int8' if quantize else ''}.{kind}"
        if kind is ExportFormat.KERAS:
            if not hasattr(self.model, "save"):
                raise UserError(f"--format=keras gives back a Keras model, and {self.model.name} is none; drop it.")
            if self.config.test_time_augmentation != Views.NONE:
                raise UserError("--format=keras gives back the model alone; add --test-time-augmentation=none.")
            self.model.save(target, self.exported_weights())
            return target
        if kind is ExportFormat.ONNX:
            content = onnx.convert(self.model, self.exported_weights(), self.data.class_names)
        else:
            content = litert.convert(
                self.model, self.exported_weights(), self.subset(Subset.TRAIN) if quantize else None
            )
        with replacing(target) as scratch:
            scratch.write_bytes(content)
        return target
