"""Trains with a bundle's step in each precision, and times it beside PyTorch's. make_bundle.py packs this script."""

import argparse
import functools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax
import numpy as np
from jax.extend import backend

HERE = Path(__file__).parent
TORCH_DTYPES = {"float32": None, "mixed": "float16", "bfloat16": "bfloat16"}
TakeSteps = Callable[[int], Any]  # returns once the device has finished them


def arrays_of(path: Path) -> dict[str, jax.Array]:
    with np.load(path) as stored:
        return {key: jax.device_put(np.float32(x) if x.dtype == np.float16 else x) for key, x in stored.items()}


def program(path: Path) -> Any:
    return backend.get_backend().compile_and_load(path.read_text(), jax.devices()[:1])


class Training:
    def __init__(self, job: Path, precision: str, data: dict[str, jax.Array]) -> None:
        self._step, self._classes = (program(job / f"{precision}-{name}.mlir") for name in ("step", "classes"))
        self._data, self._fixed = data, [data["train"], *arrays_of(job / "choices.npz").values()]
        self.state, self._number = list(arrays_of(job / f"{precision}-state.npz").values()), jax.device_put(np.int64(0))

    def take_steps(self, count: int) -> float:
        """Returns the last one's loss."""
        for _ in range(count):
            *self.state, self._number, loss = self._step.execute([*self.state, self._number, *self._fixed])
        return float(loss)

    def accuracy(self) -> float:
        (classes,) = self._classes.execute([*self.state, self._data["validation"]])
        return float(np.mean(np.asarray(classes) == np.asarray(self._data["validation_labels"])))


def torch_steps(job: str, precision: str, about: dict[str, Any]) -> TakeSteps:
    """Compiled, autocast and, on a GPU, one CUDA graph. It does no input work and no loss scaling."""
    import torch
    from peer_torch import VitTiny, make_optimizer, resnet, resnet50

    on_gpu, dtype = jax.default_backend() == "gpu", TORCH_DTYPES[precision]
    device = "cuda" if on_gpu else "cpu"
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")  # TF32, as XLA uses
    model = {"resnet20": lambda: resnet(about["num_layers"]), "resnet50": resnet50, "vit": VitTiny}[job]().to(device)
    adamw = functools.partial(torch.optim.AdamW, fused=True, capturable=on_gpu)
    optimizer = make_optimizer(model) if job == "resnet20" else adamw(model.parameters())
    labels = torch.randint(10, [about["batch"]], device=device)
    images = torch.randn(about["batch"], 3, about["side"], about["side"], device=device).to(
        memory_format=torch.channels_last
    )
    loss = torch.compile(lambda x, y: torch.nn.functional.cross_entropy(model(x), y))

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, dtype and getattr(torch, dtype), enabled=bool(dtype), cache_enabled=False):
            value = loss(images, labels)
        value.backward()
        optimizer.step()

    if on_gpu:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # compiling and tuning cannot be captured
            for _ in range(3):
                step()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()

    def take_steps(count: int) -> None:
        for _ in range(count):
            (graph.replay if on_gpu else step)()
        if on_gpu:
            torch.cuda.synchronize()

    return take_steps


def milliseconds_in_turns(contenders: list[TakeSteps], rounds: int, steps: int) -> list[float]:
    """Each one's median for a step. A first round warms up."""
    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(1 + rounds):
        for take_steps, own in zip(contenders, seconds):
            began = time.perf_counter()
            take_steps(steps)
            own.append(time.perf_counter() - began)
    return [1000 * statistics.median(own[1:]) / steps for own in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", choices=TORCH_DTYPES, default=list(TORCH_DTYPES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--timed-steps", type=int, default=100, help="in each round")
    parser.add_argument("--notorch", action="store_true", help="leave PyTorch out")
    flags = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for job in sorted(path.parent for path in HERE.glob("*/about.json")):
        about, data = json.loads((job / "about.json").read_text()), arrays_of(job / "data.npz")
        print(f"\n{job.name} at batch {about['batch']} on {jax.devices()[0].device_kind}:", end=" ")
        print(f"{about['steps']:,} steps on {about['examples']:,} images, validated on {len(data['validation']):,}\n")
        print("| Precision | Last loss | Accuracy | Ours, ms a step | PyTorch, ms a step |\n|---|---|---|---|---|")
        for precision in (each for each in flags.precisions if each in about["precisions"]):
            training = Training(job, precision, data)
            loss = training.take_steps(about["steps"])
            print(f"| {precision} | {loss:.4f} | {training.accuracy():.2%} |", end=" ", flush=True)
            peers = [] if flags.notorch else [torch_steps(job.name, precision, about)]
            times = milliseconds_in_turns([training.take_steps, *peers], flags.rounds, flags.timed_steps)
            print(" | ".join(f"{each:.2f}" for each in times), "|", flush=True)


if __name__ == "__main__":
    main()
