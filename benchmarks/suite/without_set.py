"""`auto`, with priors that know nothing of one set: python -m benchmarks.suite.without_set SET [flags]"""

import sys

from cifar10_estimator import cli
from cifar10_estimator.auto import priors

if __name__ == "__main__":
    left_out = sys.argv.pop(1)
    others = {name: errors for name, errors in priors.read().items() if name != left_out}
    priors.read = lambda: others
    cli.main()
