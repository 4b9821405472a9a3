"""The commands. Each imports TensorFlow only once its flags are valid."""

import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence

from cifar10_estimator.errors import Interrupted, UserError, did_you_mean, explained
from cifar10_estimator.training.signals import stop

logger = logging.getLogger(__name__)

COMMANDS = {
    "train": "train, evaluate and export a classifier (the default)",
    "evaluate": "measure a checkpoint, class by class, and picture its mistakes",
    "predict": "classify records or images into a CSV file",
    "export": "write a SavedModel, or a LiteRT, ONNX or Keras model; compare pruned with dense",
    "convert": "turn a data set into records",
    "benchmark": "time the training step",
    "gan": "train a generator and a discriminator",
    "gradients": "per-example gradients: score or benchmark",
    "launch": "start a cluster on this machine",
    "ray": "train through parameter-server actors on Ray",
    "run": "run a TensorFlow 1 script as it is",
    "gpu-check": "check that N GPUs match one, and time them",
}


def _dispatch(words: list[str]) -> None:
    command = words.pop(0).replace("_", "-") if words and not words[0].startswith("-") else "train"
    if command not in COMMANDS:
        raise UserError(f"There is no command {command!r}; {did_you_mean(command, COMMANDS, 'see --help')}")
    importlib.import_module(f"{__name__}.{command.replace('-', '_')}").run(words)


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None:  # the process is ours
        stop.may_end_process = True
        gc.set_threshold(100_000)  # at the usual 700, collecting takes a tenth of the time until the first step
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        logger.error(error)
        sys.exit(1)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        logger.error(explained(error))
        sys.exit(1)
    except MemoryError:
        logger.error("Out of memory; lower the batch size or --cache-mb.")
        sys.exit(1)
    except (Interrupted, KeyboardInterrupt) as interrupt:
        logger.info(str(interrupt) or "Interrupted.")
        sys.exit(getattr(interrupt, "exit_code", 128 + signal.SIGINT))
