"""Draws validation accuracy against wall time: python benchmarks/time_to_accuracy.py OUT.png NAME=JOB ..."""

import sys
from pathlib import Path

from matplotlib import pyplot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def main(output: str, *jobs: str) -> None:
    figure, axes = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    for name, _, job in (entry.rpartition("=") for entry in jobs):
        began = Path(job, "config.json").stat().st_mtime
        points = EventAccumulator(f"{job}/eval_validation").Reload().Scalars("accuracy")
        axes.plot([(p.wall_time - began) / 60 for p in points], [100 * p.value for p in points], "o-", label=name)
    axes.axhline(90, color="grey", linewidth=0.8, linestyle="--")
    axes.set(xlabel="minutes", ylabel="validation accuracy, %", xlim=0)
    axes.legend(loc="lower right")
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
