"""The report's charts."""

import io
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from cifar10_estimator.tasks.contract import Chart

_MOST_POINTS, _MOST_MARKED = 1000, 30
# Text stays text, which the browser draws in any script, and a $ in a column's name starts no formula.
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 8,
    "axes.grid": True,
    "grid.color": "#e2e6eb",
}


def as_svg(chart: Chart) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(figsize=(3.8, 2.7), layout="constrained")
        axes = figure.subplots()
        for series in chart.series:
            x, y = series.points[:: len(series.points) // _MOST_POINTS + 1].T
            if series.is_guide:
                axes.plot(x, y, "--", color="#9aa3af", label=series.name)
            elif series.is_line:
                axes.plot(x, y, ".-" if len(x) <= _MOST_MARKED else "-", label=series.name)
            else:
                axes.plot(x, y, ".", alpha=0.7, label=series.name)
        axes.set(xlabel=chart.x_title, ylabel=chart.y_title)
        axes.legend()
        figure.savefig(
            svg := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return svg.getvalue()
