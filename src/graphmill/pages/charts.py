"""Charts as SVG, with no script. Pointing at a bar or a dot tells its figures."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphmill.pages.blocks import LegendKey
from graphmill.pages.svg import (
    ROOM,
    axis_labels,
    box,
    dot,
    grid_line,
    overhang,
    picture,
    polyline,
    side_labels,
    text,
    ticks,
)

BARS_HEIGHT, LINES_HEIGHT, SCATTER_HEIGHT, TOP, BOTTOM = 300, 250, 440, 28, 46
_LONGEST = 20  # characters of a label on an axis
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
    pitch, floor = 100 / len(labels), BARS_HEIGHT - BOTTOM
    width, scale = min(pitch * 0.85, 12) if pitch >= 0.5 else pitch + 0.005, (floor - TOP) / top
    levels = {floor - tick * scale: show(tick) for tick in ticks(0, top)}
    (shapes, left), middles = side_labels(levels), [(index + 0.5) * pitch for index in range(len(labels))]
    shapes += [grid_line(0, y, 100, y) for y in levels]
    for label, middle, bar in zip(labels, middles, values.tolist(), strict=True):
        y, boxes = float(floor), []
        for key, value in zip(parts, bar, strict=True):
            y -= value * scale
            if value > 0:
                boxes.append(box(middle - width / 2, y, width, value * scale, f'class="{key.css}"'))
        told = ", ".join(f"{key.name} {show(value)}" for key, value in zip(parts, bar, strict=True) if value > 0)
        shapes.append(f'<g class="bar"><title>{escape(f"{axis} {label}: {told}")}</title>{"".join(boxes)}</g>')
    short = [label[:_LONGEST] for label in labels]
    shapes += [*axis_labels(short, middles, floor + 21).values(), text(50, BARS_HEIGHT - 5, axis)]
    shapes += [grid_line(middles[index], TOP - 10, middles[index], TOP - 2, "mark") for index in marked]
    labelled: dict[int, str] = {}
    for css, room in ROOM.items():
        for index, note in marked.items():
            if all(abs(middles[index] - middles[other]) * room / 100 > 2 * overhang([note]) + 12 for other in labelled):
                labelled[index] = text(middles[index], TOP - 14, note, css=f"{css} mark")
    beside = overhang([*short, *marked.values()])
    return picture(BARS_HEIGHT, f"Time by {axis}", [*shapes, *labelled.values()], max(left, beside), beside)


def lines(title: str, axis: str, drawn: Sequence[Line], *, names: Sequence[str] = (), from_zero: bool = False) -> str:
    """With `names`, x is a position among them. Returns nothing if there is no point to draw."""
    drawn = [_thinned(line) for line in drawn if np.isfinite(line.y).any()]
    if not drawn:
        return ""
    xs, ys = np.concatenate([line.x for line in drawn]), np.concatenate([line.y for line in drawn])
    left, right = (-0.5, len(names) - 0.5) if names else _span(np.append(xs, 0), 0.02)
    low, high = _span(np.append(ys, 0) if from_zero else ys, 0.05)
    floor = LINES_HEIGHT - BOTTOM

    def across(x: float) -> float:
        return 100 * (x - left) / (right - left)

    def up(y: float) -> float:
        return floor - (y - low) / (high - low) * (floor - 10)

    levels = {up(tick): _tick(tick) for tick in ticks(low, high)}
    if names:
        marks = {across(at): name[:_LONGEST] for at, name in enumerate(names)}
    else:
        whole = bool((xs % 1 == 0).all())
        marks = {across(tick): _tick(tick) for tick in ticks(left, right) if not (whole and tick % 1)}
    (shapes, margin), beside = side_labels(levels), overhang([*marks.values()])
    shapes += [*(grid_line(0, y, 100, y) for y in levels), *_x_axis(axis, marks, 8, floor)]
    for line in drawn:
        points = list(zip(line.x.tolist(), line.y.tolist(), strict=True))
        shapes.append(polyline([(across(x), up(y)) for x, y in points], LINES_HEIGHT, line.key.css, line.key.name))
        for x, y in points:
            if len(points) <= _MAX_DOTS or x in line.ringed:
                told = f"{line.key.name}, {axis} {names[int(x)] if names else number(x)}: {number(y)}"
                css = line.key.css + " ringed" * (x in line.ringed)
                shapes.append(dot(across(x), up(y), 4.5 if x in line.ringed else 2.5, css, told))
    return picture(LINES_HEIGHT, title, shapes, max(margin, beside), beside)


def intervals(axis: str, drawn: Mapping[LegendKey, Sequence[float]]) -> str:
    """A row for each: a value, and the two ends of its interval."""
    if not drawn:
        return ""
    (low, high), floor = _span(np.array([*drawn.values()]), 0.05), 38 * len(drawn) + 4

    def across(x: float) -> float:
        return 100 * (x - low) / (high - low)

    marks = {across(tick): _tick(tick) for tick in ticks(low, high)}
    shapes, beside = _x_axis(axis, marks, 4, floor), overhang([*marks.values()])
    for at, (key, (value, first, last)) in enumerate(drawn.items()):
        y, told = 38 * at + 29, f"{key.name}: {number(value)} ({number(first)} to {number(last)})"
        bar = box(across(first), y - 1.5, across(last) - across(first), 3, f'class="{key.css}"')
        shapes += [text(0, y - 11, key.name[:32], "start"), grid_line(0, y, 100, y), bar]
        shapes += [dot(across(value), y, 4.5, key.css, told)]
    return picture(floor + BOTTOM, axis, shapes, beside, beside)


def scatter(title: str, places: Numbers, classes: Sequence[str], told: Sequence[str]) -> str:
    """`places` is [dots, 2], in any unit. They are stretched to fill the frame, and drawn in order."""
    shares = 0.5 + 0.94 * (places - (places.min(0) + places.max(0)) / 2) / np.maximum(np.ptp(places, axis=0), 1e-9)
    scaled, radius = shares * [100, SCATTER_HEIGHT], 3 if len(places) > 400 else 4
    dots = [dot(x, y, radius, css, words) for (x, y), css, words in zip(scaled.tolist(), classes, told, strict=True)]
    return picture(SCATTER_HEIGHT, title, [box(0, 1, 100, SCATTER_HEIGHT - 2, 'class="frame"'), *dots], 1, 1)


def _x_axis(name: str, marks: Mapping[float, str], top: float, floor: float) -> list[str]:
    places = [*marks]
    labels = axis_labels([*marks.values()], places, floor + 21) if marks else {}
    grid = [grid_line(places[at], top, places[at], floor + 4) for at in labels]
    return [*grid, *labels.values(), text(50, floor + BOTTOM - 5, name)]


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
