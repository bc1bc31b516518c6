"""A map of ranks by ranks, which merges neighbours when there are more than the eye can tell apart."""

import math
from collections.abc import Sequence
from html import escape

from graphmill.pages.charts import BOTTOM, TOP
from graphmill.pages.svg import axis_labels, box, dot, heat, overhang, picture, side_labels, text

MAP_HEIGHT, MAX_CELLS, _SIDE_LABELS = 448, 64, 16


def heat_map(
    cells: Sequence[tuple[int, int, float, str]],
    axes: tuple[str, str],
    scale: tuple[float, float],
    legend: tuple[str, str],
    ringed: Sequence[tuple[int, int]] = (),
) -> str:
    """Cells are (row rank, column rank, value, description). A block of ranks shows its greatest value."""
    size = max(max(row, column) for row, column, _, _ in cells) + 1
    block = math.ceil(size / MAX_CELLS)
    count = math.ceil(size / block)
    across, down, (low, high) = 100 / count, MAP_HEIGHT / count, scale
    worst = {(cell[0] // block, cell[1] // block): cell for cell in sorted(cells, key=lambda cell: cell[2])}
    labels, floor = [str(index * block) for index in range(count)], TOP + MAP_HEIGHT
    every = 1 << max(0, math.ceil(math.log2(count / _SIDE_LABELS)))
    shapes, left = side_labels({TOP + (index + 0.5) * down: labels[index] for index in range(0, count, every)})
    shapes.append(box(0, TOP, 100, MAP_HEIGHT, 'class="frame"'))
    for (row, column), (_, _, value, told) in worst.items():
        square = box(
            column * across, TOP + row * down, across, down, f'fill="{heat((value - low) / ((high - low) or 1))}"'
        )
        shapes.append(f'<g class="cell"><title>{escape(told)}</title>{square}</g>')
    for row, column in ringed:
        shapes.append(dot((column // block + 0.5) * across, TOP + (row // block + 0.5) * down, 11, "ring", ""))
    shapes += axis_labels(labels, [(index + 0.5) * across for index in range(count)], floor + 21).values()
    shapes.append(text(50, floor + BOTTOM - 5, axes[1] + f" ({block} ranks a cell)" * (block > 1)))
    shapes.append(text(0, TOP - 10, axes[0], "start", shift=-left))
    shades = f'<span class="shades" style="background: linear-gradient(90deg, {heat(0)}, {heat(1)})"></span>'
    key = f'<p class="legend"><span>{escape(legend[0])}{shades}{escape(legend[1])}</span></p>'
    return f"<figure>{picture(floor + BOTTOM, f'{axes[0]} by {axes[1]}', shapes, left, overhang(labels))}{key}</figure>"
