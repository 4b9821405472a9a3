"""Our evaluation beside Keras's `predict`: python benchmarks/compare_inference.py --data-dir=cifar-10-data"""

import argparse

from peer_setup import BATCH
from turns import race, show_speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="cifar-10-data")
    parser.add_argument("--num-layers", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=8)
    flags = parser.parse_args()
    commands = {
        "ours, the predict command": ["ours_predict.py", "--num-gpus=0", f"--eval-batch-size={BATCH}"],
        "ours, the model alone": ["ours_inference.py", "--num-gpus=0", f"--eval-batch-size={BATCH}"],
        "Keras predict": ["peer_keras.py", "--predict"],
        "Keras predict, XLA": ["peer_keras.py", "--predict", "--compile"],
    }
    shared = [f"--data-dir={flags.data_dir}", f"--num-layers={flags.num_layers}"]
    show_speeds(race({name: [*each, *shared] for name, each in commands.items()}, flags.rounds, flags.steps), BATCH)


if __name__ == "__main__":
    main()
