"""The HTML report."""

import math
from collections import defaultdict
from typing import Any, Literal

import numpy as np

from graphmill.pages.blocks import LegendKey, Meter, beside, card, folded, legend, page, quiet, table
from graphmill.pages.charts import stacked_bars
from graphmill.profile.cluster import rank_ranges
from graphmill.profile.diagnosis.breakdown import Breakdown
from graphmill.profile.diagnosis.diagnose import Diagnosis
from graphmill.profile.diagnosis.findings import duration
from graphmill.profile.exports import wording
from graphmill.profile.exports.rank_map import heat_map
from graphmill.profile.numerics import ratio
from graphmill.profile.tables import Floats

MAX_RANK_BARS, MAX_STEP_BARS, MAX_ROWS, MAX_FINDINGS = 1024, 200, 12, 8
_LEGEND = {
    "input": "waiting for input",
    "compute": "compute",
    "overlap": "compute with communication",
    "other": "other work",
    "idle": "idle",
    "communication": "communication",
    "transfer": "transfer",
    "waiting": "waiting for other ranks",
}


def render_report(diagnosis: Diagnosis, fields: dict[str, Any]) -> str:
    cluster = diagnosis.cluster
    notes = [wording.headline(fields) + "."]
    notes += [f"Missing ranks: {rank_ranges(fields['missing_ranks'])}."] * bool(fields["missing_ranks"])
    faults = sorted([*cluster.faults.causes.items(), *cluster.faults.repairs])
    notes += [f"{path.name}: {cause}." for path, cause in faults[:MAX_ROWS]]
    parts = _parts(diagnosis.times)
    sections = {
        "Findings": _findings(fields),
        "Compared with the baseline": _comparison(fields["baseline"]) if "baseline" in fields else "",
        "Time by rank": _by_rank(diagnosis.times, parts, fields),
        "Links": _links(diagnosis) if diagnosis.links else _who_waits(diagnosis),
        "Step times": _by_step(diagnosis.times, parts, fields),
        "Top operations": _operations(fields["top_operations"]),
    }
    return page(f"Profile of {cluster.path.resolve().name}", "".join(map(quiet, notes)), sections)


def _findings(fields: dict[str, Any]) -> str:
    def told(finding: dict[str, Any], kind: Literal["bad", "note"]) -> str:
        return card(kind, finding["summary"], f"{wording.saving(finding, fields)} {finding['advice']}")

    cards = [told(finding, "bad") for finding in fields["findings"]]
    if len(cards) > MAX_FINDINGS:
        cards[MAX_FINDINGS:] = [folded(f"{len(cards) - MAX_FINDINGS:,} more", "".join(cards[MAX_FINDINGS:]))]
    if clear := wording.all_clear(fields):
        cards.insert(0, card("good", clear))
    return "".join(cards + [told(finding, "note") for finding in fields["observations"]])


def _comparison(baseline: dict[str, Any]) -> str:
    notes = " ".join([f"The baseline is {baseline['path']}. Times are per step.", *wording.comparison_notes(baseline)])
    return quiet(notes) + beside(*map(table, wording.comparison_cells(baseline)))


def _parts(times: Breakdown) -> dict[str, Floats]:
    """[step, rank] each, adding up to the step. Waiting is taken to be the first thing that compute fails to hide."""
    waiting = np.nan_to_num(np.minimum(times.wait, times.exposed))
    told_apart = bool((~np.isnan(times.wait) & (times.communication > 0)).any())
    parts = {
        "input": times.input,
        "compute": times.compute - times.overlap,
        "overlap": times.overlap,
        "other": times.other - np.nan_to_num(times.input) + times.idle_for_input,
        "idle": times.idle - times.idle_for_input,
    }
    parts |= {"transfer" if told_apart else "communication": times.exposed - waiting, "waiting": waiting}
    return {name: np.nan_to_num(np.maximum(grid, 0)) for name, grid in parts.items()}


