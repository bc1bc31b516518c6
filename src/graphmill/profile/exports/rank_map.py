"""A map of ranks by ranks, which merges neighbours when there are more than the eye can tell apart."""

import math
from collections.abc import Sequence
from html import escape

from graphmill.pages.charts import BOTTOM, LEFT, TOP
from graphmill.pages.svg import box, heat, label_every, picture, text

MAP_SIDE, MAX_CELLS = 512, 64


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
    pitch, (low, high) = MAP_SIDE / count, scale
    worst = {(cell[0] // block, cell[1] // block): cell for cell in sorted(cells, key=lambda cell: cell[2])}
    shapes = [box(LEFT, TOP, MAP_SIDE, MAP_SIDE, 'class="frame"')]
    for (row, column), (_, _, value, told) in worst.items():
        square = box(LEFT + column * pitch, TOP + row * pitch, pitch, pitch, heat((value - low) / ((high - low) or 1)))
        shapes.append(f'<g class="cell"><title>{escape(told)}</title>{square}</g>')
    for row, column in ringed:
        x, y = LEFT + (column // block + 0.5) * pitch, TOP + (row // block + 0.5) * pitch
        shapes.append(f'<circle class="ring" cx="{x:.1f}" cy="{y:.1f}" r="{max(pitch * 0.3, 11):.1f}"/>')
    for index in range(0, count, label_every(count, 12)):
        middle, label = (index + 0.5) * pitch, str(index * block)
        shapes += [text(LEFT + middle, TOP + MAP_SIDE + 16, label), text(LEFT - 6, TOP + middle + 4, label, "end")]
    shapes.append(text(LEFT + MAP_SIDE / 2, TOP + MAP_SIDE + 34, axes[1] + f" ({block} ranks a cell)" * (block > 1)))
    shapes.append(f'<g transform="rotate(-90)">{text(-TOP - MAP_SIDE / 2, 14, axes[0])}</g>')
    shapes += [box(LEFT + 196 + 12 * shade, 4, 12, 12, heat(shade / 9)) for shade in range(10)]
    shapes += [text(LEFT + 190, 14, legend[0], "end"), text(LEFT + 322, 14, legend[1], "start")]
    return picture(LEFT + MAP_SIDE + 16, TOP + MAP_SIDE + BOTTOM, f"{axes[0]} by {axes[1]}", shapes)
