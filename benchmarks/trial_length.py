"""How much a network that is trained whole gains from more steps than its trial gets.

    python -m benchmarks.trial_length FOLDER...

Both runs are scored on the same fold of the training images. The test images serve only to find the groups.
"""

import logging
import sys
import tempfile
import time

import cifar10_estimator as ce
from cifar10_estimator.auto import trials, tuning
from cifar10_estimator.auto.budget import Clock
from cifar10_estimator.auto.candidates import ATTO, Candidate
from cifar10_estimator.auto.plans import Plans
from cifar10_estimator.auto.sample import sample_of
from cifar10_estimator.jobs.directory import JobDirectory

SHORT, LONG = 4, 12  # epochs


def measure(folder: str, scratch: str) -> None:
    config = ce.make_config(recipe="auto", data_dir=folder, job_dir=scratch, seed=1)
    plans, candidate, clock = Plans(config, JobDirectory(scratch)), Candidate(ATTO), Clock(time.monotonic(), 0)
    with trials.Loaded(plans, candidate, clock) as loaded:
        probe = plans.grouped(loaded.plan, loaded.embed)
    sample, errors = sample_of(probe), []
    for epochs in (SHORT, LONG):
        settings = tuning.settings_for(probe, (), "", len(sample.in_two().rows_of("train")), epochs)
        marks, _ = trials.trained(plans, plans.of(candidate, settings | {"mirror": False}), sample, clock)
        print(f"{folder}, {epochs} epochs: {marks.summary}")
        errors.append(marks.error)
    print(f"The longer run makes {errors[1] / errors[0]:.2f} times as many mistakes.")


if __name__ == "__main__":
    logging.getLogger("cifar10_estimator").setLevel(logging.ERROR)
    for each in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch_dir:
            measure(each, scratch_dir)
