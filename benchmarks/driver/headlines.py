"""The README's table and chart, from the figures on the benchmarks page."""

import math
from typing import NamedTuple
from xml.sax.saxutils import escape

from . import page

GROUPS = {  # For each line: its title; its benchmark and its row there; the unit of graphmill's own figure.
    "Graph networks, against the faster of DGL GraphBolt and PyG": [
        ("Sampling", "gnn_cpu", "Sampling with", "ms"),
        ("GraphSAGE step", "gnn_cpu", "Training step", "ms"),
        ("GAT step", "layers_cpu", "GAT step", "ms"),
        ("Link step", "layers_cpu", "Link step", "ms"),
        ("Full inference", "gnn_cpu", "Full inference", "s"),
    ],
    "Knowledge graphs, against the fastest of DGL-KE, PyTorch-BigGraph and PyKEEN": [
        ("ComplEx", "kge_cpu", "ComplEx", "triples/s"),
        ("DistMult", "kge_cpu", "DistMult", "triples/s"),
        ("TransE", "kge_cpu", "TransE", "triples/s"),
        ("RotatE", "kge_cpu", "RotatE", "triples/s"),
        ("Filtered ranking", "kge_cpu", "Filtered test ranking", "s"),
    ],
}
IN_THE_TABLE = ["Sampling", "GraphSAGE step", "Full inference", "ComplEx", "Filtered ranking"]
WIDTH, LEFT, RIGHT, ROW = 720, 136, 556, 24
INK, FAINT, GRID, COLOURS = "#1f2328", "#59636e", "#d8dee4", ("#2f6fdb", "#12876f")


class Line(NamedTuple):
    title: str
    figure: str  # graphmill's own
    ratio: str  # such as 3.4x

    @property
    def times(self) -> float:
        return float(self.ratio.removesuffix("x"))


def read(benchmarks: str) -> dict[str, list[Line]]:
    def line(title, name, row, unit):
        figure, ratio = (page.cell(page.figures(benchmarks, name), row, one) for one in ("graphmill", "Against"))
        return Line(title, f"{figure.split()[0]} {unit}", ratio)

    return {group: [line(*one) for one in lines] for group, lines in GROUPS.items()}


def table(groups: dict[str, list[Line]]) -> str:
    chosen = [line for lines in groups.values() for line in lines if line.title in IN_THE_TABLE]
    rows = ["graphmill", *(one.figure for one in chosen)], ["Against the best peer", *(one.ratio for one in chosen)]
    return page.table(["", *(one.title for one in chosen)], rows)


def chart(groups: dict[str, list[Line]]) -> str:
    """Bars from 1x on a scale of doublings, so that a loss would point the other way. It is white in any theme."""
    doublings = [math.log2(line.times) for lines in groups.values() for line in lines]
    least, most = math.floor(min(0, *doublings)), math.ceil(max(1, *doublings))

    def x_of(doubling):
        return round(LEFT + (RIGHT - LEFT) * (doubling - least) / (most - least), 1)

    def text(x, y, words, style=""):
        return f'<text x="{x}" y="{y}" {style}>{words}</text>'

    shapes, y = (
        [text(16, 28, "How many times as fast graphmill is, on two CPU cores", 'font-size="16" font-weight="600"')],
        36,
    )
    for (group, lines), colour in zip(groups.items(), COLOURS, strict=True):
        shapes.append(text(16, y + 22, escape(group), f'fill="{colour}" font-weight="600"'))
        y += 32
        for doubling in range(least, most + 1):
            stroke = GRID if doubling else FAINT
            shapes.append(f'<path d="M{x_of(doubling)} {y}v{ROW * len(lines)}" stroke="{stroke}"/>')
        for line in lines:
            start, end = sorted((x_of(0), x_of(math.log2(line.times))))
            label = f'<tspan font-weight="600">{line.ratio}</tspan><tspan dx="8" fill="{FAINT}">{line.figure}</tspan>'
            shapes += [
                text(LEFT - 10, y + 16, escape(line.title), 'text-anchor="end"'),
                f'<rect x="{start}" y="{y + 4}" width="{end - start:.1f}" height="16" fill="{colour}"/>',
                text(round(end + 6, 1), y + 16, label, 'stroke="white" stroke-width="5" paint-order="stroke"'),
            ]
            y += ROW
    ticks = f'fill="{FAINT}" text-anchor="middle"'
    shapes += [text(x_of(doubling), y + 18, f"{2**doubling:g}x", ticks) for doubling in range(least, most + 1)]
    shapes.append(text(WIDTH - 16, y + 18, "logarithmic scale", f'fill="{FAINT}" text-anchor="end"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 32}" viewBox="0 0 {WIDTH} {y + 32}" '
            f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}">',
            '<rect width="100%" height="100%" rx="6" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
