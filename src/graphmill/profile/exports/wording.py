"""The sentences and table cells that the terminal's summary and the report share. All are made from the JSON form."""

from typing import Any

from graphmill.profile.diagnosis.findings import duration

Cells = list[list[str]]  # a header, then rows

_RANK_COLUMNS = {
    "Input": "input_us",
    "Compute": "compute_us",
    "Communication": "communication_us",
    "Waiting": "wait_us",
    "Transfer": "transfer_us",
    "Idle": "idle_us",
    "Delays others": "delay_us",
}
_FAULTS = "straggler", "slow_link", "moving_stall", "input_bound"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def headline(fields: dict[str, Any]) -> str:
    text = f"{fields['source']} profiles: {counted(fields['ranks'], 'rank')}"
    if "steps" in fields:
        text += f", {counted(fields['steps'], 'step')} of {duration(fields['mean_step']['span_us'])} on average"
        if waits := fields["mean_step"]["input_us"]:
            text += f", {waits / fields['mean_step']['span_us']:.0%} of it waiting for input"
    return text


def all_clear(fields: dict[str, Any]) -> str:
    """Empty if something holds the ranks up."""
    if any(finding["kind"] in _FAULTS for finding in fields["findings"]):
        return ""
    if fields["ranks"] == 1:
        return "With one rank there are no peers to compare, so no straggler can be named."
    return f"No straggler and no slow link{' among the ranks that are here' if fields['missing_ranks'] else ''}."


def saving(finding: dict[str, Any], fields: dict[str, Any]) -> str:
    share = f" ({finding['saving_us'] / fields['run_us']:.1%} of the run)" if fields["run_us"] else ""
    return f"A fix saves up to {duration(finding['saving_us'])}{share}."


def rank_cells(rows: list[dict[str, Any]]) -> Cells:
    def cells(row: dict[str, Any]) -> list[str]:
        shown = row | {"delay_us": max(row["delay_us"], 0), "idle_us": row["idle_us"] - row["idle_for_input_us"]}
        times = [_time(shown[key]) for key in _RANK_COLUMNS.values()]
        return [str(row["rank"]), *times, "-" if row["overlap_percent"] is None else f"{row['overlap_percent']:.1f}%"]

    return [["Rank", *_RANK_COLUMNS, "Overlap"], *map(cells, rows)]


def comparison_cells(baseline: dict[str, Any]) -> list[Cells]:
    """Per step: the kinds of time, then the operations and the ranks that changed most."""
    parts = {
        "Mean step": [("whole step" if name == "span" else name, row) for name, row in baseline["mean_step"].items()],
        "Operation": [(row["name"], row) for row in baseline["operations"][:5]],
        "Own work": [(f"rank {row['rank']}", row) for row in baseline["own_work_by_rank"][:5]],
    }
    return [
        [[title, "Baseline", "Now", "Change", "%"], *([name, *_change(row)] for name, row in rows)]
        for title, rows in parts.items()
        if rows
    ]


def comparison_notes(baseline: dict[str, Any]) -> list[str]:
    keys = "new_stragglers", "resolved_stragglers", "new_slow_links", "resolved_slow_links"
    named = {key: [" to ".join(map(str, x)) if isinstance(x, list) else str(x) for x in baseline[key]] for key in keys}
    return [f"{key.replace('_', ' ').capitalize()}: {', '.join(names)}." for key, names in named.items() if names]


def _change(row: dict[str, Any]) -> list[str]:
    sign = "+" if (row["change_us"] or 0) > 0 else ""
    percent = "-" if row["change_percent"] is None else f"{row['change_percent']:+.1f}"
    return [_time(row["baseline_us"]), _time(row["us"]), sign + _time(row["change_us"]), percent]


def _time(us: float | None) -> str:
    return "-" if us is None else duration(us)
