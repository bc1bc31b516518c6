"""Shapes, and the ticks of an axis. Every text passes through `escape`.

A chart is not scaled to its place, which would shrink its text on a phone. Instead x is a percentage of the
plot's width, and y is in pixels.
"""

import math
from collections.abc import Mapping, Sequence
from html import escape

CHARACTER = 8.5  # pixels across, at most, of a label's
# By class: the least width of a plot in which such a label shows. The style sheet has the same numbers.
ROOM = {"label": 220, "label roomy": 400, "label wide": 900}

_LOW_COLOUR, _HIGH_COLOUR = (198, 219, 239), (178, 24, 43)


def ticks(low: float, high: float) -> list[float]:
    """At most seven round numbers in that range, which is not empty."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6)
    return [step * index for index in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def axis_labels(labels: Sequence[str], places: Sequence[float], y: float) -> dict[int, str]:
    """Of evenly spaced labels, by position, as many as fit each width: every second, every fourth and so on."""
    needed = CHARACTER * max(map(len, labels)) + 12
    pitch, shown = (places[1] - places[0]) / 100 if len(places) > 1 else 1, dict[int, str]()
    for css, width in ROOM.items():
        for at in range(0, len(labels), 1 << max(0, math.ceil(math.log2(needed / (pitch * width))))):
            shown.setdefault(at, text(places[at], y, labels[at], css=css))
    return shown


def side_labels(labels: Mapping[float, str]) -> tuple[list[str], int]:
    """Left of the plot, at those heights. Also the pixels that they need."""
    shown = [text(0, y + 4, label, "end", shift=-6) for y, label in labels.items()]
    return shown, round(CHARACTER * max(map(len, labels.values()), default=0)) + 8


def overhang(labels: Sequence[str]) -> int:
    """The pixels that a label at an end of the axis needs beside the plot."""
    return round(CHARACTER * max(map(len, labels), default=0) / 2) + 2


def heat(share: float) -> str:
    share = min(max(share, 0), 1)
    red, green, blue = (round(a + (b - a) * share) for a, b in zip(_LOW_COLOUR, _HIGH_COLOUR, strict=True))
    return f"#{red:02x}{green:02x}{blue:02x}"


def box(x: float, y: float, width: float, height: float, paint: str) -> str:
    return f'<rect {paint} x="{x:.3f}%" y="{y:.1f}" width="{width:.3f}%" height="{height:.1f}"/>'


def grid_line(x1: float, y1: float, x2: float, y2: float, css: str = "grid") -> str:
    return f'<line class="{css}" x1="{x1:.2f}%" y1="{y1:.1f}" x2="{x2:.2f}%" y2="{y2:.1f}"/>'


def polyline(points: Sequence[tuple[float, float]], height: int, css: str, told: str) -> str:
    """Its points take no percentages, so it lies in a picture of its own, which is stretched."""
    path = " ".join(f"{x:.2f},{y:.1f}" for x, y in points)
    line = f'<polyline class="line {css}" points="{path}"><title>{escape(told)}</title></polyline>'
    return f'<svg viewBox="0 0 100 {height}" preserveAspectRatio="none">{line}</svg>'


def dot(x: float, y: float, radius: float, css: str, told: str) -> str:
    return f'<circle class="{css}" cx="{x:.2f}%" cy="{y:.1f}" r="{radius:g}"><title>{escape(told)}</title></circle>'


def text(x: float, y: float, words: str, anchor: str = "middle", css: str = "label", shift: int = 0) -> str:
    place = f'x="{x:.2f}%" y="{y:.1f}"' + f' dx="{shift}"' * bool(shift)
    return f'<text class="{css}" {place} text-anchor="{anchor}">{escape(words)}</text>'


def picture(height: int, title: str, shapes: list[str], left: int = 0, right: int = 0) -> str:
    """`left` and `right` are the pixels beside the plot, for labels."""
    plot = f'<svg height="{height}" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'
    return f'<div class="chart" style="padding: 0 {right}px 0 {left}px">{plot}</div>'