def _by_rank(times: Breakdown, parts: dict[str, Floats], fields: dict[str, Any]) -> str:
    rows = fields["per_rank"]
    block = math.ceil(len(rows) / MAX_RANK_BARS)
    shown = [
        max(range(first, min(first + block, len(rows))), key=lambda column: rows[column]["delay_us"])
        for first in range(0, len(rows), block)
    ]
    marked = {times.ranks.index(rank) // block: f"rank {rank}" for rank in fields["stragglers"]}
    totals = {name: grid.sum(axis=0)[shown] for name, grid in parts.items()}
    chart = _bars([str(times.ranks[column]) for column in shown], "rank", totals, marked)
    note = "All recorded steps. A straggler works longer and waits less than its peers."
    note += f" Of each {block} ranks, the one that delays others most is shown." * (block > 1)
    tables = table(wording.rank_cells(rows))
    if len(rows) > 16:
        worst = sorted(rows, key=lambda row: -row["delay_us"])[:5]
        tables = (
            quiet("The ranks that delay others most:")
            + table(wording.rank_cells(worst))
            + folded(f"All {len(rows):,} ranks", tables)
        )
    return quiet(note) + chart + tables


def _by_step(times: Breakdown, parts: dict[str, Floats], fields: dict[str, Any]) -> str:
    block = math.ceil(len(times.steps) / MAX_STEP_BARS)
    firsts = np.arange(0, len(times.steps), block)
    counts = np.add.reduceat(np.sum(~np.isnan(times.span), axis=1), firsts)
    means = {name: np.add.reduceat(grid.sum(axis=1), firsts) / counts for name, grid in parts.items()}
    labels = [times.steps[first][:20] or "all" for first in firsts.tolist()]
    note = "The mean over the ranks" + (f", and over {block} steps a bar." if block > 1 else ".")
    stalls = [one for finding in fields["findings"] for one in finding["evidence"].get("stalls", ())]
    marked = {times.row[one["step"]] // block: f"rank {one['rank']}" for one in stalls}
    rows = [[one["step"], str(one["rank"]), duration(one["delay_us"])] for one in stalls]
    listed = folded("The stalls, step by step", table([["Step", "Rank", "Delay"], *rows])) * bool(stalls)
    note += " A mark names the rank that stalled." * bool(stalls)
    return quiet(note) + _bars(labels, "step", means, marked) + listed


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
    listed = table([["Slowest links", "Transport", "MB", "GB/s", "Time"], *rows[:MAX_ROWS]])
    return quiet(note) + beside(chart, listed)


def _who_waits(diagnosis: Diagnosis) -> str:
    waits: dict[tuple[int, int], float] = defaultdict(float)
    for matches in diagnosis.cluster.waiting.matches:
        last = np.argmax(np.nan_to_num(matches.arrival, nan=-np.inf), axis=1)
        for column in set(last.tolist()):
            totals = np.nansum(matches.wait[last == column], axis=0)
            for rank, us in zip(matches.ranks[totals > 0].tolist(), totals[totals > 0].tolist(), strict=True):
                waits[rank, int(matches.ranks[column])] += us
    note = "These profiles hold no figures for links: only Ascend profiles of Level1 or higher do."
    if not waits:
        return quiet(note)
    ordered = sorted(waits.items(), key=lambda item: -item[1])
    cells = [(rank, last, us, f"rank {rank} waits {duration(us)} for rank {last}") for (rank, last), us in ordered]
    most = ordered[0][1]
    chart = heat_map(cells, ("waiting rank", "rank that came last"), (0, most), ("0", duration(most)))
    rows = [[str(rank), str(last), duration(us)] for (rank, last), us in ordered[:MAX_ROWS]]
    listed = table([["Rank", "Waits for", "Time"], *rows])
    return quiet(f"{note} The map shows who waits for whom instead.") + beside(chart, listed)


def _operations(operations: list[dict[str, Any]]) -> str:
    if not operations:
        return quiet("These profiles hold no single operations.")
    rows: list[list[str | Meter]] = [
        [
            op["name"],
            op["kind"],
            duration(op["step_us"]),
            Meter(ratio(op["step_us"], operations[0]["step_us"]), op["kind"]),
        ]
        for op in operations
    ]
    note = "The mean time in a step, from a few ranks of each pipeline stage. The summary modes cover every rank."
    return quiet(note) + table([["Operation", "Kind", "Per step", ""], *rows])


def _bars(labels: list[str], axis: str, parts: dict[str, Floats], marked: dict[int, str]) -> str:
    keyed = {LegendKey(_LEGEND[name], name): values for name, values in parts.items()}
    return legend(key for key, values in keyed.items() if values.any()) + stacked_bars(
        labels, axis, keyed, marked, duration
    )
