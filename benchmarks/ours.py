"""Our training step as a contender. It takes the training flags."""

import sys

from turns import Turns

from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.tools.benchmark import take_steps

if __name__ == "__main__":
    config, _ = parse_training(sys.argv[1:], __doc__, gan="--model=dcgan" in sys.argv, needs_job_dir=False)
    take_steps(config, 10**6, Turns())
