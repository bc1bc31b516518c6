"""Charts as SVG, with no script. Pointing at a bar or a dot tells its figures."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphmill.pages.blocks import LegendKey
from graphmill.pages.svg import box, dot, label_every, picture, text, ticks

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 1100, 300, 64, 26, 40
HALF_WIDTH, LINES_HEIGHT = 540, 250
_MAX_POINTS, _MAX_DOTS = 500, 80

Numbers: TypeAlias = "np.ndarray[Any, Any]"
Show: TypeAlias = Callable[[float], str]


class Line(NamedTuple):
    key: LegendKey
    x: Numbers  # ascending
    y: Numbers  # What is not finite is left out.
    ringed: Sequence[float] = ()  # values of x


def number(value: float) -> str:
    """Four digits that matter, or a whole number."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def stacked_bars(
    labels: Sequence[str], axis: str, parts: Mapping[LegendKey, Numbers], marked: Mapping[int, str], show: Show
) -> str:
    """One bar a label, of `parts` from the bottom up."""
    values = np.stack(list(parts.values()), axis=1)  # [bar, part]
    top = float(values.sum(axis=1).max()) or 1.0
    pitch, floor = (WIDTH - LEFT) / len(labels), HEIGHT - BOTTOM
    width, scale = min(pitch * 0.85, 110) if pitch >= 5 else pitch + 0.05, (floor - TOP) / top
    shapes = []
    for tick in ticks(0, top):
        y = floor - tick * scale
        shapes.append(f'<path class="grid" d="M{LEFT} {y:.1f}H{WIDTH}"/>{text(LEFT - 6, y + 4, show(tick), "end")}')
    every = label_every(len(labels), (WIDTH - LEFT) // (8 * max(map(len, labels)) + 30))
    for index, (label, bar) in enumerate(zip(labels, values.tolist(), strict=True)):
        middle, y, boxes = LEFT + (index + 0.5) * pitch, float(floor), []
        for key, value in zip(parts, bar, strict=True):
            y -= value * scale
            if value > 0:
                boxes.append(box(middle - width / 2, y, width, value * scale, f'class="{key.css}"'))
        told = ", ".join(f"{key.name} {show(value)}" for key, value in zip(parts, bar, strict=True) if value > 0)
        shapes.append(f'<g class="bar"><title>{escape(f"{axis} {label}: {told}")}</title>{"".join(boxes)}</g>')
        if index % every == 0:
            shapes.append(text(middle, floor + 16, label))
    labelled: list[float] = []
    for index, note in marked.items():
        x = LEFT + (index + 0.5) * pitch
        shapes.append(f'<path class="mark" d="M{x:.1f} {TOP - 1}l-5 -8h10z"/>')
        if all(abs(x - other) > 70 for other in labelled):
            labelled.append(x)
            shapes.append(text(min(x, WIDTH - 34), TOP - 13, note, css="mark"))
    return picture(WIDTH, HEIGHT, f"Time by {axis}", [*shapes, text((LEFT + WIDTH) / 2, HEIGHT - 4, axis)])


def lines(title: str, axis: str, drawn: Sequence[Line], *, names: Sequence[str] = (), from_zero: bool = False) -> str:
    """With `names`, x is a position among them. Returns nothing if there is no point to draw."""
    drawn = [_thinned(line) for line in drawn if np.isfinite(line.y).any()]
    if not drawn:
        return ""
    xs, ys = np.concatenate([line.x for line in drawn]), np.concatenate([line.y for line in drawn])
    left, right = (-0.5, len(names) - 0.5) if names else _span(np.append(xs, 0), 0.02)
    low, high = _span(np.append(ys, 0) if from_zero else ys, 0.05)
    floor, end = LINES_HEIGHT - BOTTOM, HALF_WIDTH - 24

    def across(x: float) -> float:
        return LEFT + (x - left) / (right - left) * (end - LEFT)

    def up(y: float) -> float:
        return floor - (y - low) / (high - low) * (floor - 8)

    shapes = [text((LEFT + end) / 2, LINES_HEIGHT - 4, axis)]
    for tick in ticks(low, high):
        shapes += [
            f'<path class="grid" d="M{LEFT} {up(tick):.1f}H{end}"/>',
            text(LEFT - 6, up(tick) + 4, _tick(tick), "end"),
        ]
    if names:
        every = -(-len(names) // max(1, (end - LEFT) // (7 * max(map(len, names)) + 4)))
        marks = {float(at): names[at] for at in range(every // 2, len(names), every)}
    else:
        whole = bool((xs % 1 == 0).all())
        marks = {tick: _tick(tick) for tick in ticks(left, right) if not (whole and tick % 1)}
    for tick, label in marks.items():
        shapes += [f'<path class="grid" d="M{across(tick):.1f} 8V{floor + 4}"/>', text(across(tick), floor + 18, label)]
    for line in drawn:
        points = list(zip(line.x.tolist(), line.y.tolist(), strict=True))
        path = " ".join(f"{across(x):.1f},{up(y):.1f}" for x, y in points)
        shapes.append(
            f'<polyline class="line {line.key.css}" points="{path}"><title>{escape(line.key.name)}</title></polyline>'
        )
        for x, y in points:
            if len(points) <= _MAX_DOTS or x in line.ringed:
                told = f"{line.key.name}, {axis} {names[int(x)] if names else number(x)}: {number(y)}"
                css = line.key.css + " ringed" * (x in line.ringed)
                shapes.append(dot(across(x), up(y), 4.5 if x in line.ringed else 2.5, css, told))
    return picture(HALF_WIDTH, LINES_HEIGHT, title, shapes)


def intervals(axis: str, drawn: Mapping[LegendKey, Sequence[float]]) -> str:
    """A row for each: a value, and the two ends of its interval."""
    if not drawn:
        return ""
    (low, high), left, end, floor = _span(np.array([*drawn.values()]), 0.05), 170, HALF_WIDTH - 24, 26 * len(drawn) + 8

    def across(x: float) -> float:
        return left + (x - low) / (high - low) * (end - left)

    shapes = [text((left + end) / 2, floor + BOTTOM - 4, axis)]
    for tick in ticks(low, high):
        shapes += [
            f'<path class="grid" d="M{across(tick):.1f} 4V{floor}"/>',
            text(across(tick), floor + 16, _tick(tick)),
        ]
    for at, (key, (value, first, last)) in enumerate(drawn.items()):
        y, told = 26 * at + 18, f"{key.name}: {number(value)} ({number(first)} to {number(last)})"
        bar = box(across(first), y - 1.5, across(last) - across(first), 3, f'class="{key.css}"')
        shapes += [text(left - 8, y + 4, key.name[:26], "end"), bar, dot(across(value), y, 4.5, key.css, told)]
    return picture(HALF_WIDTH, floor + BOTTOM, axis, shapes)


def scatter(title: str, places: Numbers, classes: Sequence[str], told: Sequence[str]) -> str:
    """`places` is [dots, 2], in any unit. The dots are drawn in order."""
    centred, height = places - (places.min(0) + places.max(0)) / 2, HALF_WIDTH * 7 // 8
    middle = np.array([HALF_WIDTH, height]) / 2
    scaled = middle + centred * ((middle - 14) / np.maximum(np.abs(centred).max(0), 1e-9)).min()
    radius = 3 if len(places) > 400 else 4
    dots = [dot(x, y, radius, css, words) for (x, y), css, words in zip(scaled.tolist(), classes, told, strict=True)]
    return picture(HALF_WIDTH, height, title, [box(1, 1, HALF_WIDTH - 2, height - 2, 'class="frame"'), *dots])


def _thinned(line: Line) -> Line:
    """Of a long line, the lowest and the highest point of each stretch stay, so that no spike is lost."""
    x, y = line.x[np.isfinite(line.y)], line.y[np.isfinite(line.y)]
    if len(x) > _MAX_POINTS:
        kept = np.isin(x, [x[0], x[-1], *line.ringed])
        for stretch in np.array_split(np.arange(len(x)), _MAX_POINTS // 2):
            kept[stretch[[y[stretch].argmin(), y[stretch].argmax()]]] = True
        x, y = x[kept], y[kept]
    return line._replace(x=x, y=y)


def _span(values: Numbers, margin: float) -> tuple[float, float]:
    low, high = (float(np.clip(end, -1e300, 1e300)) for end in (values.min(), values.max()))
    is_flat = high - low <= 1e-3 * abs(high) + 1e-30
    room = (abs(high) / 100 or 1.0) if is_flat else margin * (high - low)
    return low - room, high + room


def _tick(value: float) -> str:
    for size, unit in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < 1e3 * size:
            return f"{value / size:.5g}{unit}"
    return f"{value:.5g}"
