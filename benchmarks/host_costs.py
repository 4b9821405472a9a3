"""What a training run costs its host, for feeding.py: --callbacks=benchmarks.host_costs:Probe writes costs.json.

As a program, it trains through `make_estimator` under the flags that it is given.
"""

import json
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import cifar10_estimator as ce
from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.data.photos import images
from cifar10_estimator.kernels import photos

FILE = "costs.json"


class Probe(ce.Callback):
    """It counts the last two thirds of the steps."""

    def __init__(self) -> None:
        self._decodes, self._pauses, self._ended = 0, {}, 0.0
        self._first: dict[str, float] = {}
        for module, name in ((images, "decode"), (photos, "cut_out_jpeg")):
            setattr(module, name, self._counted(getattr(module, name)))

    def _counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            self._decodes += 1
            return function(*arguments, **keywords)

        return call

    def _clocks(self, run: ce.Run) -> dict[str, float]:
        feeds = (each for each in threading.enumerate() if each.name.startswith("feed"))
        feed = sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in feeds)
        return {"steps": run.step, "feed_secs": feed, "cpu_secs": time.process_time(), "decodes": self._decodes}

    def next_due(self, run: ce.Run) -> None:
        return None

    def before_steps(self, run: ce.Run) -> None:
        if run.step > run.first_step:
            self._pauses[run.step] = time.perf_counter() - self._ended

    def after_steps(self, run: ce.Run, report: ce.StepReport) -> None:
        if not self._first and run.step >= run.total_steps / 3:
            self._first = self._clocks(run)
        if run.step == run.total_steps:
            costs = {name: value - self._first[name] for name, value in self._clocks(run).items()}
            (run.folder / FILE).write_text(json.dumps(costs | {"pauses": self._pauses}))
        self._ended = time.perf_counter()


if __name__ == "__main__":
    config, _ = parse_training(sys.argv[1:], __doc__)
    ce.make_estimator(config).train(ce.make_input_fn(config), max_steps=config.train_steps)
