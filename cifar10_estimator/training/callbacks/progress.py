"""The progress line, and the figures behind it."""

import datetime
import logging
import sys

from cifar10_estimator.console import ProgressBar
from cifar10_estimator.files import write_json
from cifar10_estimator.reporting.meters import Meters
from cifar10_estimator.training.contract import Callback, Run, StepReport

logger = logging.getLogger(__name__)

TOTALS_FILE = "training.json"


class Progress(Callback):
    """It keeps the meters up to date, so it goes before the callbacks that read them."""

    def __init__(self, meters: Meters) -> None:
        self._meters = meters
        self._bar: ProgressBar | None = None

    def next_due(self, run: Run) -> None:
        return None

    def _line(self, run: Run, report: StepReport) -> str:
        """Its speed leaves out the time for saving and validating, which the bar's own would count."""
        meters = self._meters
        line = f"step {run.step:,}/{run.total_steps:,}  loss {report.scalars['loss']:.4f}"
        if meters.is_past_first_step or run.step >= run.total_steps:
            left = datetime.timedelta(seconds=round(max(0, run.total_steps - run.step) * meters.secs_per_batch))
            line += f"  {meters.examples_per_sec:,.0f} examples/s  {meters.secs_per_batch:.3f} s/batch  {left} left"
        if meters.skipped_steps:
            line += f"  {meters.skipped_steps:,} skipped"
        return line

    def after_steps(self, run: Run, report: StepReport) -> None:
        self._meters.add(report.steps, report.seconds, report.history)
        line = self._line(run, report)
        if run.step >= run.total_steps:
            self.on_end(run)
            logger.info(line)
        elif self._bar is None:
            shape = "{desc}  {bar}" if sys.stderr.isatty() else "{desc}"
            self._bar = ProgressBar(line, run.total_steps, initial=run.step, delay=0, bar_format=shape)
        else:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update(report.steps)

    def on_end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.close()


class Totals(Callback):
    """Leaves what result.json says of the training itself, which an evaluator task cannot know."""

    def __init__(self, meters: Meters) -> None:
        self._meters = meters

    def flush(self, run: Run) -> None:
        write_json(run.folder / TOTALS_FILE, self._meters.totals())
