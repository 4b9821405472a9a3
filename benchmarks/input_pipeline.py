"""The augmented input alone: python -m benchmarks.input_pipeline cifar-10-data"""

import statistics
import sys
import time

from benchmarks.peer_setup import BATCH, per_example_input
from cifar10_estimator import make_config, make_input_fn

ROUNDS, BATCHES = 7, 100


def main(data_dir: str) -> None:
    pipelines = {
        "ours, in memory": iter(make_input_fn(make_config(data_dir=data_dir, num_gpus=0))()),
        "ours, streamed": iter(make_input_fn(make_config(data_dir=data_dir, num_gpus=0, cache_mb=0))()),
        "classic, per example": iter(per_example_input(data_dir, cache=False)),
    }
    speeds: dict[str, list[float]] = {name: [] for name in pipelines}
    for _ in range(1 + ROUNDS):
        for name, batches in pipelines.items():
            time.sleep(0.2)  # the last pipeline is still prefetching
            began = time.perf_counter()
            for _ in range(BATCHES):
                next(batches)
            speeds[name].append(BATCH * BATCHES / (time.perf_counter() - began))
    for name, each in speeds.items():
        print(f"{name}: {statistics.median(each[1:]):,.0f} images/s")


if __name__ == "__main__":
    main(sys.argv[1])
