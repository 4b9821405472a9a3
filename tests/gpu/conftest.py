import importlib.util
import shutil
import subprocess
import sys
from collections import Counter
from typing import NamedTuple

import pytest

from tests import warm
from tests.gpu import standin
from tests.helpers import MAIN, ROOT


class Event(NamedTuple):
    name: str
    gpu: int
    size: int


class Ran(NamedTuple):
    code: int
    out: str
    err: str
    events: list[Event]

    def count(self, name):
        """By GPU."""
        return dict(Counter(event.gpu for event in self.events if event.name == name))

    def succeeded(self):
        assert self.code == 0, self.err
        return self


@pytest.fixture(scope="session")
def on_gpus(tmp_path_factory):
    """Runs main.py, or another `program`, on four stand-in GPUs. `dump` gets the programs that XLA compiles."""
    if sys.platform != "linux" or not shutil.which("gcc") or not importlib.util.find_spec("nvidia"):
        pytest.skip("stand-in GPUs need Linux, gcc and the `dev` extra")
    warm.start(standin.environment())

    def run(*words, program=MAIN, dump=None, **variables):
        log = tmp_path_factory.mktemp("standin") / "events.tsv"
        log.touch()
        environment = standin.environment(STANDIN_LOG=log, **{"CUDA_VISIBLE_DEVICES": "0,1,2,3"} | variables)
        environment["XLA_FLAGS"] += f" --xla_dump_to={dump}" if dump else ""
        done = subprocess.run([*program, *map(str, words)], env=environment, cwd=ROOT, capture_output=True, text=True)
        rows = (line.split("\t") for line in log.read_text().splitlines())
        return Ran(done.returncode, done.stdout, done.stderr, [Event(n, int(gpu), int(size)) for n, gpu, size in rows])

    return run
