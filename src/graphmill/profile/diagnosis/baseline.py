"""What changed from one run to another. Times are per step, so the runs may differ in length and in ranks."""

from typing import Any

from graphmill.profile.diagnosis.diagnose import Diagnosis
from graphmill.profile.numerics import ratio

MAX_LISTED = 10


def compare(run: Diagnosis, baseline: Diagnosis) -> dict[str, Any]:
    now, before = run.times.mean_step(), baseline.times.mean_step()
    operations = [{(op["kind"], op["name"]): op["step_us"] for op in side.operations} for side in (baseline, run)]
    changed = [
        {"name": name, "kind": kind} | _change(*(side.get((kind, name), 0.0) for side in operations))
        for kind, name in operations[0] | operations[1]
    ]
    # A rank's own work, since every rank's whole step changes alike when one of them slows.
    work = [
        {row["rank"]: (row["compute_us"] + row["other_us"] + row["idle_us"]) / row["steps"] for row in side.per_rank()}
        for side in (baseline, run)
    ]
    ranks = [{"rank": rank} | _change(work[0][rank], us) for rank, us in work[1].items() if rank in work[0]]
    stragglers = [[finding.rank for finding in side.stragglers] for side in (baseline, run)]
    links = [[list(finding.link or ()) for finding in side.slow_links] for side in (baseline, run)]
    return {
        "path": str(baseline.cluster.path),
        "ranks": len(baseline.times.ranks),
        "steps": len(baseline.times.steps),
        "mean_step": {name.removesuffix("_us"): _change(before[name], us) for name, us in now.items()},
        "operations": _largest(changed),
        "own_work_by_rank": _largest(ranks),
        "new_stragglers": [rank for rank in stragglers[1] if rank not in stragglers[0]],
        "resolved_stragglers": [rank for rank in stragglers[0] if rank not in stragglers[1]],
        "new_slow_links": [link for link in links[1] if link not in links[0]],
        "resolved_slow_links": [link for link in links[0] if link not in links[1]],
    }


def _change(before: float | None, now: float | None) -> dict[str, Any]:
    change = None if before is None or now is None else now - before
    percent = 100 * ratio(change, before) if change is not None and before else None
    return {"baseline_us": before, "us": now, "change_us": change, "change_percent": percent}


def _largest(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted((row for row in rows if row["change_us"]), key=lambda row: -abs(row["change_us"]))[:MAX_LISTED]
