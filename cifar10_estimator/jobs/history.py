"""What a job's earlier runs settled, which its settings do not say."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from cifar10_estimator.data.index import Index
from cifar10_estimator.data.settled import Settled
from cifar10_estimator.data.subsets.unseen import Seen


class Stretch(NamedTuple):
    """Steps that were taken at one batch size."""

    first_step: int
    examples_before: float
    examples_per_step: float


@dataclass(frozen=True)
class History:
    step: int = 0  # of the checkpoint that the run goes on from
    stretches: tuple[Stretch, ...] = ()
    loaded_statistics: frozenset[str] | None = None  # those that a warm start gave; None before the first step
    # index.npz keeps these two, and config.json the others.
    data: Settled | None = None
    seen: Seen = Seen()
    group_column: str = ""  # under which that index was made
    parents: Index | None = None  # the index of the job that a new one starts from

    @property
    def earlier(self) -> Index | None:
        """The index whose images keep their groups and subsets."""
        return self.data.index if self.data else self.parents

    def may_search(self, given: Index, group_column: str) -> bool:
        """For look-alikes. A job that has no found groups goes on without, unless it is a probe that is fitted anew."""
        if not self.data:
            return True
        if not self.data.is_of(given):  # only a probe may go on with other images
            return not self.step
        return bool(self.data.index.found_by) or (not self.step and group_column != self.group_column)

    def stretches_with(self, examples_per_step: float) -> tuple[Stretch, ...]:
        """The last is the one that a run at this batch size is in."""
        past = tuple(each for each in self.stretches if each.first_step < self.step)
        if not past:
            return (Stretch(0, 0, examples_per_step),)
        last = past[-1]
        if last.examples_per_step == examples_per_step:
            return past
        seen = last.examples_before + (self.step - last.first_step) * last.examples_per_step
        return (*past, Stretch(self.step, seen, examples_per_step))

    def extra_examples(self, examples_per_step: float) -> float:
        """How many more examples the past steps saw than they would have at this batch size."""
        current = self.stretches_with(examples_per_step)[-1]
        return current.examples_before - current.first_step * examples_per_step

    def to_json(self) -> dict[str, Any]:
        return {"stretches": self.stretches, "loaded_statistics": sorted(self.loaded_statistics or ())}

    @classmethod
    def from_json(cls, stored: dict[str, Any], step: int) -> Self:
        return cls(step, tuple(Stretch(*each) for each in stored["stretches"]), frozenset(stored["loaded_statistics"]))
