"""Us beside the peers: python benchmarks/compare.py --data-dir=cifar-10-data --num-layers=20"""

import argparse
import importlib.util
import os
import statistics
import time

from peer_setup import BATCH, blocks
from turns import race, show_speeds


def training_flops(num_layers: int) -> float:
    """For one image: three times the forward convolutions, counted as direct ones."""
    multiplies = 32 * 32 * 9 * 3 * 16
    for channels, stride in blocks(num_layers):
        multiplies += (512 // channels) ** 2 * 9 * channels * (channels // stride + channels)
    return 6 * multiplies


def matmul_peak(precision: str = "float32") -> float:
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    import tensorflow as tf

    matrix, seconds = tf.random.normal([2048, 2048], dtype=precision), []
    for _ in range(20):
        began = time.perf_counter()
        (matrix @ matrix).numpy()
        seconds.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="cifar-10-data")
    parser.add_argument("--num-layers", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="keep everyone off AVX-512")
    flags = parser.parse_args()
    if flags.avx2:
        os.environ |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
        os.environ["XLA_FLAGS"] = "--xla_cpu_max_isa=AVX2"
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
    show_speeds(results, BATCH)
    peak, seconds = matmul_peak(), statistics.median(results["ours, 1 tower"]["rounds"])
    share = BATCH * training_flops(flags.num_layers) / seconds / peak
    print(f"\nLarge matrices multiply at {peak / 1e9:.0f} GFLOP/s. One tower of ours runs at {share:.0%} of that.")


if __name__ == "__main__":
    main()
