"""--recipe=auto beside PyTorch on a folder of photos: python benchmarks/compare_photos.py FOLDER --minutes=10

Each run is a process of its own, timed from its start to its end, and ours starts with no cached features.
Download the models first, as by a short run. Other flags go to our command.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cifar10_estimator.files import cache_dir

HERE = Path(__file__).parent
PEERS = {
    "probe": ["probe"],
    "vit_tiny": ["vit_tiny_patch16_224.augreg_in21k_ft_in1k", "--rate=2e-4"],
    "convnext_atto": ["convnext_atto.d2_in1k", "--rate=3e-4"],
}


def timed(command: list[str], **variables: str) -> tuple[str, float]:
    began = time.monotonic()
    done = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout, (time.monotonic() - began) / 60


def ours(flags: list[str], job: Path) -> str:
    with tempfile.TemporaryDirectory() as cache:
        (own := Path(cache, cache_dir().name)).mkdir()
        for kernels in cache_dir().glob("kernels-*"):
            (own / kernels.name).symlink_to(kernels)
        hub_home = os.environ.get("HF_HOME") or str(cache_dir().parent / "huggingface")
        command = [sys.executable, str(HERE.parent / "main.py"), "--recipe=auto", f"--job-dir={job}", *flags]
        _, minutes = timed(command, XDG_CACHE_HOME=cache, HF_HOME=hub_home)
    result, config = (json.loads((job / name).read_text()) for name in ("result.json", "config.json"))
    choice = "{model} at {image_size} pixels, {train_steps} steps".format(**config["config"])
    return f"{result['accuracy']:.2%} in {minutes:.1f} minutes ({choice})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder")
    parser.add_argument("--minutes", required=True)
    parser.add_argument("--seeds", nargs="*", default=["1", "2", "3"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--peer-python", default=sys.executable, help="a command that has PyTorch")
    parser.add_argument("--jobs", type=Path, help="a new folder to keep our jobs in")
    flags, others = parser.parse_known_args()
    for peer in flags.peers:
        command = [*shlex.split(flags.peer_python), str(HERE / "peer_photos.py"), flags.folder, *PEERS[peer]]
        printed, minutes = timed(command)
        print(f"PyTorch, {peer}: {float(printed.split()[-1]):.2%} in {minutes:.1f} minutes", flush=True)
    for seed in flags.seeds:
        own = [f"--data-dir={flags.folder}", f"--time-budget-minutes={flags.minutes}", f"--seed={seed}", *others]
        with tempfile.TemporaryDirectory() as scratch:
            print(f"Ours, seed {seed}: {ours(own, Path(flags.jobs or scratch, f'seed-{seed}'))}", flush=True)


if __name__ == "__main__":
    main()
