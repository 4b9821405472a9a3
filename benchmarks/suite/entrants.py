"""Runs one entrant on one set, as a process of its own. Ours start with no cached features."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cifar10_estimator.auto.candidates import Candidate, Way
from cifar10_estimator.files import cache_dir

PEERS = {
    "PyTorch probe": ["probe"],
    "PyTorch ConvNeXt-Atto": ["convnext_atto.d2_in1k", "--rate=3e-4"],
    "PyTorch ViT-Tiny": ["vit_tiny_patch16_224.augreg_in21k_ft_in1k", "--rate=2e-4"],
}
PEERS_OF_BUDGET = "PyTorch probe", "PyTorch ConvNeXt-Atto"
_WAYS = {
    Way.PROBE: ["--recipe=probe"],
    Way.WHOLE: ["--train-epochs=8", "--eval-every-epochs=100", "--train-batch-size=16"],
}
_ROOT = Path(__file__).parents[2]


class Outcome(NamedTuple):
    accuracy: float
    seconds: float
    choice: str | None = None


def _timed(command: list[str], log: Path, **variables: str) -> float:
    began = time.monotonic()
    with log.open("w") as file:
        done = subprocess.run(command, env=os.environ | variables, cwd=_ROOT, stdout=file, stderr=file)
    if done.returncode:
        raise SystemExit(f"{shlex.join(command)} failed; see {log}.")
    return round(time.monotonic() - began, 1)


def _ours(command: list[str], folder: Path, seed: int, log: Path) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        job, cache = Path(scratch, "job"), Path(scratch, cache_dir().name)
        cache.mkdir()
        for kernels in cache_dir().glob("kernels-*"):
            (cache / kernels.name).symlink_to(kernels)
        hub_home = os.environ.get("HF_HOME") or str(cache_dir().parent / "huggingface")
        command = [sys.executable, *command, f"--data-dir={folder}", f"--job-dir={job}", f"--seed={seed}"]
        seconds = _timed(command, log, XDG_CACHE_HOME=scratch, HF_HOME=hub_home)
        result = json.loads((job / "result.json").read_text())
    chosen = re.search(r"(?m)^Chose (.*)\.$", log.read_text())
    return Outcome(round(result.get("accuracy_with_left_out", result["accuracy"]), 4), seconds, chosen and chosen[1])


def run_peer(name: str, python: str, folder: Path, log: Path) -> Outcome:
    seconds = _timed([*shlex.split(python), "benchmarks/peer_photos.py", str(folder), *PEERS[name]], log)
    return Outcome(round(float(log.read_text().split()[-1]), 4), seconds)


def run_fixed(candidate: Candidate, folder: Path, seed: int, log: Path) -> Outcome:
    side = max(min(Image.open(path).size) for path in folder.glob("train/*/*"))
    own = [f"--model={candidate.backbone.model}", f"--image-size={candidate.for_images_of(side).size}"]
    return _ours(["main.py", *own, *_WAYS[candidate.way]], folder, seed, log)


def run_auto(seconds: float, folder: Path, seed: int, log: Path) -> Outcome:
    command = ["-m", "benchmarks.suite.without_set", folder.name, f"--time-budget-minutes={seconds / 60:.2f}"]
    return _ours(command, folder, seed, log)
