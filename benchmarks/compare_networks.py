"""Today's networks at 224 pixels beside PyTorch at its best: python benchmarks/compare_networks.py [NETWORK ...]

The peers need `pip install torch timm onnx onnxruntime`. Most of a first run's time is PyTorch's compiling.
"""

import argparse
import itertools
import os
import statistics
import sys
from collections import defaultdict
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
OURS, OURS_FLOAT32, ONNX = "ours", "ours in float32", "ONNX Runtime"
WORKS = "inference", "training", "threads"
MANY_CORES = 16
SHARES = MANY_CORES // len(os.sched_getaffinity(0)) or 1  # of a batch, one gives each core what it would get among many


Row = dict[str, str]


def own_command(network: Network, infers: bool = False) -> list[str]:
    own = ["--synthetic", f"--model=hf://{network.on_hub}", "--num-gpus=0", "--image-size=224", "--nocalibrate"]
    own += [f"--{each}-batch-size={IMAGENET_BATCH}" for each in ("train", "eval")]
    return ["ours_inference.py" if infers else "ours.py", *own]


def speed_row(results: dict[str, dict[str, Any]], own: str, peers: list[str], flop: float, peak: float) -> Row:
    speeds = {name: IMAGENET_BATCH / statistics.median(result["rounds"]) for name, result in results.items()}
    ours, best = results[own], results[max(peers, key=speeds.__getitem__)]
    return {name: f"{speeds[name]:.1f}" for name in (own, *peers, ONNX) if name in speeds} | {
        "times PyTorch's best": f"**{speedup(ours, best):.2f}**",
        "its memory": f"{ours['peak_memory_mb'] / best['peak_memory_mb']:.2f}",
        "of that speed": f"{speeds[own] * flop / peak:.0%}",
    }


def speed_rows(network: Network, work: str, peaks: dict[str, float], flags: argparse.Namespace) -> dict[str, Row]:
    """By table. One sets each side's faster precision against the other's, and one float32 against float32."""
    infers = work == "inference"
    own, peer = own_command(network, infers), ["peer_timm.py", network.in_timm, *["--infer"] * infers]
    commands = {OURS_FLOAT32: [*own, "--precision=float32"]} | ({OURS: own} if "bfloat16" in peaks else {})
    peers = {
        f"{mode}, {precision}": [*peer, *["--bfloat16"] * (precision == "bfloat16"), *options]
        for precision, (mode, options) in itertools.product(peaks, [("eager", []), ("compiled", ["--compile"])])
    }
    commands |= peers | ({ONNX: [*peer, "--onnx"]} if infers else {})
    results = race(commands, flags.rounds, 2 if infers else 1, flags.peer_python)
    flop, in_float32 = network.gflop * (1e9 if infers else 3e9), [name for name in peers if name.endswith("float32")]
    rows = {f"{work} in float32, images/s": speed_row(results, OURS_FLOAT32, in_float32, flop, peaks["float32"])}
    if OURS in results:
        rows[f"{work}, images/s"] = speed_row(results, OURS, list(peers), flop, max(peaks.values()))
    return rows


def thread_row(network: Network, rounds: int) -> Row:
    own = own_command(network)
    alone = [*own, "--num-intra-threads=1", "--num-inter-threads=1"]
    share = [*own, f"--train-batch-size={IMAGENET_BATCH // SHARES}"]
    results = race({OURS: own, "alone": alone, "share": share}, rounds, 1)
    row = {"times one thread": f"{speedup(results[OURS], results['alone']):.2f}"}
    if SHARES > 1:
        gain = speedup(results["share"], results[OURS])
        row["serial share"] = f"{(SHARES / gain - 1) / (SHARES - 1):.1%}"  # by Amdahl's law
        row[f"{MANY_CORES} cores, times these"] = f"{gain:.1f}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS), help=", ".join(NETWORKS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--float32", action="store_true", help="for a processor that has no bfloat16")
    parser.add_argument("--only", choices=WORKS)
    parser.add_argument("--peer-python", help="if PyTorch has an environment of its own")
    flags = parser.parse_args()
    peaks = {precision: matmul_peak(precision) for precision in ["float32", *["bfloat16"] * (not flags.float32)]}
    for precision, peak in peaks.items():
        print(f"Large {precision} matrices multiply at {peak / 1e9:.0f} GFLOP/s.")
    for work in [flags.only] if flags.only else WORKS:
        tables: dict[str, dict[str, Row]] = defaultdict(dict)
        for name in flags.networks:
            if work == "threads":
                rows = {work: thread_row(NETWORKS[name], flags.rounds)}
            else:
                rows = speed_rows(NETWORKS[name], work, peaks, flags)
            print(name, rows, file=sys.stderr)
            for title, row in rows.items():
                tables[title][name] = row
        for title, table in tables.items():
            columns = [title, *table[flags.networks[0]]]
            print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
            for name, row in table.items():
                print(f"| {name} | {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
