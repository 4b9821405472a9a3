"""The sample's images. All trials that take them in one form share one decoding, and one upload to each GPU."""

import math

import numpy as np

from cifar10_estimator.data.contract import DataSpec
from cifar10_estimator.data.examples import Pixels, remembering
from cifar10_estimator.data.index import Index
from cifar10_estimator.data.on_device.uploaded import Uploaded
from cifar10_estimator.towers.devices import Devices
from cifar10_estimator.training.plan import Plan

_GPU_SHARE = 1 / 8  # of its memory. Forms that do not fit are sent a batch at a time.


class SharedImages:
    def __init__(self, sample: Index, devices: Devices) -> None:
        self._places, self._towers = np.unique(sample.places), devices.towers
        self._room = _GPU_SHARE * devices.gpu_bytes if devices.on_gpus and devices.xla else 0
        self._forms: dict[DataSpec, Pixels] = {}

    def for_plan(self, plan: Plan) -> Pixels:
        form = plan.dataset.spec.of_pixels
        if form not in self._forms:
            self._forms[form] = self._shared(plan)
        return self._forms[form]

    def _shared(self, plan: Plan) -> Pixels:
        pixels = remembering(plan.dataset.pixels)
        size = len(self._places) * math.prod(plan.dataset.spec.shape)
        if size > self._room:
            return pixels
        self._room -= size
        return pixels._replace(uploaded=Uploaded(self._places, pixels.read(self._places), self._towers))

    def close(self) -> None:
        for pixels in self._forms.values():
            if pixels.uploaded:
                pixels.uploaded.close()
        self._forms.clear()
