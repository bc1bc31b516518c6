"""Find, step by step, a stall that moves from rank to rank.

Over the whole run such ranks look alike, or each looks a little slow. But every step waits for whichever has stalled.
"""

import numpy as np

from graphmill.profile.cluster import rank_ranges
from graphmill.profile.diagnosis.breakdown import Breakdown
from graphmill.profile.diagnosis.findings import Finding, duration
from graphmill.profile.numerics import median, ratio
from graphmill.profile.tables import Floats, Mask

STALL = 0.5  # of a step without one
LEAST_STALLS, LEAST_SHARE = 3, 0.15  # steps with a stall, and their share of the run
OWN_SHARE = 0.75  # A rank that stalls in this share of the stalled steps, or of their time, is a straggler.
MAX_LISTED = 200

_ADVICE = {
    "input": "Look for batches that are slow to load, such as large or remote files. More workers and a larger "
    "prefetch_factor hide them.",
    "compute": "Look for batches of uneven size, and deal them out by their length or edges.",
    "host": "Look for what pauses one process at a time: garbage collection (call gc.collect on all ranks in the same "
    "step), logging, or other processes on its cores.",
}
_PLACES = {"input": "waiting for the data loader", "compute": "in compute", "host": "on the host, outside compute"}


def moving_stalls(delay: Floats, times: Breakdown) -> Mask:
    """[step, rank]: where a rank stalled. Nowhere, unless the stalls move and matter."""
    delay = np.maximum(np.nan_to_num(delay), 0)
    usual = float(np.median(np.maximum(median(times.span) - delay.max(axis=1), 0)))
    stalled: Mask = delay > STALL * usual
    while stalled.any() and (shares := _own_shares(stalled, delay)).max() >= OWN_SHARE:
        stalled[:, shares.argmax()] = False
    lost = np.max(delay, axis=1, where=stalled, initial=0)
    # The longest is left out, lest one pause make a pattern of two chance delays.
    matters = np.count_nonzero(lost) >= LEAST_STALLS and lost.sum() - lost.max() >= LEAST_SHARE * (
        times.run_us - lost.max()
    )
    return stalled & matters


def _own_shares(stalled: Mask, delay: Floats) -> Floats:
    """Each rank's, of the stalled steps or of their time: where steps are short, the others have many slight stalls."""
    lost = np.where(stalled, delay, 0)
    lost[lost.max(axis=1).argmax()] = 0  # One pause makes no straggler.
    shares: Floats = np.maximum(
        stalled.sum(axis=0) / stalled.any(axis=1).sum(), lost.sum(axis=0) / (lost.max(axis=1).sum() or 1)
    )
    return shares


def stall_finding(stalled: Mask, delay: Floats, beyond_peers: dict[str, Floats], times: Breakdown) -> Finding:
    """`beyond_peers` has, for "input" and "compute", how much more of it each step and rank has than its peers."""
    rows = np.flatnonzero(stalled.any(axis=1))
    columns = np.where(stalled, delay, 0)[rows].argmax(axis=1)
    lost, ranks = delay[rows, columns], np.array(times.ranks)[columns]
    explained = {
        name: float(np.clip(np.nan_to_num(grid[rows, columns]), 0, lost).sum()) for name, grid in beyond_peers.items()
    }
    cause = next((name for name, us in explained.items() if us >= lost.sum() / 2), "host")
    summary = (
        f"A stall moves from rank to rank. In {len(rows):,} of {len(times.steps):,} steps one of the ranks "
        f"{rank_ranges(sorted(set(ranks.tolist())))} holds the others up, by {duration(float(np.median(lost)))} as a "
        f"rule. The time is lost {_PLACES[cause]}."
    )
    worst = np.sort(np.argsort(-lost, kind="stable")[:MAX_LISTED]).tolist()
    evidence = {
        "cause": cause,
        "stalled_steps": len(rows),
        "share_of_run_percent": 100 * ratio(float(lost.sum()), times.run_us),
        "stalls": [
            {"step": times.steps[rows[at]], "rank": int(ranks[at]), "delay_us": float(lost[at])} for at in worst
        ],
    }
    return Finding("moving_stall", summary, _ADVICE[cause], float(lost.sum()), evidence)
