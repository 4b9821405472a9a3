"""Multi-tower image classifier training with Estimator on today's TensorFlow.

__init__.pyi lists the public API, and docs/python-api.md describes it. Each name loads on first use, so that
importing the package does not import TensorFlow.
"""

import lazy_loader

from cifar10_estimator import console

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

console.show_log()
