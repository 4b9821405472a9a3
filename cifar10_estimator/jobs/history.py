"""What a job's earlier runs settled, which its settings do not say. config.json keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from cifar10_estimator.data.contract import Precedent
from cifar10_estimator.data.subsets.splits import Draw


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
    draw: Draw = Draw.BY_CONTENT
    precedent: Precedent = Precedent()  # its classes are kept beside the history, and not in it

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
        loaded = sorted(self.loaded_statistics or ())
        reader = {} if self.precedent.is_released else {"reader": 2}
        return {"stretches": self.stretches, "loaded_statistics": loaded, **self.draw.to_json(), **reader}

    @classmethod
    def from_json(cls, stored: dict[str, Any], step: int, class_names: Sequence[str] = ()) -> Self:
        stretches = tuple(Stretch(*each) for each in stored["stretches"])
        precedent = Precedent(tuple(class_names), is_released="reader" not in stored)
        return cls(step, stretches, frozenset(stored["loaded_statistics"]), Draw.from_json(stored), precedent)
