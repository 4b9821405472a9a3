"""A job's model and its data, opened from its directory alone."""

import dataclasses
import functools
import logging
import operator
import os
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.buckets import is_bucket
from cifar10_estimator.config.choices import Subset, TaskKind
from cifar10_estimator.config.fields import Trait
from cifar10_estimator.config.schema import Config, settings_with
from cifar10_estimator.data.dataset import DataSet, class_numbers
from cifar10_estimator.data.examples import Examples, joined
from cifar10_estimator.data.labels import NAMED, occurring
from cifar10_estimator.data.opening import read_dataset
from cifar10_estimator.data.subsets.unseen import Seen, Unseen, unseen_subsets, without_seen
from cifar10_estimator.errors import UserError, listed
from cifar10_estimator.jobs import foreign, lineage, original
from cifar10_estimator.jobs.best import LATEST, choose_checkpoint
from cifar10_estimator.jobs.directory import MODEL_FILE, JobDirectory
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.loading import create_model
from cifar10_estimator.tasks.creating import create_task
from cifar10_estimator.towers.devices import choose_devices, count_gpus, fitted_to
from cifar10_estimator.towers.inference import Predictor

logger = logging.getLogger(__name__)


class OpenedJob:
    def __init__(self, job_dir: JobDirectory, checkpoint: str = LATEST, **settings: Any) -> None:
        self.job_dir, self.is_original = job_dir, job_dir.is_original
        if self.is_original:
            self.checkpoint, self.stored = choose_checkpoint(job_dir, checkpoint)
            config = Config(job_dir=str(job_dir), **original.resnet_settings(self.checkpoint, self.stored))
        else:
            config, self.data = job_dir.settings()
            self.checkpoint, self.stored = choose_checkpoint(job_dir, checkpoint)
        self._towers_were_asked_for, self._calibration_was_asked_for = "num_gpus" in settings, "calibrate" in settings
        if not self._towers_were_asked_for and (found := count_gpus()):
            settings["num_gpus"] = min(config.num_gpus, found)
        self._data_was_given = "data_dir" in settings
        if self._data_was_given:
            settings["synthetic"] = False
            if os.path.abspath(os.path.expanduser(settings["data_dir"])) != config.data_dir:
                settings.setdefault("labels", ())  # the job's classes choose among the readings of other data
        # How the job happened to run says nothing of the machine that opens it.
        defaults = {name: getattr(Config, name) for name in settings_with(Trait.OF_MACHINE)}
        self.config = dataclasses.replace(config, **defaults | settings)
        if self.is_original:
            self.data = original.data_spec(
                self.stored, self._as_read.spec.class_names if self._data_was_given else None
            )
        self.data = dataclasses.replace(self.data, shrinks=settings.get("shrink_photos", self.data.shrinks))
        devices = choose_devices(self.config, warn=self._towers_were_asked_for)
        self.model = create_model(
            self.config, self.data.shape, create_task(self.data, self.config), job_dir / MODEL_FILE
        )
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
        self.weights = inference_weights(self.model, self.stored)
        self.predictor = Predictor(self.model, self.devices, self.config.eval_batch_size)

    @functools.cached_property
    def _as_read(self) -> DataSet:
        config = self.config
        if not (config.synthetic or is_bucket(config.data_dir) or Path(config.data_dir).is_dir()):
            raise UserError(f"The records in {config.data_dir} are gone; give --data-dir.")
        if self.is_original:
            return read_dataset(config, config.model)
        config = dataclasses.replace(config, task=self.data.task)
        return read_dataset(config, config.model, self.data, self.job_dir.history().precedent)

    @functools.cached_property
    def _dataset(self) -> DataSet:
        """With the model's classes, and no subset drawn."""
        dataset, names = self._as_read, self.data.class_names
        names = names[:-1] if self.is_original and names[-1] == original.UNUSED_CLASS else names
        own = np.array(dataset.spec.class_names)
        present = occurring(np.concatenate([each.labels for each in dataset.given.values()]), len(own))
        unknown = own[present & (class_numbers(own.tolist(), names) < 0)].tolist()
        if self.data.task == TaskKind.REGRESSION:
            if len(own) != len(names) or 0 < len(unknown) < len(own):
                raise UserError(f"The model predicts {listed(names)}, not {listed(own.tolist())}; give --label-column.")
        elif unknown:
            raise UserError(
                f"The model was trained on other data: it knows the {NAMED[self.data.task]} {listed(names)}, and not "
                f"{listed(unknown)}; correct --data-dir, or give those to --exclude-labels."
            )
        if dataset.spec.shape != self.data.shape:
            raise UserError(
                f"The model was trained on other data: its images are {self.data.shape}, not {dataset.spec.shape}; "
                "correct --data-dir."
            )
        return dataset.relabelled(names)

    @functools.cached_property
    def _drawn(self) -> DataSet:
        return self._dataset.drawn(self.job_dir.history().draw)

    def subset(self, name: str) -> Examples:
        return self._drawn.subsets[name]

    def to_score(self, subset: str, beside: "OpenedJob | None" = None) -> Unseen:
        """A subset without the images that went into the model, or into another that it is compared with.

        Other data than the job's is all for testing, unless it has a test set of its own.
        """
        if subset == Subset.TRAIN:
            return Unseen(self.subset(subset), 0, "", "")
        dataset = self._dataset
        jobs = [each.job_dir for each in (self, beside) if each and not each.is_original]
        seen = functools.reduce(operator.or_, (lineage.seen_by(job, dataset) for job in jobs), Seen())
        is_other_data = self._data_was_given and (self.is_original or not lineage.as_divided_by(self.job_dir, dataset))
        if subset == Subset.VALIDATION or not is_other_data:
            return unseen_subsets(self._drawn, seen)[subset]
        given = dataset.given
        own_test = given.get(Subset.EVAL) or (None if dataset.folder else given.get(Subset.VALIDATION))
        examples = dataset.readable(own_test or functools.reduce(joined, given.values()))
        unseen = without_seen(examples, seen, "test images" if own_test else "images")
        if not len(unseen.examples):
            raise UserError(
                f"The job trained or validated on all {len(examples):,} images to be scored in {self.config.data_dir}; "
                "give --data-dir new ones, or see their predictions with `predict`."
            )
        return unseen

    @functools.cached_property
    def own_data(self) -> DataSet:
        """What the job was trained on, whatever data is being scored."""
        if self._data_was_given and not (self.is_original or lineage.as_divided_by(self.job_dir, self._dataset)):
            return OpenedJob(self.job_dir, str(self.step)).own_data
        return self._drawn
