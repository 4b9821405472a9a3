"""ResNet-18 at 224 pixels beside PyTorch, both on random images: python benchmarks/compare_resnet18.py"""

import argparse

from peer_setup import IMAGENET_BATCH
from turns import race, show_speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    torch = ["peer_torch.py", "--data-dir=", "--resnet18"]
    commands = {
        "ours": ["ours.py", "--synthetic", "--model=resnet18", "--num-gpus=0", f"--train-batch-size={IMAGENET_BATCH}"],
        "PyTorch eager": torch,
        "PyTorch compiled": [*torch, "--compile"],
    }
    show_speeds(race(commands, flags.rounds, 1), IMAGENET_BATCH)


if __name__ == "__main__":
    main()
