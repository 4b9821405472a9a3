"""`auto`, fixed recipes of ours and PyTorch programs, on sets of photos: python -m benchmarks.suite SOURCES

It keeps every result, and runs only what is missing. Then it writes the planner's priors, and prints the table.
The peers and `auto` are timed, so they need the machine to themselves. Download the models first, as by a short run.
"""

import argparse
import functools
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.suite import entrants, results, sets, table
from benchmarks.suite.entrants import PEERS, PEERS_OF_BUDGET, Outcome
from benchmarks.suite.results import Result
from cifar10_estimator.auto import priors
from cifar10_estimator.auto.candidates import CANDIDATES

STAGES = "fixed", "auto", "peers"
RECIPES = [str(each) for each in CANDIDATES]


def _has_run(folder: Path, entrant: str, seed: int = 1) -> bool:
    return any((each.set, each.entrant, each.seed) == (folder.name, entrant, seed) for each in results.read())


def _result(
    folder: Path, entrant: str, run: Callable[[Path], Outcome], seed: int = 1, budget: float | None = None
) -> Result:
    """It runs it, and keeps that."""
    (logs := folder.parent / "logs").mkdir(exist_ok=True)
    accuracy, seconds, choice = run(logs / f"{folder.name}, {entrant}, {seed}.txt")
    results.add(result := Result(folder.name, entrant, seed, results.processor(), accuracy, seconds, budget, choice))
    print(f"{folder.name}, {entrant}: {accuracy:.1%} in {seconds:.0f} s", choice or "", flush=True)
    return result


def _fixed(folder: Path, recipes: list[str]) -> None:
    for candidate in CANDIDATES:
        if str(candidate) in recipes and not _has_run(folder, str(candidate)):
            _result(folder, str(candidate), functools.partial(entrants.run_fixed, candidate, folder, 1))


def _peer(folder: Path, name: str, python: str) -> Result:
    return _result(folder, name, functools.partial(entrants.run_peer, name, python, folder))


def _auto(folder: Path, multiples: list[float], seeds: list[int], python: str) -> None:
    """The peers that set its budget are timed just before it, as a shared machine's speed changes from day to day."""
    runs = itertools.product(multiples, seeds)
    missing = [(times, seed) for times, seed in runs if not _has_run(folder, table.auto_named(times), seed)]
    if not missing:
        return
    peers_secs = sum(_peer(folder, name, python).seconds for name in PEERS_OF_BUDGET)
    for times, seed in missing:
        budget = round(times * peers_secs, 1)
        run = functools.partial(entrants.run_auto, budget, folder, seed)
        _result(folder, table.auto_named(times), run, seed, budget)


def _write_priors() -> None:
    """Candidates are compared on the same sets, so a set must have every recipe that most sets have."""
    errors: priors.Priors = {}
    for each in results.read():
        if each.entrant in RECIPES:
            errors.setdefault(each.set, {})[each.entrant] = round(1 - each.accuracy, 4)
    usual = {recipe for recipe in RECIPES if sum(recipe in own for own in errors.values()) > len(errors) / 2}
    complete = {name: own for name, own in errors.items() if usual <= own.keys()}
    priors.FILE.write_text(json.dumps(complete, indent=1, sort_keys=True) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("sources", type=Path, help="the folder that holds the published sets")
    parser.add_argument("--sets", nargs="*", choices=sets.SETS, default=list(sets.SETS))
    parser.add_argument("--stages", nargs="*", choices=STAGES, default=STAGES)
    parser.add_argument("--seeds", nargs="*", type=int, default=[1], help="of auto")
    parser.add_argument("--budgets", nargs="*", type=float, default=[1, 2], help="times that of the two peers")
    parser.add_argument("--recipes", nargs="*", choices=RECIPES, default=RECIPES, help="the fixed ones to run")
    parser.add_argument("--peer-python", default=sys.executable, help="a command that has PyTorch")
    flags = parser.parse_args()
    folders = [sets.folder_of(name, flags.sources.resolve()) for name in flags.sets]
    if "fixed" in flags.stages:
        for folder in folders:
            _fixed(folder, flags.recipes)
    _write_priors()
    if "auto" in flags.stages:
        for folder in folders:
            _auto(folder, flags.budgets, flags.seeds, flags.peer_python)
    if "peers" in flags.stages:
        for folder, name in itertools.product(folders, PEERS):
            if not _has_run(folder, name):
                _peer(folder, name, flags.peer_python)
    print(table.of(results.read()))


if __name__ == "__main__":
    main()
