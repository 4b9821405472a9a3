"""Multi-tower image classifier training with Estimator on today's TensorFlow.

The names in `__all__` are the public API; docs/python-api.md describes them. Each loads on first use,
so that importing the package does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING

from cifar10_estimator import console

__all__ = [
    "Callback",
    "Config",
    "Coupling",
    "Estimator",
    "EstimatorSpec",
    "EvalSpec",
    "FlatWorker",
    "Gan",
    "GradientTransform",
    "Layers",
    "ModeKeys",
    "Network",
    "Optimizer",
    "Run",
    "RunConfig",
    "ServingInputReceiver",
    "Step",
    "StepReport",
    "TrainSpec",
    "UserError",
    "average_gradients",
    "create_network",
    "load_model",
    "make_config",
    "make_estimator",
    "make_input_fn",
    "make_model_fn",
    "make_session_config",
    "per_example_gradient_norms",
    "per_example_gradients",
    "predict",
    "restore_estimator",
    "run_towers",
    "tower_devices",
    "train",
    "train_and_evaluate",
]

if TYPE_CHECKING:
    from cifar10_estimator.api import (
        create_network,
        load_model,
        make_estimator,
        make_input_fn,
        make_model_fn,
        make_session_config,
        predict,
        tower_devices,
        train,
    )
    from cifar10_estimator.cluster.flat import FlatWorker
    from cifar10_estimator.compat import (
        Estimator,
        EstimatorSpec,
        EvalSpec,
        ModeKeys,
        RunConfig,
        ServingInputReceiver,
        TrainSpec,
        train_and_evaluate,
    )
    from cifar10_estimator.compat.estimator_api import restore_estimator
    from cifar10_estimator.config.building import make_config
    from cifar10_estimator.config.schema import Config
    from cifar10_estimator.errors import UserError
    from cifar10_estimator.models.layers import Layers
    from cifar10_estimator.models.network import Gan, Network
    from cifar10_estimator.optim.contract import Coupling, GradientTransform, Step
    from cifar10_estimator.optim.optimizers import Optimizer
    from cifar10_estimator.per_example.methods import per_example_gradient_norms, per_example_gradients
    from cifar10_estimator.towers.averaging import average_gradients, run_towers
    from cifar10_estimator.training.contract import Callback, Run, StepReport
else:
    # Where each name is, with the modules that need no TensorFlow first.
    _MODULES = (
        "errors",
        "config.building",
        "training.contract",
        "compat",
        "compat.estimator_api",
        "models.network",
        "optim.optimizers",
        "towers.averaging",
        "per_example.methods",
        "api",
        "cluster.flat",
    )

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


console.show_log()
