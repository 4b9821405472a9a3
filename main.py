"""Trains, evaluates and exports image classifiers. See `python main.py --help`."""

from cifar10_estimator.cli import main

if __name__ == "__main__":
    main()
