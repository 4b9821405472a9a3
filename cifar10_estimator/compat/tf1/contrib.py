"""The parts of tf.contrib that the original example and its edited copies use."""

import importlib
import re
import types
from typing import Any

from cifar10_estimator.compat.tf1 import device_setter, learn
from cifar10_estimator.compat.tf1.hparams import HParams

NOT_PROVIDED = re.compile(r"(tf\.contrib[\w.]+) (is not provided.*)")
_PROVIDED = "layers, slim, framework, and parts of training and learn"


class NotProvided(AttributeError):
    pass


class NotProvidedModule(ImportError):
    """The same in an import statement, where scripts that can do without a name catch ImportError."""


class Namespace(types.ModuleType):
    """It has the names of its `modules`, and its own."""

    def __init__(self, *modules: Any, **own: Any) -> None:
        super().__init__("tf.contrib")
        for module in modules:
            public = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
            vars(self).update({name: getattr(module, name) for name in public})
        vars(self).update(own)

    def named(self, name: str) -> "Namespace":
        """Names this and those beneath it, for messages."""
        self.__name__ = name
        for own, value in vars(self).items():
            if isinstance(value, Namespace) and value.__name__ == "tf.contrib":
                value.named(f"{name}.{own}")
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NotProvided(f"{self.__name__}.{name} is not provided; of tf.contrib there are only {_PROVIDED}.")


def _slim(name: str) -> Any:
    return importlib.import_module(f"tf_slim.{name}".rstrip("."))


def _with_source(name: str, public: list[Any], **source: Any) -> Namespace:
    """Scripts also import from where the code was, such as tensorflow.contrib.layers.python.layers."""
    return Namespace(*public, python=Namespace(**{name: Namespace(*public, **source)}))


def make_contrib() -> Namespace:
    networks = "alexnet", "inception", "inception_v1", "inception_v2", "inception_v3", "overfeat", "resnet_utils"
    nets = Namespace(**{name: _slim(f"nets.{name}") for name in (*networks, "resnet_v1", "resnet_v2", "vgg")})
    layers = {name: _slim(f"layers.{name}") for name in ("initializers", "layers", "regularizers", "utils")}
    scopes = {name: _slim(f"ops.{name}") for name in ("arg_scope", "variables", "framework_ops")}
    balancing = {name: getattr(device_setter, name) for name in ("GreedyLoadBalancingStrategy", "byte_size_load_fn")}
    training = Namespace(HParams=HParams, **balancing)
    run_config = Namespace(RunConfig=learn.RunConfig)
    experiments = Namespace(run_config, Experiment=learn.Experiment, learn_runner=Namespace(run=learn.run))
    return Namespace(
        layers=_with_source("layers", [_slim("layers")], **layers),
        slim=_with_source("slim", [_slim(""), Namespace(nets=nets)]),
        framework=_with_source("ops", list(scopes.values()), variables=scopes["variables"]),
        training=_with_source(
            "training", [training], hparam=Namespace(HParams=HParams), device_setter=Namespace(**balancing)
        ),
        learn=_with_source(
            "learn",
            [experiments],
            run_config=run_config,
            experiment=Namespace(Experiment=learn.Experiment),
            estimators=Namespace(run_config=run_config),
        ),
    ).named("tf.contrib")
