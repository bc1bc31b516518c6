"""How experiments, figures and names are shown in every section."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphmill.pages.blocks import COLOURS, Html, LegendKey, legend
from graphmill.pages.charts import Line, number
from graphmill.report.experiment import Experiment

Shown = Mapping[LegendKey, Experiment]  # An experiment has one colour throughout.


def keys_for(names: Iterable[str]) -> dict[str, LegendKey]:
    """Grey once the colours run out."""
    return {name: LegendKey(name, f"c{at}" if at < COLOURS else "rest") for at, name in enumerate(names)}


def run_legend(keys: Iterable[LegendKey], experiments: Shown) -> Html:
    return legend(keys) if len(experiments) > 1 else ""


def line(key: LegendKey, x: Any, y: Any, ringed: Any = ()) -> Line:
    """None is a gap."""
    across, up = np.array(x, np.float64), np.array(y, np.float64)
    return Line(key, across, np.where(np.isfinite(across), up, np.nan), ringed)


def union(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return list(dict.fromkeys(item for items in lists for item in items))


def cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(cell, value))
    return number(value) if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)


def seconds(value: float) -> str:
    return f"{1e3 * value:.3g} ms" if 0 < value < 0.9995 else f"{value:.3g} s" if value < 100 else f"{value:,.0f} s"
