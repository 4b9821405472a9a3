"""The suite's results, in Markdown."""

from collections.abc import Sequence
from statistics import mean

from benchmarks.suite.entrants import PEERS
from benchmarks.suite.results import Result
from benchmarks.suite.sets import SETS


def auto_named(times: float) -> str:
    return "auto" if times == 1 else f"auto, {times:g} times the budget"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def of(results: Sequence[Result]) -> str:
    """An entrant's accuracy is the mean of its runs."""
    entrants = sorted({each.entrant for each in results}, key=lambda name: (not name.startswith("auto"), name))
    accuracies: dict[tuple[str, str], list[float]] = {}
    for each in results:
        accuracies.setdefault((each.entrant, each.set), []).append(100 * each.accuracy)
    scores = {key: mean(own) for key, own in accuracies.items()}

    lines = [_row(["Test accuracy, %", *SETS]), _row(["---"] * (1 + len(SETS)))]
    for entrant in entrants:
        cells = [f"{scores[entrant, name]:.1f}" if (entrant, name) in scores else "" for name in SETS]
        lines.append(_row([entrant, *cells]))
    leads = {}
    for name in SETS:
        peers = [scores[peer, name] for peer in PEERS if (peer, name) in scores]
        if peers and ("auto", name) in scores:
            leads[name] = scores["auto", name] - max(peers)
    if leads:
        lines.append(_row(["auto less the best peer", *(f"{leads[n]:+.1f}" if n in leads else "" for n in SETS)]))
        used = [each.seconds / each.budget for each in results if each.budget]
        lines.append(f"\nThe mean lead is {mean(leads.values()):+.1f}.")
        lines.append(f"auto took {min(used):.0%} to {max(used):.0%} of its budgets.")
    return "\n".join(lines)
