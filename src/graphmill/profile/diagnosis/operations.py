"""Which operations take the time, and which make one rank slower than its peers.

Kernel tables are most of a profile's bytes, and peers run the same kernels, so both questions read a few ranks only.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from graphmill.profile.cluster import Cluster
from graphmill.profile.numerics import median, ratio
from graphmill.profile.tables import floats, kind_of

SAMPLED_RANKS, MAX_LISTED = 4, 5


def spread(ranks: Sequence[int], count: int = SAMPLED_RANKS) -> list[int]:
    """Up to `count` of the ranks, evenly spaced."""
    count = min(count, len(ranks))
    return [ranks[index * len(ranks) // count] for index in range(count)]


def slower_operations(cluster: Cluster, rank: int, peers: Sequence[int], in_compute: bool) -> list[dict[str, Any]]:
    """The kernels, or else the host's spans, in which `rank` exceeds the median of its peers, largest first."""
    found = cluster.operation_times([rank, *spread(peers)], in_compute)
    mine, others = found.pop(rank, {}), list(found.values())
    if not (mine and others):
        return []
    usual = median(floats([[other.get(name, 0.0) for other in others] for name in mine])).tolist()
    rows: list[dict[str, Any]] = [
        {"name": name, "us": us, "peers_us": peers_us} for (name, us), peers_us in zip(mine.items(), usual, strict=True)
    ]
    rows.sort(key=lambda row: row["peers_us"] - row["us"])
    return [row for row in rows[:MAX_LISTED] if row["us"] > row["peers_us"]]


def step_operations(cluster: Cluster) -> list[dict[str, Any]]:
    """The mean time of each operation in a step, over a few ranks of each pipeline stage, largest first."""
    stages = defaultdict(list)
    for rank, role in cluster.topology.role.items():
        stages[role].append(rank)
    ranks = [rank for stage in stages.values() for rank in spread(stage, max(1, SAMPLED_RANKS // len(stages)))]
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for kind, in_compute in (("compute", True), ("host", False)):
        for times in cluster.operation_times(ranks, in_compute).values():
            for name, us in times.items():
                totals[kind, name] += us
    for calls in (cluster.overviews[rank].collectives for rank in ranks):
        for name, ns in zip(calls.name, (calls.end - calls.start).tolist(), strict=True):
            totals["communication", kind_of(name)] += ns / 1e3
    steps = sum(len(cluster.overviews[rank].steps.label) for rank in ranks)
    ordered = sorted(totals.items(), key=lambda item: (-item[1], item[0]))
    return [{"name": name, "kind": kind, "step_us": ratio(us, steps)} for (kind, name), us in ordered]
