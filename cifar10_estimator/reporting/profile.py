"""--profile-steps: a trace for TensorBoard's profile tab, and the time by op."""

from collections import Counter
from pathlib import Path

from cifar10_estimator import console
from cifar10_estimator.compat import quietly, read_trace, tf

_OPS_SHOWN = 12


class Profile:
    def __init__(self, steps: tuple[int, int] | None, folder: Path) -> None:
        self._steps, self._folder, self._traced, self._running = steps, folder, 0, False

    def before_step(self, step: int) -> None:
        if self._steps and not self._traced and self._steps[0] <= step <= self._steps[1]:
            tf.profiler.experimental.start(str(self._folder))
            self._running = True
        self._traced += self._running

    def after_step(self, step: int) -> None:
        if self._steps and step >= self._steps[1]:
            self.stop()

    def stop(self) -> None:
        if not self._running:
            return
        self._running = False
        with quietly():
            tf.profiler.experimental.stop()
        trace = max(self._folder.glob("plugins/profile/*/*.xplane.pb"), key=lambda path: path.stat().st_mtime)
        milliseconds = Counter[str]()
        for plane in read_trace(trace.read_bytes()).planes:
            for event in (event for line in plane.lines for event in line.events):
                node, _, op = plane.event_metadata[event.metadata_id].name.rpartition(":")
                if node and not node.endswith(":") and op.isidentifier():
                    milliseconds[op] += event.duration_ps / 1e9 / self._traced
        console.say(f"Traced {self._traced} steps to {trace}. Milliseconds a step, summed over threads:")
        for op, time in milliseconds.most_common(_OPS_SHOWN):
            console.say(f"  {time:9.2f}  {op}")
