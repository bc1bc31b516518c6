"""The report's two kinds of chart, as SVG. Both merge neighbours when there are more than the eye can tell apart."""

import math
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from graphmill.profile.diagnosis.findings import duration
from graphmill.profile.tables import Floats

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 1100, 300, 64, 26, 40
MAP_SIDE, MOST_CELLS = 512, 64
LOW_COLOUR, HIGH_COLOUR = (198, 219, 239), (178, 24, 43)


def stacked_bars(labels: Sequence[str], axis: str, parts: dict[str, Floats], marked: Mapping[int, str]) -> str:
    """One bar a label, of `parts` in us from the bottom up. A part's name is also its CSS class."""
    values = np.stack(list(parts.values()), axis=1)  # [bar, part]
    top = float(values.sum(axis=1).max()) or 1.0
    pitch, floor = (WIDTH - LEFT) / len(labels), HEIGHT - BOTTOM
    width, scale = min(pitch * 0.85, 110) if pitch >= 5 else pitch + 0.05, (floor - TOP) / top
    shapes = []
    for tick in _ticks(top):
        y = floor - tick * scale
        shapes.append(
            f'<path class="grid" d="M{LEFT} {y:.1f}H{WIDTH}"/>{_text(LEFT - 6, y + 4, duration(tick), "end")}'
        )
    every = _label_every(len(labels), (WIDTH - LEFT) // (8 * max(map(len, labels)) + 30))
    for index, (label, bar) in enumerate(zip(labels, values.tolist(), strict=True)):
        middle, y, boxes = LEFT + (index + 0.5) * pitch, float(floor), []
        for name, us in zip(parts, bar, strict=True):
            y -= us * scale
            if us > 0:
                boxes.append(_box(middle - width / 2, y, width, us * scale, f'class="{name}"'))
        told = ", ".join(f"{name} {duration(us)}" for name, us in zip(parts, bar, strict=True) if us > 0)
        shapes.append(f'<g class="bar"><title>{escape(f"{axis} {label}: {told}")}</title>{"".join(boxes)}</g>')
        if index % every == 0:
            shapes.append(_text(middle, floor + 16, label))
    labelled: list[float] = []
    for index, note in marked.items():
        x = LEFT + (index + 0.5) * pitch
        shapes.append(f'<path class="mark" d="M{x:.1f} {TOP - 1}l-5 -8h10z"/>')
        if all(abs(x - other) > 70 for other in labelled):
            labelled.append(x)
            shapes.append(_text(min(x, WIDTH - 34), TOP - 13, note, css="mark"))
    return _svg(WIDTH, HEIGHT, f"Time by {axis}", [*shapes, _text((LEFT + WIDTH) / 2, HEIGHT - 4, axis)])


def heat_map(
    cells: Sequence[tuple[int, int, float, str]],
    axes: tuple[str, str],
    scale: tuple[float, float],
    legend: tuple[str, str],
    ringed: Sequence[tuple[int, int]] = (),
) -> str:
    """Cells are (row rank, column rank, value, description). A block of ranks shows its greatest value."""
    size = max(max(row, column) for row, column, _, _ in cells) + 1
    block = math.ceil(size / MOST_CELLS)
    count = math.ceil(size / block)
    pitch, (low, high) = MAP_SIDE / count, scale
    worst = {(cell[0] // block, cell[1] // block): cell for cell in sorted(cells, key=lambda cell: cell[2])}
    shapes = [_box(LEFT, TOP, MAP_SIDE, MAP_SIDE, 'class="frame"')]
    for (row, column), (_, _, value, told) in worst.items():
        box = _box(LEFT + column * pitch, TOP + row * pitch, pitch, pitch, _fill((value - low) / ((high - low) or 1)))
        shapes.append(f'<g class="cell"><title>{escape(told)}</title>{box}</g>')
    for row, column in ringed:
        x, y = LEFT + (column // block + 0.5) * pitch, TOP + (row // block + 0.5) * pitch
        shapes.append(f'<circle class="ring" cx="{x:.1f}" cy="{y:.1f}" r="{max(pitch * 0.3, 11):.1f}"/>')
    for index in range(0, count, _label_every(count, 12)):
        middle, label = (index + 0.5) * pitch, str(index * block)
        shapes += [_text(LEFT + middle, TOP + MAP_SIDE + 16, label), _text(LEFT - 6, TOP + middle + 4, label, "end")]
    shapes.append(_text(LEFT + MAP_SIDE / 2, TOP + MAP_SIDE + 34, axes[1] + f" ({block} ranks a cell)" * (block > 1)))
    shapes.append(f'<g transform="rotate(-90)">{_text(-TOP - MAP_SIDE / 2, 14, axes[0])}</g>')
    shapes += [_box(LEFT + 196 + 12 * shade, 4, 12, 12, _fill(shade / 9)) for shade in range(10)]
    shapes += [_text(LEFT + 190, 14, legend[0], "end"), _text(LEFT + 322, 14, legend[1], "start")]
    return _svg(LEFT + MAP_SIDE + 16, TOP + MAP_SIDE + BOTTOM, f"{axes[0]} by {axes[1]}", shapes)


def _ticks(top: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(top / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= 6)
    return [step * index for index in range(int(top / step) + 1)]


def _label_every(count: int, room: int) -> int:
    """A power of two, as ranks come in those."""
    return 1 << max(0, math.ceil(math.log2(count / max(room, 1))))


def _fill(share: float) -> str:
    share = min(max(share, 0), 1)
    red, green, blue = (round(a + (b - a) * share) for a, b in zip(LOW_COLOUR, HIGH_COLOUR, strict=True))
    return f'fill="#{red:02x}{green:02x}{blue:02x}"'


def _box(x: float, y: float, width: float, height: float, paint: str) -> str:
    return f'<rect {paint} x="{x:.2f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", css: str = "label") -> str:
    return f'<text class="{css}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(width: int, height: int, title: str, shapes: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'
