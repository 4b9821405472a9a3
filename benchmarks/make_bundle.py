"""Packs one GPU's whole step as StableHLO, with a slice of the data, for a host with JAX and no TensorFlow.

    python -m benchmarks.make_bundle bundle --data-dir=cifar-10-data [training flags]

Copy the folder to that host, and run it there with `python bundle`.
"""

import dataclasses
import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.cli.training_flags import parse_training
from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import Precision
from cifar10_estimator.data.batching.on_device import GATHERS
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

HERE = Path(__file__).parent
DEFAULTS = (
    "--hparams=num_layers=20,recipe=fast,seed=1,num_gpus=0,"
    "xla=true,data_format=channels_first,variable_strategy=replicated"
)
EXAMPLES = {"train": 10_000, "validation": 2_000}
SCRIPTS = {"run_bundle.py": "__main__.py"} | {name: name for name in ("peer_torch.py", "peer_setup.py", "turns.py")}


def first_examples(dataset: DataSet) -> DataSet:
    whole = dataset.subsets
    subsets = {name: whole[name].select(np.arange(min(count, len(whole[name])))) for name, count in EXAMPLES.items()}
    return dataclasses.replace(dataset, subsets=subsets)


def stablehlo(function: Callable[..., Any], *arguments: Any) -> str:
    """The program takes the arguments' arrays in order."""
    compiled = tf.function(function, jit_compile=True, autograph=False)
    return compiled.experimental_get_compiler_ir(*tf.nest.map_structure(tf.constant, arguments))(stage="stablehlo")


def by_name(layout: Layout, state: list[Tensor]) -> Tensors:
    return {name: part for vector, own in zip(layout.values(), state) for name, part in vector.split(own).items()}


def all_choices(plan: Plan) -> dict[str, np.ndarray]:
    """Each entry is [steps, examples, ...]."""
    each_step = [plan.batches.choices(step) for step in range(plan.total_steps)]
    return {name: np.stack([chosen[name] for chosen in each_step]) for name in each_step[0]}


def whole_step(plan: Plan, layout: Layout, choice_names: list[str]) -> Callable[..., Any]:
    """(state, step number, images, every step's choices) → (state, step number, loss), as one GPU trains."""
    functions = StepFunctions(plan, plan.model.objectives[0], layout)

    def step(state: list[Tensor], number: Tensor, images: Tensor, choices: list[Tensor]) -> list[Tensor]:
        merged, zero = {}, tf.constant(0, tf.int64)
        for (first, vector), own in zip(layout.items(), state):
            merged |= {first: own} if vector.is_merged else vector.split(own)
        source = Source(dict(zip(choice_names, choices)), images, zero, zero)
        message, _ = functions.gradients(functions.tower_input(merged, by_name(layout, state), number), source)
        updated = functions.applied(merged, functions.prepared(merged, message, number), number)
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

    step = whole_step(plan, layout, list(choices))
    np.savez_compressed(folder / f"{precision}-state.npz", *state)
    (folder / f"{precision}-step.mlir").write_text(
        stablehlo(step, state, np.int64(0), data["train"], [*choices.values()])
    )
    (folder / f"{precision}-classes.mlir").write_text(stablehlo(classes, state, data["validation"]))


def main(words: list[str]) -> None:
    if not words or words[0].startswith("-"):
        raise SystemExit(__doc__)
    folder, (config, _) = Path(words[0]), parse_training([DEFAULTS, *words[1:]], __doc__, needs_job_dir=False)
    dataset = first_examples(open_dataset(config, config.model))
    plans = [make_plan(dataclasses.replace(config, precision=str(each)), dataset=dataset) for each in Precision]
    batches, steps, validation = plans[0].batches, plans[0].total_steps, dataset.subsets["validation"]
    if config.model != "resnet" or batches.augmentation not in GATHERS or plans[0].update.periodic:
        raise SystemExit("A bundle takes --model=resnet, unpruned, with an augmentation that runs on the GPU.")
    choices = all_choices(plans[0])
    data = {"train": batches.all_images(), "validation": validation.read(np.arange(len(validation)))}

    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / "data.npz", **data, validation_labels=validation.labels)
    np.savez_compressed(folder / "choices.npz", *choices.values())
    for plan in plans:
        write_programs(folder, plan, choices, data)
    about = {"num_layers": config.num_layers, "batch": config.train_batch_size, "steps": steps}
    (folder / "about.json").write_text(json.dumps(about))
    for source, name in SCRIPTS.items():
        shutil.copy(HERE / source, folder / name)
    size = sum(path.stat().st_size for path in folder.iterdir()) / 2**20
    print(f"{folder} holds {size:.1f} MiB. On a host with JAX and PyTorch, run: python {folder}")


if __name__ == "__main__":
    main(sys.argv[1:])
