"""How an evaluation's figures are named and written for people."""

from typing import Any

_SHARES = "accuracy", "precision", "recall", "f1", "coverage", "calibration_error"
_TITLES = {"f1": "F1", "r2": "R²"}


def title_of(name: str) -> str:
    return " ".join(_TITLES.get(word, word) for word in name.split("_"))


def figure(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.1%}" if name.endswith(_SHARES) else f"{value:,}" if isinstance(value, int) else f"{value:,.4g}"
