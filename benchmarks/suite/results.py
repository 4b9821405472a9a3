"""Every run of the suite, as a line of results.jsonl."""

import json
import platform
import re
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_name("results.jsonl")


class Result(NamedTuple):
    set: str
    entrant: str
    seed: int
    processor: str
    accuracy: float  # on all the test images
    seconds: float  # of the whole command
    budget: float | None = None  # in seconds
    choice: str | None = None


def processor() -> str:
    """A cloud's machines often share one name, so it has the family and the model too."""
    about = dict(re.findall(r"(?m)^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    if "model name" not in about:
        return platform.machine()
    return f"{about['model name']} (family {about['cpu family']}, model {about['model']})"


def read() -> list[Result]:
    return [Result(**json.loads(line)) for line in FILE.read_text().splitlines()] if FILE.exists() else []


def add(result: Result) -> None:
    with FILE.open("a") as file:
        print(json.dumps({name: value for name, value in result._asdict().items() if value is not None}), file=file)
