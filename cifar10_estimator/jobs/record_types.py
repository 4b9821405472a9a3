"""What config.json holds besides the settings, which have their own parser."""

from typing import Annotated, Any, NotRequired, TypedDict

import msgspec

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class _Data(TypedDict):
    """Besides its DataSpec."""

    counts: dict[str, _Count]
    fingerprints: dict[str, str]


class _Run(TypedDict):
    total_steps: _Count | None
    batch_sizes: Annotated[list[_Positive], msgspec.Meta(min_length=1)]
    synchronous: bool
    stopped_at: NotRequired[_Count]


class _History(TypedDict):
    stretches: list[tuple[_Count, float, _Positive]]
    loaded_statistics: list[str]


class _Record(TypedDict):
    config: dict[str, Any]
    defaults: dict[str, Any]
    data: _Data
    run: _Run
    history: _History
    untraced: NotRequired[list[str]]


def check_types(record: dict[str, Any]) -> None:
    """Raises ValueError, which says where."""
    msgspec.convert(record, _Record)
