"""What `evaluate` and `predict` run, as a contender. It takes the training flags, and trains one step first."""

import dataclasses
import sys
import tempfile

import numpy as np
from turns import Turns

import cifar10_estimator as ce
from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.jobs.directory import JobDirectory
from cifar10_estimator.tools.trained import TrainedModel


def main() -> None:
    config = parse_training(sys.argv[1:], __doc__, needs_job_dir=False)[0]
    with tempfile.TemporaryDirectory() as job_dir:
        ce.train(dataclasses.replace(config, job_dir=job_dir, train_steps=1, train_epochs=None))
        trained, turns = TrainedModel(JobDirectory(job_dir)), Turns()
        examples = trained.subset("train")
        for _ in trained.predictions(examples.select(np.resize(np.arange(len(examples)), 10**6))):
            turns()


if __name__ == "__main__":
    main()
