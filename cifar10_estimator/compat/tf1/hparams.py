"""tf.contrib.training.HParams: named values that keep the type of their first value."""

import json
import numbers
import re
from collections.abc import Mapping
from typing import Any, Self

_ASSIGNMENT = re.compile(r"([A-Za-z][\w.]*)\s*=\s*(?:\[([^\]]*)\]|([^,\[]*))(?:$|,\s*)")


def _from_text(kind: type, text: str) -> Any:
    if kind is bool:
        return text in ("true", "True") or (text not in ("false", "False") and bool(int(text)))
    return kind(text)


def _fits(kind: type, value: Any) -> bool:
    if issubclass(kind, bool) != isinstance(value, bool):
        return False
    families: tuple[Any, ...] = str | bytes, numbers.Integral, numbers.Number
    return all(isinstance(value, family) for family in families if issubclass(kind, family))


class HParams:
    def __init__(self, **values: Any) -> None:
        self._kinds: dict[str, tuple[type, bool]] = {}  # of one value, and whether there is a list of them
        for name, value in values.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        is_list = isinstance(value, list | tuple)
        if getattr(self, name, None) is not None:
            raise ValueError(f"HParams already has {name}; use set_hparam, or another name.")
        if is_list and not value:
            raise ValueError(f"The list {name} is empty, so it has no type; give it a first value.")
        self._kinds[name] = type(value[0] if is_list else value), is_list
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        kind, is_list = self._kinds[name]
        items, is_untyped = value if isinstance(value, list) else [value], kind is type(None)
        if is_list != isinstance(value, list) or not (is_untyped or all(_fits(kind, item) for item in items)):
            wanted = f"a list of {kind.__name__}" if is_list else kind.__name__
            raise ValueError(f"{name} cannot be {value!r}; give {wanted}.")
        cast = [item if is_untyped or type(item) is kind else kind(item) for item in items]
        setattr(self, name, cast if is_list else cast[0])

    def del_hparam(self, name: str) -> None:
        if self._kinds.pop(name, None):
            delattr(self, name)

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> Self:
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    set_from_map = override_from_dict

    def parse(self, values: str) -> Self:
        """Takes text such as rate=0.3,widths=[16,32]."""
        found: dict[str, Any] = {}
        while values:
            if not (match := _ASSIGNMENT.match(values)):
                raise ValueError(f"The hparams cannot be read at {values!r}; write name=value,name=[1,2].")
            (name, items, item), values = match.groups(), values[match.end() :]
            if name not in self._kinds or name in found:
                raise ValueError(f"The hparam {name} is {'given twice' if name in found else 'not known'}; correct it.")
            kind = self._kinds[name][0]
            texts = [item] if items is None else re.findall("[^ ,]+", items)
            try:
                each = [_from_text(kind, text) for text in texts]
            except ValueError:
                raise ValueError(f"The hparam {name} cannot be {item or items!r}; give {kind.__name__}.") from None
            found[name] = each[0] if items is None else each
        return self.override_from_dict(found)

    def parse_json(self, values_json: str) -> Self:
        return self.override_from_dict(json.loads(values_json))

    def to_json(self, indent: int | None = None, separators: Any = None, sort_keys: bool = False) -> str:
        return json.dumps(self.values(), indent=indent, separators=separators, sort_keys=sort_keys)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._kinds}

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key) if key in self._kinds else default

    def __contains__(self, key: str) -> bool:
        return key in self._kinds

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.values().items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sorted(self.values().items())})"
