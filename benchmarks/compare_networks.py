"""Today's networks at 224 pixels beside PyTorch at its best: python benchmarks/compare_networks.py [NETWORK ...]

The peers need `pip install torch timm onnx onnxruntime`. Most of a first run's time is PyTorch's compiling.
"""

import argparse
import itertools
import os
import statistics
from typing import Any, NamedTuple

from compare import matmul_peak
from peer_setup import IMAGENET_BATCH
from turns import race, speedup


class Network(NamedTuple):
    on_hub: str
    in_timm: str
    gflop: float  # for one image's forward pass, with convolutions counted as direct ones


NETWORKS = {
    "ResNet-18": Network("timm/resnet18.a1_in1k", "resnet18", 3.63),
    "ResNet-50": Network("timm/resnet50.a1_in1k", "resnet50", 8.17),
    "ConvNeXt-Atto": Network("timm/convnext_atto.d2_in1k", "convnext_atto", 1.09),
    "EfficientNet-B0": Network("timm/efficientnet_b0.ra_in1k", "efficientnet_b0", 0.77),
    "ViT-Tiny": Network("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "vit_tiny_patch16_224", 2.51),
    "DINOv2-Small": Network("facebook/dinov2-small", "vit_small_patch14_dinov2", 12.25),
}
OURS, ONNX, ALONE, SHARE = "ours", "ONNX Runtime", "one thread", "a share"
MANY_CORES = 16
SHARES = MANY_CORES // len(os.sched_getaffinity(0)) or 1  # of a batch, one gives each core what it would get among many


def contenders(network: Network, infers: bool, flags: argparse.Namespace) -> dict[str, list[str]]:
    own = ["--synthetic", f"--model=hf://{network.on_hub}", "--num-gpus=0", "--image-size=224", "--nocalibrate"]
    own += [f"--{each}-batch-size={IMAGENET_BATCH}" for each in ("train", "eval")]
    commands = {OURS: ["ours_inference.py" if infers else "ours.py", *own]}
    peer = ["peer_timm.py", network.in_timm, *["--infer"] * infers]
    for precision, mode in itertools.product(flags.precisions, ("eager", "compiled")):
        options = ["--bfloat16"] * (precision == "bfloat16") + ["--compile"] * (mode == "compiled")
        commands[f"{mode}, {precision}"] = [*peer, *options]
    if infers:
        return commands | {ONNX: [*peer, "--onnx"]}
    alone = [*commands[OURS], "--num-intra-threads=1", "--num-inter-threads=1"]
    return commands | {ALONE: alone, SHARE: [*commands[OURS], f"--train-batch-size={IMAGENET_BATCH // SHARES}"]}


def row(results: dict[str, dict[str, Any]], flop: float, peak: float) -> dict[str, str]:
    ours, timed = results[OURS], (name for name in results if name not in (ALONE, SHARE))
    speeds = {name: IMAGENET_BATCH / statistics.median(results[name]["rounds"]) for name in timed}
    best = results[max(speeds.keys() - {OURS, ONNX}, key=speeds.__getitem__)]
    cells = {name: f"{speed:.1f}" for name, speed in speeds.items()} | {
        "times PyTorch's best": f"**{speedup(ours, best):.2f}**",
        "its memory": f"{ours['peak_memory_mb'] / best['peak_memory_mb']:.2f}",
        "of that speed": f"{speeds[OURS] * flop / peak:.0%}",
    }
    if ALONE in results:
        cells["times one thread"] = f"{speedup(ours, results[ALONE]):.2f}"
    if SHARE in results and SHARES > 1:
        gain = speedup(results[SHARE], ours)
        cells["serial share"] = f"{(SHARES / gain - 1) / (SHARES - 1):.1%}"  # by Amdahl's law
        cells[f"{MANY_CORES} cores, times these"] = f"{gain:.1f}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS), help=", ".join(NETWORKS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"], help="PyTorch's")
    parser.add_argument("--only", choices=["training", "inference"])
    parser.add_argument("--peer-python", help="if PyTorch has an environment of its own")
    flags = parser.parse_args()
    peak = max(map(matmul_peak, flags.precisions))
    print(f"Large matrices multiply at {peak / 1e9:.0f} GFLOP/s.")
    for work in [flags.only] if flags.only else ["training", "inference"]:
        for name in flags.networks:
            commands = contenders(NETWORKS[name], infers := work == "inference", flags)
            results = race(commands, flags.rounds, 2 if infers else 1, flags.peer_python)
            cells = {f"{work}, images/s": name} | row(results, NETWORKS[name].gflop * (1e9 if infers else 3e9), peak)
            if name == flags.networks[0]:
                print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
            print(f"| {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
