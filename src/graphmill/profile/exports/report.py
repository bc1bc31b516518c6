"""The HTML report: one file, with no script and nothing to fetch. Every text from a trace passes through `escape`."""

import math
from collections import defaultdict
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.profile.cluster import rank_ranges
from graphmill.profile.diagnosis.breakdown import Breakdown
from graphmill.profile.diagnosis.diagnose import Diagnosis
from graphmill.profile.diagnosis.findings import duration
from graphmill.profile.exports import wording
from graphmill.profile.exports.charts import heat_map, stacked_bars
from graphmill.profile.numerics import ratio
from graphmill.profile.tables import Floats

MOST_RANK_BARS, MOST_STEP_BARS, MOST_ROWS, MOST_FINDINGS = 1024, 200, 12, 8
_LEGEND = {
    "compute": "compute",
    "overlap": "compute with communication",
    "other": "other work",
    "idle": "idle",
    "communication": "communication",
    "transfer": "transfer",
    "waiting": "waiting for other ranks",
}
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Profile of {name}</title><style>{style}</style></head>
<body><h1>Profile of {name}</h1>{body}</body></html>
"""


def render_report(diagnosis: Diagnosis, fields: dict[str, Any]) -> str:
    cluster = diagnosis.cluster
    notes = [wording.headline(fields) + "."]
    notes += [f"Missing ranks: {rank_ranges(fields['missing_ranks'])}."] * bool(fields["missing_ranks"])
    notes += [f"{path.name}: {cause}." for path, cause in sorted(cluster.damage.causes.items())[:MOST_ROWS]]
    parts = _parts(diagnosis.times)
    sections = {
        "Findings": _findings(fields),
        "Compared with the baseline": _comparison(fields["baseline"]) if "baseline" in fields else "",
        "Time by rank": _by_rank(diagnosis.times, parts, fields),
        "Links": _links(diagnosis) if diagnosis.links else _who_waits(diagnosis),
        "Step times": _by_step(diagnosis.times, parts),
        "Top operations": _operations(fields["top_operations"]),
    }
    body = "".join(map(_quiet, notes))
    body += "".join(f"<section><h2>{title}</h2>{content}</section>\n" for title, content in sections.items() if content)
    style = Path(__file__).with_name("report.css").read_text()
    return _PAGE.format(name=escape(cluster.path.resolve().name), style=style, body=body)


def _findings(fields: dict[str, Any]) -> str:
    def card(finding: dict[str, Any], css: str) -> str:
        advice = f"{wording.saving(finding, fields)} {finding['advice']}"
        return f'<div class="{css}"><p>{escape(finding["summary"])}</p>{_quiet(advice)}</div>'

    cards = [card(finding, "finding") for finding in fields["findings"]]
    if len(cards) > MOST_FINDINGS:
        cards[MOST_FINDINGS:] = [_folded(f"{len(cards) - MOST_FINDINGS:,} more", "".join(cards[MOST_FINDINGS:]))]
    if not fields["stragglers"] and not fields["slow_links"]:
        cards.insert(0, f'<div class="finding clear"><p>{wording.all_clear(fields)}</p></div>')
    return "".join(cards + [card(finding, "finding note") for finding in fields["observations"]])


def _comparison(baseline: dict[str, Any]) -> str:
    notes = " ".join([f"The baseline is {baseline['path']}. Times are per step.", *wording.comparison_notes(baseline)])
    return f'{_quiet(notes)}<div class="beside">{"".join(map(_table, wording.comparison_cells(baseline)))}</div>'


def _parts(times: Breakdown) -> dict[str, Floats]:
    """[step, rank] each, adding up to the step. Waiting is taken to be the first thing that compute fails to hide."""
    waiting = np.nan_to_num(np.minimum(times.wait, times.exposed))
    told_apart = bool((~np.isnan(times.wait) & (times.communication > 0)).any())
    parts = {
        "compute": times.compute - times.overlap,
        "overlap": times.overlap,
        "other": times.other,
        "idle": times.idle,
    }
    parts |= {"transfer" if told_apart else "communication": times.exposed - waiting, "waiting": waiting}
    return {name: np.nan_to_num(np.maximum(grid, 0)) for name, grid in parts.items()}


def _by_rank(times: Breakdown, parts: dict[str, Floats], fields: dict[str, Any]) -> str:
    rows = fields["per_rank"]
    block = math.ceil(len(rows) / MOST_RANK_BARS)
    shown = [
        max(range(first, min(first + block, len(rows))), key=lambda column: rows[column]["delay_us"])
        for first in range(0, len(rows), block)
    ]
    marked = {times.ranks.index(rank) // block: f"rank {rank}" for rank in fields["stragglers"]}
    totals = {name: grid.sum(axis=0)[shown] for name, grid in parts.items()}
    chart = stacked_bars([str(times.ranks[column]) for column in shown], "rank", totals, marked)
    note = "All recorded steps. A straggler works longer and waits less than its peers."
    note += f" Of each {block} ranks, the one that delays others most is shown." * (block > 1)
    tables = _table(wording.rank_cells(rows))
    if len(rows) > 16:
        worst = sorted(rows, key=lambda row: -row["delay_us"])[:5]
        tables = (
            _quiet("The ranks that delay others most:")
            + _table(wording.rank_cells(worst))
            + _folded(f"All {len(rows):,} ranks", tables)
        )
    return _quiet(note) + _legend(parts) + chart + tables


def _by_step(times: Breakdown, parts: dict[str, Floats]) -> str:
    block = math.ceil(len(times.steps) / MOST_STEP_BARS)
    firsts = np.arange(0, len(times.steps), block)
    counts = np.add.reduceat(np.sum(~np.isnan(times.span), axis=1), firsts)
    means = {name: np.add.reduceat(grid.sum(axis=1), firsts) / counts for name, grid in parts.items()}
    labels = [times.steps[first][:20] or "all" for first in firsts.tolist()]
    note = "The mean over the ranks" + (f", and over {block} steps a bar." if block > 1 else ".")
    return _quiet(note) + _legend(parts) + stacked_bars(labels, "step", means, {})


def _links(diagnosis: Diagnosis) -> str:
    links = sorted(diagnosis.links, key=lambda link: -link.slowdown)
    rows = [
        [
            f"{link.src} to {link.dst}",
            link.transport,
            f"{link.megabytes:,.1f}",
            f"{link.megabytes / link.milliseconds:.2f}",
            f"{link.slowdown:.2f}x" if link.slowdown else "-",
        ]
        for link in links
    ]
    cells = [
        (link.src, link.dst, link.slowdown, f"{row[0]}: {row[1]}, {row[3]} GB/s, time {row[4]}")
        for link, row in zip(links, rows, strict=True)
    ]
    most = max(2.0, links[0].slowdown)
    ringed = [finding.link for finding in diagnosis.slow_links if finding.link]
    chart = heat_map(cells, ("from rank", "to rank"), (1, most), ("as usual", f"{most:.1f}x as long"), ringed)
    note = "Each link's transit time, against links of the same transport with like traffic. Slow ones are ringed."
    table = _table([["Slowest links", "Transport", "MB", "GB/s", "Time"], *rows[:MOST_ROWS]])
    return f'{_quiet(note)}<div class="beside">{chart}{table}</div>'


def _who_waits(diagnosis: Diagnosis) -> str:
    waits: dict[tuple[int, int], float] = defaultdict(float)
    for meetings in diagnosis.cluster.waiting.meetings:
        last = np.argmax(np.nan_to_num(meetings.arrival, nan=-np.inf), axis=1)
        for column in set(last.tolist()):
            totals = np.nansum(meetings.wait[last == column], axis=0)
            for rank, us in zip(meetings.ranks[totals > 0].tolist(), totals[totals > 0].tolist(), strict=True):
                waits[rank, int(meetings.ranks[column])] += us
    note = "These profiles hold no figures for links: only Ascend profiles of Level1 or higher do."
    if not waits:
        return _quiet(note)
    ordered = sorted(waits.items(), key=lambda item: -item[1])
    cells = [(rank, last, us, f"rank {rank} waits {duration(us)} for rank {last}") for (rank, last), us in ordered]
    most = ordered[0][1]
    chart = heat_map(cells, ("waiting rank", "rank that came last"), (0, most), ("0", duration(most)))
    rows = [[str(rank), str(last), duration(us)] for (rank, last), us in ordered[:MOST_ROWS]]
    table = _table([["Rank", "Waits for", "Time"], *rows])
    return f'{_quiet(note + " The map shows who waits for whom instead.")}<div class="beside">{chart}{table}</div>'


def _operations(operations: list[dict[str, Any]]) -> str:
    if not operations:
        return _quiet("These profiles hold no single operations.")
    rows = [
        f'<tr><td title="{escape(op["name"])}">{escape(op["name"])}</td><td>{op["kind"]}</td>'
        f'<td>{duration(op["step_us"])}</td><td><span class="meter {op["kind"]}" '
        f'style="width:{100 * ratio(op["step_us"], operations[0]["step_us"]):.1f}%"></span></td></tr>'
        for op in operations
    ]
    note = "The mean time in a step, from a few ranks of each pipeline stage. The summary modes cover every rank."
    header = "<tr><th>Operation<th>Kind<th>Per step<th></tr>"
    return f'{_quiet(note)}<div class="scroll"><table>{header}{"".join(rows)}</table></div>'


def _legend(parts: dict[str, Floats]) -> str:
    keys = (f'<span><span class="key {name}"></span>{_LEGEND[name]}</span>' for name in parts if parts[name].any())
    return f'<p class="legend">{"".join(keys)}</p>'


def _table(cells: wording.Cells) -> str:
    rows = (
        "".join(f"<{tag}>{escape(cell)}" for cell in row)
        for tag, row in zip(["th"] + ["td"] * len(cells), cells, strict=False)
    )
    return f'<div class="scroll"><table><tr>{"<tr>".join(rows)}</table></div>'


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{title}</summary>{content}</details>"


def _quiet(text: str) -> str:
    return f'<p class="quiet">{escape(text)}</p>'
