"""One Keras model, on our towers and under MirroredStrategy: python benchmarks/compare_keras.py --data-dir=RECORDS"""

import argparse
import statistics

from turns import HERE, race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="cifar-10-data")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5)
    flags = parser.parse_args()
    commands = {
        "ours, 4 towers": ["ours.py", "--num-gpus=4", f"--model={HERE / 'peer_keras.py'}:from_pixels"],
        "MirroredStrategy, 4 replicas": ["peer_keras.py", "--towers=4"],
    }
    data = f"--data-dir={flags.data_dir}"
    for name, result in race(
        {name: [*each, data] for name, each in commands.items()}, flags.rounds, flags.steps
    ).items():
        times = [1000 * seconds for seconds in result["rounds"]]
        print(f"{name}: {statistics.median(times):.1f} ms a step ({min(times):.1f}–{max(times):.1f})")


if __name__ == "__main__":
    main()
