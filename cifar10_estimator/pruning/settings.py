"""--pruning_hparams, with the names and defaults of tf.contrib.model_pruning."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from cifar10_estimator.config.fields import checked_regex, parse_field, setting
from cifar10_estimator.config.hparams import parse_pairs
from cifar10_estimator.errors import UserError, did_you_mean

_FLAG = "--pruning_hparams"
_PATTERN_LISTS = ("weight_sparsity_map", "block_dims_map", "do_not_prune")

Block = tuple[int, int]  # rows and columns; -1 is all of them


class Structure(StrEnum):
    UNSTRUCTURED = "unstructured"
    TWO_OF_FOUR = "2:4"
    CHANNEL = "channel"


class Pooling(StrEnum):
    AVG = "AVG"
    MAX = "MAX"


def _entries(values: tuple[str, ...]) -> Iterator[str]:
    return filter(None, (entry.strip("'\"") for entry in values))


def _pattern(text: str, name: str) -> str:
    return checked_regex(text, f"{_FLAG}: {text} in {name}")


@dataclass(frozen=True)
class PruningSettings:
    name: str = setting("model_pruning", "Prefix of the summaries.")
    begin_pruning_step: int = setting(0, "First step at which masks change.", least=0)
    end_pruning_step: int = setting(-1, "Last such step; -1 is never.", least=-1)
    pruning_frequency: int = setting(10, "Steps between mask updates.", least=1)
    threshold_decay: float = setting(0.0, "Decay of each threshold's moving average.", least=0, below=1)
    block_height: int = setting(1, "Rows of a block; -1 is all.", least=-1)
    block_width: int = setting(1, "Columns of a block; -1 is all.", least=-1)
    block_pooling_function: str = setting("AVG", "A block's magnitude.", choices=Pooling)
    weight_sparsity_map: tuple[str, ...] = setting((), "Targets by layer, as name:sparsity.")
    block_dims_map: tuple[str, ...] = setting((), "Blocks by layer, as name:4x1.")
    do_not_prune: tuple[str, ...] = setting((), "Layers to leave dense.")
    initial_sparsity: float = setting(0.0, "Sparsity at the schedule's start.", least=0, below=1)
    target_sparsity: float = setting(0.5, "Sparsity at its end.", least=0, below=1)
    sparsity_function_begin_step: int = setting(0, "The schedule's start.", least=0)
    sparsity_function_end_step: int = setting(100, "Its end.", least=0)
    sparsity_function_exponent: float = setting(3.0, "Its curve.", above=0)
    schedule_fractions: tuple[float, ...] = setting((), "Its start and end as parts of the run.", least=0, most=1)
    sparsity_structure: str = setting("unstructured", "What goes together.", choices=Structure)
    use_tpu: bool = setting(False, "Has no effect.")
    nbins: int = setting(256, "Has no effect: thresholds are exact.", least=1)

    def layer_targets(self) -> dict[str, float]:
        targets = {}
        field = next(field for field in dataclasses.fields(self) if field.name == "target_sparsity")
        for entry in _entries(self.weight_sparsity_map):
            layer, _, target = entry.rpartition(":")
            if not layer:
                raise UserError(f"{_FLAG}: weight_sparsity_map has {entry!r}; write [conv1:0.9,conv2:0.8].")
            label = f"{_FLAG}: weight_sparsity_map's {layer}"
            targets[_pattern(layer, "weight_sparsity_map")] = parse_field(field, target, label)
        return targets

    @property
    def block(self) -> Block:
        return self.block_height, self.block_width

    def layer_blocks(self) -> dict[str, Block]:
        blocks = {}
        for entry in _entries(self.block_dims_map):
            match = re.fullmatch(r"(.+):(-1|\d+)[xX](-1|\d+)", entry)
            if not match:
                raise UserError(f"{_FLAG}: block_dims_map has {entry!r}; write [dense1:4x4,dense2:1x16].")
            blocks[_pattern(match[1], "block_dims_map")] = int(match[2]), int(match[3])
        return blocks

    def dense_layers(self) -> list[str]:
        return [_pattern(entry, "do_not_prune") for entry in _entries(self.do_not_prune)]

    def for_run(self, total_steps: int) -> "PruningSettings":
        if not self.schedule_fractions:
            return self
        begin, end = (round(fraction * total_steps) for fraction in self.schedule_fractions)
        frequency = min(self.pruning_frequency, max(1, end - begin))
        return dataclasses.replace(
            self, sparsity_function_begin_step=begin, sparsity_function_end_step=end, pruning_frequency=frequency
        )


def parse_pruning(text: str) -> PruningSettings | None:
    if not text.strip():
        return None
    fields = {field.name: field for field in dataclasses.fields(PruningSettings)}
    values = {}
    for name, value in parse_pairs(text, _FLAG).items():
        if name not in fields:
            advice = did_you_mean(name, fields, f"choose from {', '.join(fields)}")
            raise UserError(f"{_FLAG} has no setting {name}; {advice}")
        # Split here, as the brackets inside belong to the patterns.
        is_patterns = name in _PATTERN_LISTS and value.startswith("[") and value.endswith("]")
        given = re.split(r"[\s,]+", value[1:-1]) if is_patterns else value
        values[name] = parse_field(fields[name], given, f"{_FLAG}: {name}")
    settings = PruningSettings(**values)
    fractions, structure = settings.schedule_fractions, settings.sparsity_structure
    targets = [settings.target_sparsity, *settings.layer_targets().values()]
    block_sides = {side for block in (settings.block, *settings.layer_blocks().values()) for side in block}
    settings.dense_layers()  # raises if malformed
    for wrong, message in (
        (
            settings.sparsity_function_end_step < settings.sparsity_function_begin_step,
            "sparsity_function_end_step is before sparsity_function_begin_step; raise it",
        ),
        (
            0 <= settings.end_pruning_step < settings.begin_pruning_step,
            "end_pruning_step is before begin_pruning_step; raise it, or use -1",
        ),
        (
            fractions and (len(fractions) != 2 or fractions[0] > fractions[1]),
            "schedule_fractions is not a start and an end; write it as [0.1,0.6]",
        ),
        (structure == Structure.TWO_OF_FOUR and max(targets) > 0.5, "2:4 sparsity cannot pass 0.5; lower the target"),
        (0 in block_sides, "a block's side is 0; give 1 or more, or -1 for the whole side"),
        (
            structure != Structure.UNSTRUCTURED and block_sides != {1},
            f"blocks do not combine with sparsity_structure={structure}; drop one of them",
        ),
    ):
        if wrong:
            raise UserError(f"{_FLAG}: {message}.")
    return settings
