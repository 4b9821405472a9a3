"""Writes CIFAR-10 as train, validation and eval.tfrecords: `main.py convert` under its old name."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from cifar10_estimator.cli import main

    main(["convert", *sys.argv[1:]])
