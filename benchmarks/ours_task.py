"""`main.py` as a contender. A callback would not do for this: in a cluster, those run on the chief alone."""

from unittest import mock

from benchmarks.turns import Turns
from cifar10_estimator.cli import main
from cifar10_estimator.training.callbacks.progress import Progress

if __name__ == "__main__":
    turns = Turns()
    with mock.patch.object(Progress, "after_steps", lambda *_: turns()):
        main()
