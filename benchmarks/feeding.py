"""What real jobs cost the host and the GPUs' memory: python -m benchmarks.feeding [--data-dir=cifar-10-data]

It runs each job through the command line on stand-in GPUs, and prints a row as it goes. It takes about ten minutes.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.photos import write_photos
from tests.gpu import programs, standin

Row = tuple[str, str]
REGULARISERS = "--random-erasing=0.25", "--cutmix=1", "--mixup=0.2", "--auto-augment=randaugment"


class Jobs:
    def __init__(self, scratch: Path, data_dir: str) -> None:
        self.scratch, self.cifar = scratch, [f"--data-dir={data_dir}", "--num-layers=8"]
        self.job, self.dump = scratch / "job", scratch / "dump"

    def run(self, *flags: str, program: tuple[str, ...] = ("main.py",), resumes: bool = False) -> dict[str, Any]:
        for folder in [self.dump] if resumes else [self.dump, self.job]:
            shutil.rmtree(folder, ignore_errors=True)
        environment = standin.environment(CUDA_VISIBLE_DEVICES="0,1,2,3")
        environment["XLA_FLAGS"] += f" --xla_dump_to={self.dump}"  # which also makes the compile cache a new one
        own = [f"--job-dir={self.job}", "--callbacks=benchmarks.host_costs:Probe", "--require-gpus"]
        done = subprocess.run([sys.executable, *program, *own, *flags], env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return json.loads((self.job / "costs.json").read_text())

    def photos(self) -> Iterator[Row]:
        (folder := self.scratch / "photos").mkdir()
        write_photos(folder, quality=90)
        flags = [
            f"--data-dir={folder}",
            "--num-layers=8",
            "--preprocessing=photo",
            "--train-batch-size=256",
            "--num-gpus=4",
        ]
        places = {"on the GPUs": ["--train-steps=900"], "in memory": ["--train-steps=45", "--gpu-memory-fraction=0.13"]}
        for place, more in places.items():
            for mixup in ([], ["--mixup=0.2"]):
                costs = self.run(*flags, *more, *mixup)
                feed, every = (1e6 * costs[name] / costs["steps"] / 256 for name in ("feed_secs", "cpu_secs"))
                said = f"{feed:.1f} µs an image on the feed's threads, {every:.0f} on all; {costs['decodes']} decoded"
                yield f"Photos at 224 {place} {' '.join(mixup)}", said

    def regularisers(self) -> Iterator[Row]:
        for flag in REGULARISERS:
            costs = self.run(*self.cifar, flag, "--train-steps=3000")
            yield f"CIFAR {flag}", f"{1e6 * costs['feed_secs'] / costs['steps'] / 128:.2f} µs an image"

    def bytes(self) -> Iterator[Row]:
        resnet = ["--synthetic", "--model=resnet18", "--train-batch-size=128"]
        for name, flags in {"ResNet-18": resnet, "sprint_wide": [self.cifar[0], "--recipe=sprint_wide"]}.items():
            self.run(*flags, "--train-steps=2")
            (tower,) = programs.compiled(self.dump, "run_tower")
            yield f"{name}'s tower", f"{tower.megabytes:,.0f} MB, {tower.kernels_with('scatter')} scatters"
        yield "Muon's update", f"{len(programs.compiled(self.dump, 'update')[0].kernels)} kernels"

    def steps(self) -> Iterator[Row]:
        ways = {
            "plain": ("main.py",),
            "all-reduce worker": ("main.py", "launch", "--workers=2", "--ps=0", "--"),
            "--sync-batch-norm": ("main.py", "--sync-batch-norm"),
            "make_estimator": ("-m", "benchmarks.host_costs"),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for name in [*ways] * 3:
            costs = self.run(*self.cifar, "--num-gpus=2", "--train-steps=1500", program=ways[name])
            times[name].append(1e3 * costs["cpu_secs"] / costs["steps"])
        for name, own in times.items():
            ratio = statistics.median(each / plain for each, plain in zip(own, times["plain"]))
            yield f"A step of ResNet-8 on two GPUs, {name}", f"{statistics.median(own):.2f} CPU-ms, {ratio:.1f} times"

    def validation(self) -> Iterator[Row]:
        costs = self.run(self.cifar[0], "--recipe=sprint_wide", "--num-gpus=4", "--eval-every-epochs=1")
        first, *later = (secs for step, secs in costs["pauses"].items() if int(step) % 80 == 0)
        spread = f"{statistics.median(later):.3f} s ({min(later):.3f} to {max(later):.3f})"
        yield "GPUs idle at a validation of sprint_wide", f"{spread}; {first:.1f} s at the first, which compiles"

    def compiling(self) -> Iterator[Row]:
        flags = [self.cifar[0], "--model=cifarnet", "--num-gpus=4", "--lr-schedule=cosine", "--eval-every-steps=5"]
        runs = {
            "A new job": (["--train-steps=10"], False),
            "The same with another seed and rate": (["--train-steps=10", "--learning-rate=0.02"], False),
            "That one, resumed": (["--train-steps=20", "--learning-rate=0.02"], True),
        }
        for name, (more, resumes) in runs.items():
            self.run(*flags, *more, resumes=resumes)
            yield name, f"compiles {len(programs.compiled(self.dump))} programs"


def main() -> None:
    parts = ["photos", "regularisers", "bytes", "steps", "validation", "compiling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="cifar-10-data")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    flags = parser.parse_args()
    print("| On stand-in GPUs | |\n|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for part in flags.only:
            for name, figure in getattr(Jobs(Path(scratch), flags.data_dir), part)():
                print(f"| {name.strip()} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
