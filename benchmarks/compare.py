"""Us beside the peers: python benchmarks/compare.py --data-dir=cifar-10-data --num-layers=20"""

import argparse
import importlib.util
import os
import statistics
import time

from peer_setup import BATCH, blocks
from turns import race


def training_flops(num_layers: int) -> float:
    """For one image: three times the forward convolutions, counted as direct ones."""
    multiplies = 32 * 32 * 9 * 3 * 16
    for channels, stride in blocks(num_layers):
        multiplies += (512 // channels) ** 2 * 9 * channels * (channels // stride + channels)
    return 6 * multiplies


def matmul_peak() -> float:
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    import tensorflow as tf

    matrix, seconds = tf.random.normal([2048, 2048]), []
    for _ in range(20):
        began = time.perf_counter()
        (matrix @ matrix).numpy()
        seconds.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="cifar-10-data")
    parser.add_argument("--num-layers", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3)
    flags = parser.parse_args()
    commands = {
        "ours, 1 tower": ["ours.py", "--num-gpus=0"],
        "ours, 4 towers": ["ours.py", "--num-gpus=4"],
        "ours, 1 tower, --nocpu-kernels": ["ours.py", "--num-gpus=0", "--nocpu-kernels"],
        "Keras fit": ["peer_keras.py"],
        "Keras fit, XLA": ["peer_keras.py", "--compile"],
        "Keras MirroredStrategy, 4": ["peer_keras.py", "--towers=4"],
        "classic Estimator, 1 tower": ["peer_classic.py"],
        "classic Estimator, 4 towers": ["peer_classic.py", "--towers=4"],
    }
    if importlib.util.find_spec("torch"):
        commands |= {"PyTorch eager": ["peer_torch.py"], "PyTorch compiled": ["peer_torch.py", "--compile"]}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # this compares CPU steps; gpu-check times GPUs
    shared = [f"--data-dir={flags.data_dir}", f"--num-layers={flags.num_layers}"]
    results = race({name: [*command, *shared] for name, command in commands.items()}, flags.rounds, flags.steps)
    peak = matmul_peak()
    print(f"ResNet-{flags.num_layers}, batch {BATCH}; matrix-multiply peak {peak / 1e9:.0f} GFLOP/s\n")
    print("| | images/s (range) | share of peak | first step, s | peak MiB |\n|---|---|---|---|---|")
    for name, result in results.items():
        speeds = [BATCH / seconds for seconds in result["rounds"]]
        median = statistics.median(speeds)
        print(
            f"| {name} | {median:.0f} ({min(speeds):.0f}–{max(speeds):.0f}) | "
            f"{median * training_flops(flags.num_layers) / peak:.0%} | {result['first_step_s']:.1f} | "
            f"{result['peak_memory_mb']:.0f} |"
        )


if __name__ == "__main__":
    main()
