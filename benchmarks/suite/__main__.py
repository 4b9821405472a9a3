"""`auto`, fixed recipes of ours and PyTorch programs, on sets of photos: python -m benchmarks.suite SOURCES

It keeps every result, and runs only what is missing. Then it writes the planner's priors, and prints the table.
The peers and `auto` are timed, so they need the machine to themselves. Download the models first, as by a short run.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.suite import entrants, results, sets, table
from benchmarks.suite.entrants import PEERS, PEERS_OF_BUDGET, Outcome
from benchmarks.suite.results import Result
from cifar10_estimator.auto import priors
from cifar10_estimator.auto.candidates import CANDIDATES

STAGES = "fixed", "peers", "auto"
RECIPES = [str(each) for each in CANDIDATES]


def _latest(name: str, entrant: str, seed: int, on_this_processor: bool) -> Result | None:
    own = [each for each in results.read() if (each.set, each.entrant, each.seed) == (name, entrant, seed)]
    own = [each for each in own if each.processor == results.processor() or not on_this_processor]
    return own[-1] if own else None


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
        if str(candidate) in recipes and not _latest(folder.name, str(candidate), 1, on_this_processor=False):
            _result(folder, str(candidate), functools.partial(entrants.run_fixed, candidate, folder, 1))


def _peer(folder: Path, name: str, python: str, on_this_processor: bool) -> Result:
    known = _latest(folder.name, name, 1, on_this_processor)
    return known or _result(folder, name, functools.partial(entrants.run_peer, name, python, folder))


def _auto(folder: Path, times: float, seed: int, python: str) -> None:
    entrant = table.auto_named(times)
    if not _latest(folder.name, entrant, seed, on_this_processor=False):
        budget = round(times * sum(_peer(folder, name, python, True).seconds for name in PEERS_OF_BUDGET), 1)
        _result(folder, entrant, functools.partial(entrants.run_auto, budget, folder, seed), seed, budget)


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
    if "peers" in flags.stages:
        for folder in folders:
            for name in PEERS:
                _peer(folder, name, flags.peer_python, on_this_processor=False)
    if "auto" in flags.stages:
        for times in flags.budgets:
            for seed in flags.seeds:
                for folder in folders:
                    _auto(folder, times, seed, flags.peer_python)
    print(table.of(results.read()))


if __name__ == "__main__":
    main()
