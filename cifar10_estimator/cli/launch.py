"""main.py launch"""

from cifar10_estimator.cli.arguments import parse
from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.cluster.launcher import Launcher
from cifar10_estimator.cluster.tf_config import Role
from cifar10_estimator.config.choices import VariableStrategy
from cifar10_estimator.config.fields import option
from cifar10_estimator.errors import UserError

_USAGE = """usage: cifar10-estimator launch --workers=2 --ps=1 -- <training flags>

Runs a TF_CONFIG cluster on this machine. With --ps=0 the workers all-reduce."""
_OPTIONS = [
    option("workers", int, 2, "Workers, the chief included.", least=1),
    option("ps", int | None, None, "Parameter servers; 1 if unset, or 0 for --variable-strategy=collective.", least=0),
    option("evaluator", bool, False, "Evaluate in a task of its own."),
    option("max_restarts", int, 3, "Times that one task may die.", least=0),
]


def run(words: list[str]) -> None:
    split = words.index("--") if "--" in words else len(words)
    try:
        options = parse(words[:split], _USAGE, _OPTIONS).options
    except UserError as error:
        raise error if "--" in words else UserError(f"{error} Training flags go after `--`.") from None
    flags = words[split + 1 :]
    config, _ = parse_training(flags, _USAGE)
    servers = int(config.variable_strategy != VariableStrategy.COLLECTIVE) if options["ps"] is None else options["ps"]
    counts = {
        Role.CHIEF: 1,
        Role.WORKER: options["workers"] - 1,
        Role.PS: servers,
        Role.EVALUATOR: int(options["evaluator"]),
    }
    Launcher(counts, flags, config.num_gpus, options["max_restarts"], config.cluster_timeout).run()
