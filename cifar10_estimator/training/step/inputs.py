"""Where a run's batches come from. It keeps whatever images fit in memory."""

import copy
import functools
import math

from cifar10_estimator.data.batching.batches import Batches
from cifar10_estimator.data.on_device.batches import DeviceBatches
from cifar10_estimator.data.photos.cache import Room
from cifar10_estimator.training.plan import Plan

_LEAST_CACHED_EPOCHS = 1.5
_GPU_SHARE = 1 / 4  # most of a GPU's memory is left for the step


class Inputs:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def with_length_of(self, plan: Plan) -> "Inputs":
        """For a plan that differs in nothing else. The photos stay decoded."""
        other = copy.copy(self)
        other.plan = plan
        return other

    @functools.cached_property
    def room_for_photos(self) -> Room:
        """None for a run that is too short to come back to many of them."""
        length, most_gb = self.plan.length, self.plan.config.photo_cache_gb
        if (length.total_steps - self.plan.history.step) / length.steps_per_epoch <= _LEAST_CACHED_EPOCHS:
            return Room()
        return Room.of_machine(math.inf if most_gb is None else most_gb * 1e9)

    @functools.cached_property
    def batches(self) -> Batches:
        plan, config = self.plan, self.plan.config
        distort, room = config.use_distortion_for_training, self.room_for_photos
        return Batches(plan.dataset, config.train_subset, plan.split.shard, plan.seed, distort, config, room)

    @functools.cached_property
    def on_device(self) -> DeviceBatches | None:
        """None where the host makes whole batches."""
        devices = self.plan.devices
        if not (devices.are_apart and devices.xla):
            return None
        share = devices.gpu_bytes * _GPU_SHARE if devices.on_gpus else math.inf
        room_for_photos = min(share, self.room_for_photos.memory)  # they pass through the host's memory
        return DeviceBatches(self.batches, self.plan.config.cache_mb * 2**20, room_for_photos)

    def decode_photos(self) -> None:
        """Now, so that the first epoch's steps take no longer than later ones."""
        stay_on_device = self.on_device and self.on_device.stays
        if self.batches.photos and not stay_on_device:
            self.batches.photos.keep_all()
