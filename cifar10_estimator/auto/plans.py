"""Plans of candidates. All share one reading of the data, its groups, and the features that any has computed."""

import dataclasses
import math
from typing import Any

from cifar10_estimator import hub
from cifar10_estimator.auto.candidates import Candidate
from cifar10_estimator.config.building import with_choices
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.grouping.looks import Embed
from cifar10_estimator.data.index import Index
from cifar10_estimator.data.opening import dataset_of, read_source
from cifar10_estimator.jobs import lineage
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.models.contract import Model
from cifar10_estimator.probing.features import Caches
from cifar10_estimator.probing.neighbours import features_to_keep, images_to_keep
from cifar10_estimator.towers.devices import choose_devices
from cifar10_estimator.training.grouping import with_groups
from cifar10_estimator.training.plan import Plan, make_plan, with_settings

PROBE_ALONE: dict[str, Any] = {"train_steps": 0, "freeze": "backbone"}
_BYTES_OF_FILE, _BYTES_OF_WEIGHT = 10_000, 700  # of graph and metadata, in a LiteRT file


class TooLarge(hub.Unavailable):
    def __init__(self, model: str, megabytes: float) -> None:
        super().__init__(f"{model} takes {megabytes:.2f} MB in int8", "raise --max-model-mb, or give a smaller --model")


def int8_megabytes(model: Model) -> float:
    """A little more than its LiteRT file takes. Only large matrices become int8, with a scale for each row."""
    shapes = [spec.shape for spec in model.weights.values()]
    kept = images_to_keep(model.task.outputs)
    shapes += [(features_to_keep(model) or model.weights[model.head[0]].shape[0], kept), (kept,)]
    total = _BYTES_OF_FILE + _BYTES_OF_WEIGHT * len(shapes)
    for shape in shapes:
        size = math.prod(shape)
        total += size + 4 * shape[-1] if len(shape) > 1 and size >= 1024 else 4 * size
    return total / 1e6


class Plans:
    def __init__(self, config: Config, job_dir: JobDirectory) -> None:
        self._job_dir, self._devices = job_dir, choose_devices(config)
        self.source = read_source(config, hub.HUB)
        # Trials have no teacher, so these are for the winner's plan alone.
        self.of_teaching: dict[str, Any] = {"teacher": config.teacher, "unlabelled": config.unlabelled}
        pinned = tuple(name for name in config.pinned if name not in self.of_teaching)
        self.config = dataclasses.replace(config, teacher="", unlabelled="", pinned=pinned)
        self.caches: Caches = {}
        # What holds for every plan from now on.
        self.settled: dict[str, Any] = {
            "eval_batch_size": 64 * len(self._devices.towers) if self._devices.on_gpus else 16
        }
        self._index: Index | None = None  # once its groups are found

    def of(self, candidate: Candidate, choices: dict[str, Any] = PROBE_ALONE) -> Plan:
        own = {"model": candidate.backbone.model, "image_size": candidate.size}
        config = with_choices(self.config, self.settled | own | choices)
        self.settled["pretrained"] = config.pretrained  # so that the Hub is not asked again for the same model
        dataset = None if config.synthetic else dataset_of(self.source, config).drawn(self._index)
        plan = make_plan(config, self._devices, dataset=dataset, job_dir=self._job_dir)
        if (megabytes := int8_megabytes(plan.model)) <= (config.max_model_mb or math.inf):
            return plan
        if config.rich_features and choices.get("rich_features", True):  # they take a larger head
            return self.of(candidate, choices | {"rich_features": False})
        raise TooLarge(candidate.backbone.model, megabytes)

    def grouped(self, plan: Plan, embed: Embed | None) -> Plan:
        """A student holds out the images that its teacher did."""
        if self.of_teaching["teacher"]:
            earlier, _ = lineage.inherited(dataclasses.replace(plan.config, **self.of_teaching))
            history = dataclasses.replace(plan.history, parents=earlier.index if earlier else None)
            plan = dataclasses.replace(plan, history=history, dataset=plan.dataset.drawn(history.parents))
        plan = with_groups(plan, embed)
        self._index = plan.dataset.index
        return plan

    def resized(self, plan: Plan, resize: str) -> Plan:
        dataset = dataset_of(self.source, dataclasses.replace(plan.config, resize=resize))
        return with_settings(plan, dataset.drawn(plan.dataset.index), resize=resize)
