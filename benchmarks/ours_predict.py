"""The whole `predict` command, from records to CSV rows, as a contender. It takes the training flags."""

import dataclasses
import sys
import tempfile
from collections.abc import Iterator
from unittest import mock

import numpy as np
from turns import Turns

import cifar10_estimator as ce
from cifar10_estimator.cli import predict
from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.trained.model import TrainedModel


def main() -> None:
    config = parse_training(sys.argv[1:], __doc__, needs_job_dir=False)[0]
    predictions = TrainedModel.predictions

    def in_turns(trained: TrainedModel, examples: Examples, dtype: object) -> Iterator[dict[str, np.ndarray]]:
        turns = Turns()
        for batch in predictions(trained, examples, dtype):
            yield batch
            turns()

    with tempfile.TemporaryDirectory() as job, mock.patch.object(TrainedModel, "predictions", in_turns):
        ce.train(dataclasses.replace(config, job_dir=job, train_steps=1, train_epochs=None))
        predict.run([f"--job-dir={job}", f"--input={config.data_dir}/train.tfrecords", f"--output={job}/classes.csv"])


if __name__ == "__main__":
    main()
