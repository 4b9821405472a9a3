"""Each built-in model with our CPU kernels and without: python -m benchmarks.kernel_gains [MODEL ...]"""

import argparse

from benchmarks.turns import race, speedup
from cifar10_estimator.config.models import MODELS


def gain(script: str, flags: list[str], rounds: int, steps: int) -> float:
    results = race({"with": [script, *flags], "without": [script, *flags, "--nocpu-kernels"]}, rounds, steps)
    return speedup(results["with"], results["without"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batch", type=int, help="128 if unset, and 16 at 224 pixels")
    parser.add_argument("--inference", action="store_true")
    flags = parser.parse_args()
    for name in flags.models:
        record = MODELS[name]
        if record.is_gan and flags.inference:
            continue
        is_large = record.image_shape[0] > 64
        batch = flags.batch or (16 if is_large else 128)
        own = ["--synthetic", f"--model={name}", "--num-gpus=0", *["--num-layers=20"] * record.has_depth]
        own += [f"--train-batch-size={batch}", f"--eval-batch-size={batch}", "--learning-rate=1e-4"]
        script = "ours_inference.py" if flags.inference else "ours.py"
        print(f"{name}: {gain(script, own, flags.rounds, 1 if is_large else 3):.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
