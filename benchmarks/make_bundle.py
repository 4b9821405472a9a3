"""Packs one GPU's whole step as StableHLO, with a slice of the data, for a host with JAX and no TensorFlow.

    python -m benchmarks.make_bundle bundle [resnet20] [resnet50] [vit] --data-dir=cifar-10-data [training flags]

It packs the jobs that are named, or all three. Copy the folder to that host, and run it there with `python bundle`.
"""

import dataclasses
import itertools
import json
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import Precision
from cifar10_estimator.data.contract import IMAGE
from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.opening import open_dataset
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.contract import Context
from cifar10_estimator.optim.contract import Tensors
from cifar10_estimator.towers.replica import Layout
from cifar10_estimator.training.plan import Plan, make_plan
from cifar10_estimator.training.state import starting_values, state_layout
from cifar10_estimator.training.step.feed import Source
from cifar10_estimator.training.step.functions import StepFunctions
from cifar10_estimator.training.step.inputs import Inputs

HERE = Path(__file__).parent
LIKE_A_GPU = "--hparams=seed=1,num_gpus=0,xla=true,data_format=channels_first,variable_strategy=replicated"
_FINE_TUNING = "--hparams=train_batch_size=64,train_epochs=3,model=hf://timm/"


class Job(NamedTuple):
    flags: str
    examples: tuple[int, int]  # to train on, and to validate on
    precisions: Sequence[str]


JOBS = {
    "resnet20": Job("--hparams=num_layers=20,recipe=fast", (10_000, 2_000), list(Precision)),
    "resnet50": Job(_FINE_TUNING + "resnet50.a1_in1k", (2_000, 100), [Precision.BFLOAT16]),
    "vit": Job(_FINE_TUNING + "vit_tiny_patch16_224.augreg_in21k_ft_in1k", (2_000, 100), [Precision.BFLOAT16]),
}
SCRIPTS = {"run_bundle.py": "__main__.py"} | {name: name for name in ("peer_torch.py", "peer_setup.py", "turns.py")}


def first_examples(dataset: DataSet, counts: Sequence[int]) -> DataSet:
    rows = [dataset.index.rows_of(name)[:count] for name, count in zip(("train", "validation"), counts)]
    return dataclasses.replace(dataset, index=dataset.index.select(np.concatenate(rows)))


def stablehlo(function: Callable[..., Any], *arguments: Any) -> str:
    """The program takes the arguments' arrays in order."""
    compiled = tf.function(function, jit_compile=True, autograph=False)
    return compiled.experimental_get_compiler_ir(*tf.nest.map_structure(tf.constant, arguments))(stage="stablehlo")


def by_name(layout: Layout, state: list[Tensor]) -> Tensors:
    return {name: part for vector, own in zip(layout.values(), state) for name, part in vector.split(own).items()}


def all_choices(inputs: Inputs) -> dict[str, np.ndarray]:
    """Each entry is [steps, examples, ...]."""
    return inputs.on_device.chunk(range(inputs.plan.length.total_steps))


def whole_step(inputs: Inputs, layout: Layout, choice_names: list[str]) -> Callable[..., Any]:
    """(state, step number, images, every step's choices) → (state, step number, loss), as one GPU trains."""
    plan = inputs.plan
    functions = StepFunctions(inputs, plan.model.objectives[0], layout)

    def step(state: list[Tensor], number: Tensor, images: Tensor, choices: list[Tensor]) -> list[Tensor]:
        merged, zero = {}, tf.constant(0, tf.int64)
        for (first, vector), own in zip(layout.items(), state):
            merged |= {first: own} if vector.is_merged else vector.split(own)
        source = Source(dict(zip(choice_names, choices)), images, zero, zero, zero + plan.seed)
        message, _ = functions.gradients(functions.tower_input(merged, by_name(layout, state), number), source)
        told = plan.rates.step(number)
        updated = functions.applied(merged, functions.prepared(merged, message, told), told)
        new = merged | updated.changes
        after = [new[first] if vector.is_merged else vector.join(new) for first, vector in layout.items()]
        return [*after, number + 1, updated.scalars["loss"]]

    return step


def write_programs(folder: Path, plan: Plan, choices: dict[str, np.ndarray], data: dict[str, np.ndarray]) -> None:
    (layout, _), values, precision = state_layout(plan), starting_values(plan), plan.config.precision
    state = [vector.join_arrays(values) for vector in layout.values()]

    def classes(state: list[Tensor], images: Tensor) -> Tensor:
        weights = inference_weights(plan.model, by_name(layout, state))
        return tf.argmax(plan.model.apply(weights, {IMAGE: images}, Context()).outputs["logits"], 1)

    step = whole_step(Inputs(plan), layout, list(choices))
    # Half the size, and as good a start.
    halved = [each.astype(np.float16) if plan.model.pretrained else each for each in state]
    np.savez_compressed(folder / f"{precision}-state.npz", *halved)
    (folder / f"{precision}-step.mlir").write_text(
        stablehlo(step, state, np.int64(0), data["train"], [*choices.values()])
    )
    (folder / f"{precision}-classes.mlir").write_text(stablehlo(classes, state, data["validation"]))


def pack(folder: Path, job: Job, flags: list[str]) -> None:
    config, _ = parse_training([LIKE_A_GPU, job.flags, *flags], __doc__, needs_job_dir=False)
    dataset = first_examples(open_dataset(config, config.model), job.examples)
    plans = [make_plan(dataclasses.replace(config, precision=str(each)), dataset=dataset) for each in job.precisions]
    inputs = Inputs(plans[0])
    on_device, validation = inputs.on_device, dataset.subsets["validation"]
    if not (on_device and on_device.stays) or plans[0].update.periodic:
        raise SystemExit("A bundle takes an unpruned job of two epochs or more, whose images stay on the GPU.")
    choices = all_choices(inputs)
    data = {"train": on_device.images, "validation": validation.read(np.arange(len(validation)))}

    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / "data.npz", **data, validation_labels=validation.labels)
    np.savez_compressed(folder / "choices.npz", *choices.values())
    for plan in plans:
        write_programs(folder, plan, choices, data)
    about = {"num_layers": config.num_layers, "batch": config.train_batch_size, "steps": plans[0].length.total_steps}
    about |= {"side": dataset.spec.shape[0], "precisions": job.precisions, "examples": len(dataset.subsets["train"])}
    (folder / "about.json").write_text(json.dumps(about))


def main(words: list[str]) -> None:
    if not words or words[0].startswith("-"):
        raise SystemExit(__doc__)
    folder, named = Path(words[0]), list(itertools.takewhile(JOBS.__contains__, words[1:]))
    for name in named or JOBS:
        pack(folder / name, JOBS[name], words[1 + len(named) :])
    for source, name in SCRIPTS.items():
        shutil.copy(HERE / source, folder / name)
    size = sum(path.stat().st_size for path in folder.rglob("*")) / 2**20
    print(f"{folder} holds {size:.1f} MiB. On a host with JAX and PyTorch, run: python {folder}")


if __name__ == "__main__":
    main(sys.argv[1:])
