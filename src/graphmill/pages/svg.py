"""Shapes, and the ticks of an axis. Every text passes through `escape`."""

import math
from html import escape

_LOW_COLOUR, _HIGH_COLOUR = (198, 219, 239), (178, 24, 43)


def ticks(low: float, high: float) -> list[float]:
    """At most seven round numbers in that range, which is not empty."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6)
    return [step * index for index in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def label_every(count: int, room: int) -> int:
    """A power of two, as ranks come in those."""
    return 1 << max(0, math.ceil(math.log2(count / max(room, 1))))


def heat(share: float) -> str:
    share = min(max(share, 0), 1)
    red, green, blue = (round(a + (b - a) * share) for a, b in zip(_LOW_COLOUR, _HIGH_COLOUR, strict=True))
    return f'fill="#{red:02x}{green:02x}{blue:02x}"'


def box(x: float, y: float, width: float, height: float, paint: str) -> str:
    return f'<rect {paint} x="{x:.2f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}"/>'


def dot(x: float, y: float, radius: float, css: str, told: str) -> str:
    return f'<circle class="{css}" cx="{x:.1f}" cy="{y:.1f}" r="{radius:g}"><title>{escape(told)}</title></circle>'


def text(x: float, y: float, words: str, anchor: str = "middle", css: str = "label") -> str:
    return f'<text class="{css}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def picture(width: int, height: int, title: str, shapes: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'
